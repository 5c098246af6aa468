"""Finding the smallest change of layout that should fit, after a run has run out of memory."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

from ds_tp.config import Config, ContextParallelMode
from ds_tp.config.overrides import format_override
from ds_tp.planner.cluster import Budget
from ds_tp.planner.job import CHOICES, Layout, Pins, Workload
from ds_tp.planner.layouts import layout_series, offload_tiers
from ds_tp.planner.memory import Memory, memory

CLEARLY_LESS = 0.8  # of the failed layout's estimate; a smaller saving may be no more than the estimate's error
# Mildest first. dp, the accumulation and the size of a Ulysses group follow from these.
_CHANGES = (
    *("tp_mode", "micro", "zero", "recompute", "cp_mode", "ep", "cp", "tp", "pp"),
    *("activation_offload", "optimizer_device"),
)
_GRID = ("cp", "tp", "pp")


def nearest_fitting(
    config: Config, usable_bytes: float, is_cpu: bool, *, host_bytes: float | None = None, names_all: bool = False
) -> tuple[list[str], Memory] | None:
    """Return the overrides for the nearest layout that should fit, and its memory; or None if there is none.

    `config` is resolved, and its layout did not fit in `usable_bytes`. The ranks and the global batch stay the same.
    A rank may offload `host_bytes`. With `names_all`, the overrides also name the choices that do not change.
    """
    job, present = Workload.of(config), Layout.of(config)
    budget = Budget(usable_bytes, host_bytes, is_cpu)
    budget = budget._replace(device=min(usable_bytes, CLEARLY_LESS * budget.on_device(memory(job, present))))
    offloads: dict[str, Any] = {"activation_offload": True} if present.activation_offload else {}
    offloads |= {"optimizer_device": "cpu"} if present.optimizer_offload else {}
    tiers = offload_tiers(job, offloads, may_offload=bool(host_bytes))
    # Further offloading comes last. Before that, the same grid comes first, and needs no trace of another tp size.
    for tier, grid in product(tiers, ({axis: getattr(present, axis) for axis in _GRID}, {})):
        layouts = (layout for pins in tier for layout in _layouts(job, config, {**pins, **grid}))
        candidates = ((layout, _changes(config, present, layout)) for layout in layouts)
        for layout, changes in sorted(candidates, key=lambda candidate: _distance(present, *candidate)):
            if budget.holds(need := memory(job, layout)):
                named = CHOICES if names_all else changes
                settings = {CHOICES[name]: getattr(layout, name) for name in named} | layout.conflicts_in(config)
                return [format_override(key, value) for key, value in settings.items()], need
    return None


def _layouts(job: Workload, config: Config, pins: Pins) -> Iterator[Layout]:
    for stage in range(4):  # unless it is pinned, the search leaves out a stage that saves nothing, which may be ours
        for series in layout_series(job, config.parallelism.world_size, {**pins, "zero": stage}):
            for layout in series:
                yield from (layout, layout._replace(recompute=True))


def _changes(config: Config, present: Layout, layout: Layout) -> dict[str, Any]:
    """Return the choices in which `layout` differs from the present one, by their names in `CHOICES`."""
    parallelism = config.parallelism
    before = {name: getattr(present, name) for name in CHOICES}
    before |= {"cp_mode": parallelism.cp_mode, "ulysses_size": parallelism.ulysses_size}
    changes = {name: value for name in CHOICES if (value := getattr(layout, name)) != before[name]}
    if layout.activation_offload:  # which implies it
        changes.pop("recompute", None)
    if layout.tp == 1:
        changes.pop("tp_mode", None)
    keeps_mode = layout.ulysses == (
        layout.cp if parallelism.cp_mode is ContextParallelMode.ULYSSES else present.ulysses
    )
    if keeps_mode:
        changes.pop("cp_mode", None)
    if keeps_mode or layout.ulysses_size is None:  # an override that leaves hybrid drops the size by itself
        changes.pop("ulysses_size", None)
    return changes


def _distance(present: Layout, layout: Layout, changes: dict[str, Any]) -> tuple[float, ...]:
    """Sort key: the number of resized axes, then the number of changes, then how drastic and how large they are."""
    harshness = [index for index, name in enumerate(_CHANGES) if name in changes]
    sizes = (abs(math.log2(getattr(layout, name) / getattr(present, name))) for name in ("micro", "ep", *_GRID))
    reach = sum(sizes) + abs(layout.zero - present.zero)
    return len(changes.keys() & _GRID), len(harshness), sum(2**index for index in harshness), reach, len(changes)
