"""Write a run's newest checkpoint as a folder that transformers' from_pretrained loads."""

import argparse
from pathlib import Path

from ds_tp.cli.options import add_dtype


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN_DIR", type=Path, help="a run's folder, or one checkpoint in it")
    parser.add_argument("out", metavar="OUT_DIR", type=Path, help="a new or empty folder")
    add_dtype(parser, default=None)
    parser.add_argument("--merge", action="store_true", help="of a LoRA run: a full model, in place of a peft adapter")
    parser.add_argument("--model", metavar="NAME", help="the model that training started from; default: the run's")
    parser.add_argument("--tokenizer", metavar="NAME", help="a hub name or a folder; default: the run's")
    parser.add_argument("--plugin", action="append", default=[], metavar="MODULE", help="registers the model's type")


def run(args: argparse.Namespace) -> int:
    import torch

    from ds_tp.export.model import export

    dtype = getattr(torch, args.dtype) if args.dtype else None
    export(
        args.run,
        args.out,
        dtype,
        plugins=args.plugin,
        say=print,
        model=args.model,
        tokenizer=args.tokenizer,
        merge=args.merge,
    )
    return 0
