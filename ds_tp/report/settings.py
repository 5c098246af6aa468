"""A config's settings, and its layout, as a reader should see them."""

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
    return " x ".join(f"{axis} {parallelism[axis]}" for axis in GRID_AXES) + _beside_the_grid(parallelism)


def short_layout(parallelism: Mapping[str, Any]) -> str:
    """Without the axes of one rank."""
    grid = " x ".join(f"{axis} {parallelism[axis]}" for axis in GRID_AXES if parallelism[axis] > 1)
    return (grid or "one rank") + _beside_the_grid(parallelism)


def _beside_the_grid(parallelism: Mapping[str, Any]) -> str:
    ep = parallelism.get("ep", 1)
    return f", ep {ep}" * (ep > 1) + ", DualPipeV" * (parallelism.get("pp_engine") == "dualpipev")


def active_modes(parallelism: Mapping[str, Any]) -> dict[str, str]:
    return {f"{axis}_mode": parallelism[f"{axis}_mode"] for axis in ("tp", "cp") if parallelism[axis] > 1}


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key. One that is newer than the config has its default."""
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
    """Those that may bear on what a step costs."""
    idle = [f"parallelism.{axis}_" for axis in ("tp", "cp") if config["parallelism"][axis] == 1]
    return {
        key: value
        for key, value in settings_of(config).items()
        if key in _COSTLY or not key.startswith((*_NO_COST, *idle))
    }
