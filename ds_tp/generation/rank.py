"""One rank of `ds-tp generate`. Its one argument is the job's file."""

import sys
from functools import partial
from pathlib import Path
from typing import TextIO

import torch

from ds_tp.errors import RunError
from ds_tp.generation.decoding import generate
from ds_tp.generation.job import GenerationJob
from ds_tp.generation.output import Printer
from ds_tp.generation.source import open_source
from ds_tp.generation.text import Codec
from ds_tp.kernels import choice
from ds_tp.launch.rank import rank_log, redirect_output, run_rank
from ds_tp.training.host import tune_for_cpu


def main() -> None:
    file = Path(sys.argv[1])
    try:
        with redirect_output(rank_log(file.parent)) as terminal:
            run_job(GenerationJob.load(file), terminal)
    except BrokenPipeError as error:
        raise RunError("standard output was closed before the text was whole.") from error


def run_job(job: GenerationJob, terminal: TextIO) -> None:
    from ds_tp.engine.mpu import ParallelContext  # DeepSpeed may print as it loads

    choice.configure(compile=False)  # on one token, a compiled kernel costs more to call than it saves
    context = ParallelContext(job.tp, 1, 1)
    if context.device.type == "cpu":
        tune_for_cpu()
    write = partial(print, end="", file=terminal, flush=True)
    printer = Printer(job.prompts, Codec(job.tokenizer), write, as_json=job.as_json) if context.rank == 0 else None
    generate(
        open_source(job.model, job.plugins, job.base, check=False).load(context, getattr(torch, job.dtype)),
        [prompt.token_ids for prompt in job.prompts],
        printer.add if printer else lambda _: None,  # the other ranks only compute
        max_new_tokens=job.max_new_tokens,
        batch_size=job.batch_size,
        sampling=job.sampling,
        eos_ids=job.eos_ids,
    )


if __name__ == "__main__":
    run_rank(main)
