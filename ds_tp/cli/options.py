"""Options that several commands share."""

import argparse

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def add_dtype(parser: argparse.ArgumentParser) -> None:
    """`--dtype`, parsed to torch's name for it."""
    parser.add_argument(
        "--dtype",
        type=lambda name: _DTYPES.get(name, name),
        choices=_DTYPES.values(),
        default="fp32",
        metavar="|".join(_DTYPES),
        help="default: fp32",
    )
