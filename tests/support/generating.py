"""Running `ds-tp generate` in a test, and transformers' tokens to compare with."""

import argparse
import io

import torch

from ds_tp.cli import generate as command
from ds_tp.generation.rank import run_job


def greedy(model, prompts, count, **options):
    """transformers' new tokens, for one prompt at a time."""
    inputs = [torch.tensor([prompt]) for prompt in prompts]
    options |= {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    return [model.generate(ids, attention_mask=ids >= 0, **options)[0, ids.numel() :].tolist() for ids in inputs]


def job_for(*arguments):
    command.add_arguments(parser := argparse.ArgumentParser())
    return command.job_from_arguments(parser.parse_args(map(str, arguments)))


def printed(job):
    run_job(job, terminal := io.StringIO())
    return terminal.getvalue()
