"""The `ds-tp` command. Each subcommand is a module with `add_arguments` and `run`, and imports torch only in `run`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from ds_tp import __version__
from ds_tp.cli.options import add_gpus, add_share_gpus
from ds_tp.errors import RunError, UserError

COMMANDS = (
    "demo",
    "train",
    "slurm",
    "verify",
    "compare",
    "plan",
    "models",
    "export",
    "generate",
    "tokenize",
    "report",
    "dashboard",
)
_MAY_SHARE_GPUS = ("demo", "train", "verify", "generate")  # the others measure time, or start no rank here

_MAY_PLAN = ("demo", "train", "slurm")  # these take `parallelism: auto`


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="ds-tp", description="Tensor, sequence and context parallelism for DeepSpeed."
    )
    parser.add_argument("--version", action="version", version=f"ds-tp {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {name: import_module(f"{__name__}.{name}") for name in COMMANDS}
    for name, command in commands.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    for name in _MAY_SHARE_GPUS:
        add_share_gpus(subparsers.choices[name])
    for name in _MAY_PLAN:
        add_gpus(subparsers.choices[name])
    if not argv or argv[0] not in commands:
        parser.parse_args(argv or ["--help"])
    # Only a subcommand's own parser can take overrides on both sides of a flag.
    args = subparsers.choices[argv[0]].parse_intermixed_args(argv[1:])
    try:
        return commands[argv[0]].run(args)
    except (UserError, RunError) as error:
        print(f"ds-tp: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 130
