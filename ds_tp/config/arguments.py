"""The flags and overrides that every command with a config takes."""

import argparse
from pathlib import Path

from ds_tp.config.deepspeed.overlay import OVERLAY
from ds_tp.config.parallelism import ContextParallelMode, TensorParallelLinearMode
from ds_tp.config.root import Config

_SIZES = {"tp": "tensor", "pp": "pipeline", "dp": "data", "cp": "context", "ep": "expert"}
_MODES = {"tp_mode": TensorParallelLinearMode, "cp_mode": ContextParallelMode}


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags and the trailing overrides. Add the config's path first, and parse with `parse_intermixed_args`."""
    group = parser.add_argument_group("changes to the config")
    for name, axis in _SIZES.items():
        group.add_argument(f"--{name}", type=int, metavar="N", help=f"{axis}-parallel size")
    for name, modes in _MODES.items():
        group.add_argument(f"--{name.replace('_', '-')}", f"--{name}", metavar="MODE", help=", ".join(modes))
    group.add_argument(
        "--deepspeed_config", "--deepspeed-config", metavar="FILE", help="merged into the deepspeed section"
    )
    group.add_argument(
        "overrides", nargs="*", default=[], metavar="section.key=value", help="any setting, such as train.steps=100"
    )


def overrides_from_arguments(args: argparse.Namespace) -> list[str]:
    """Return the flags as overrides, followed by the user's overrides. If two set one key, the later wins."""
    flags = {OVERLAY: args.deepspeed_config} | {f"parallelism.{name}": getattr(args, name) for name in _SIZES | _MODES}
    return [f"{key}={value}" for key, value in flags.items() if value is not None] + list(args.overrides)


def config_from_arguments(path: str | Path, args: argparse.Namespace) -> Config:
    """Read the config at `path`, and apply the flags and overrides."""
    return Config.from_file(path, overrides_from_arguments(args))
