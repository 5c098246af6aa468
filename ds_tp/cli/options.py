"""Options that several commands share."""

import argparse

from ds_tp.engine.devices import SHARE_GPUS_HELP, share_gpus

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def add_dtype(parser: argparse.ArgumentParser, default: str | None = "fp32") -> None:
    """Add `--dtype`, which is parsed to torch's name for the dtype."""
    parser.add_argument(
        "--dtype",
        type=lambda name: _DTYPES.get(name, name),
        choices=_DTYPES.values(),
        default=default,
        metavar="|".join(_DTYPES),
        help=f"default: {default or 'those of the model that training started from'}",
    )


def add_share_gpus(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--share-gpus", action="store_true", help=SHARE_GPUS_HELP)


def share_gpus_if_asked(args: argparse.Namespace) -> None:
    if args.share_gpus:
        share_gpus()
