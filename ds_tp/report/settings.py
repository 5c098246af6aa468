"""Describing a stored config: its layout, and the settings that affect the cost of a step."""

from collections.abc import Mapping
from typing import Any

from ds_tp.config import DataConfig, ModelConfig, ParallelismConfig, TrainConfig
from ds_tp.config.deepspeed.overlay import dotted, leaves
from ds_tp.config.reading import MAX_DEPTH
from ds_tp.conventions import GRID_AXES

_SECTIONS = (DataConfig, ModelConfig, ParallelismConfig, TrainConfig)
_NO_COST = (
    "train.",
    "model.init",
    *(f"data.{name}" for name in ("shuffle", "eval_path", "template_date")),
    *(f"deepspeed.{name}" for name in ("optimizer.params", "scheduler", "gradient_clipping", "steps_per_print")),
    "deepspeed.gradient_accumulation_steps",  # it follows from the other two batch sizes
)
_COSTLY = ("train.compile", "train.deterministic")


def layout(parallelism: Mapping[str, Any]) -> str:
    """Describe the layout, such as "tp 2 x cp 1 x dp 4 x pp 1"."""
    return " x ".join(f"{axis} {parallelism[axis]}" for axis in GRID_AXES) + _ep_and_schedule(parallelism)


def short_layout(parallelism: Mapping[str, Any]) -> str:
    """Describe the layout without its axes of size 1."""
    grid = " x ".join(f"{axis} {parallelism[axis]}" for axis in GRID_AXES if parallelism[axis] > 1)
    return (grid or "one rank") + _ep_and_schedule(parallelism)


def _ep_and_schedule(parallelism: Mapping[str, Any]) -> str:
    ep = parallelism.get("ep", 1)
    return f", ep {ep}" * (ep > 1) + ", DualPipeV" * (parallelism.get("pp_engine") == "dualpipev")


def active_modes(parallelism: Mapping[str, Any]) -> dict[str, str]:
    """Return the modes of those of tp and cp that have more than one rank."""
    return {f"{axis}_mode": parallelism[f"{axis}_mode"] for axis in ("tp", "cp") if parallelism[axis] > 1}


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings by dotted key. A setting that is newer than the stored config gets its default."""
    defaults = {
        f"{section.section}.{name}": field.default
        for section in _SECTIONS
        for name, field in section.model_fields.items()
        if isinstance(field.default, bool | int | float)
    }
    flat = defaults | {dotted(path): value for path, value in leaves(config, MAX_DEPTH)}
    hidden = ("wandb.", "train.output_dir")
    return {key: value for key, value in flat.items() if value not in (None, []) and not key.startswith(hidden)}


def cost_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that may affect the cost of a step."""
    idle = [f"parallelism.{axis}_" for axis in ("tp", "cp") if config["parallelism"][axis] == 1]
    return {
        key: value
        for key, value in settings_of(config).items()
        if key in _COSTLY or not key.startswith((*_NO_COST, *idle))
    }
