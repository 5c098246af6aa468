"""Options that several commands share."""

import argparse

from ds_tp.config import Config
from ds_tp.engine.devices import SHARE_GPUS_HELP, count_gpus, share_gpus
from ds_tp.errors import UserError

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


def add_gpus(parser: argparse.ArgumentParser) -> None:
    help_text = "with parallelism: auto, the ranks in all; default: a node's GPUs, or one rank on a CPU"
    parser.add_argument("--gpus", type=int, metavar="N", help=help_text)


def requested_gpus(config: Config, args: argparse.Namespace) -> int | None:
    if args.gpus is not None and args.gpus < 1:
        raise UserError(f"--gpus is {args.gpus}, but must be at least 1.")
    if args.gpus and not config.parallelism.is_auto:
        raise UserError("--gpus is for parallelism: auto, and this config names its layout. Add parallelism=auto.")
    return args.gpus


def on_this_node(config: Config, args: argparse.Namespace) -> tuple[Config, int]:
    """Return the config for the ranks that are to start on this node, and their number."""
    gpus = requested_gpus(config, args)
    if config.parallelism.is_auto:
        return config, gpus or count_gpus() or 1
    return config.resolved(), config.parallelism.world_size
