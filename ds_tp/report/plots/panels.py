"""The definitions of the charts, shared by the W&B dashboard and the HTML report."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ds_tp.report import units
from ds_tp.report.analysis.tables import MEMORY_PARTS, TIME_PARTS


@dataclass(frozen=True)
class Panel:
    title: str
    pattern: str  # a metric's key, or a regular expression whose groups name a bar
    unit: Callable[[float], str]
    curve: bool = False  # the report draws it over the steps, not as bars of its mean
    grows_with: Literal["step", "micro_batch"] | None = None  # whose tokens to divide by, if runs differ in size
    parts: Mapping[str, str] = field(default_factory=dict)  # for a stacked bar: each key's name, in order

    @property
    def is_family(self) -> bool:
        return re.compile(self.pattern).groups > 0

    def select(self, keys: Iterable[str]) -> dict[str, list[str]]:
        """Group the `keys` that the panel shows by the name of the bar that they add up to."""
        bars: dict[str, list[str]] = {}
        for key in keys:
            if match := re.fullmatch(self.pattern, key):
                name = re.sub(r"^dp\b", "dp x cp", " ".join(match.groups()))
                bars.setdefault(self.parts.get(key, name), []).append(key)
        return bars


def _any_of(keys: Iterable[str]) -> str:
    return f"({'|'.join(keys)})"


STEP_PARTS = Panel("Where a step goes", _any_of(TIME_PARTS), units.seconds, grows_with="step", parts=TIME_PARTS)
BYTES_BY_AXIS = Panel("Bytes sent by axis", r"comm/(\w+)/bytes", units.size, grows_with="step")
EXPOSED_BY_AXIS = Panel("Exposed time by axis", r"comm/(\w+)/exposed_seconds", units.seconds, grows_with="step")
ACTIVATIONS = Panel("Activation memory", "memory/activation_bytes", units.size, grows_with="micro_batch")

SECTIONS = {
    "Time": (
        STEP_PARTS,
        Panel("Tokens a second", "tokens_per_second", units.count, curve=True),
        Panel("Tokens a second, without padding", "real_tokens_per_second", units.count, curve=True),
        Panel("Slowest rank's compute over the median's", "rank/spread", units.number, curve=True),
        Panel("Model FLOPs utilisation", "mfu", units.percent, curve=True),
        Panel("Time to save", "save_seconds", units.seconds, curve=True),
        Panel("Time to evaluate", "eval_seconds", units.seconds, curve=True),
    ),
    "Training": (
        Panel("Loss", "loss", units.number, curve=True),
        Panel("Evaluation loss", "eval/loss", units.number, curve=True),
    ),
    "Experts": (
        Panel("Balancing loss", "moe/aux_loss", units.number, curve=True),
        Panel("Busiest expert's load over the mean", "moe/max_load", units.number, curve=True),
    ),
    "Communication": (
        BYTES_BY_AXIS,
        EXPOSED_BY_AXIS,
        Panel("Bytes sent by operation", r"comm/(\w+)/(\w+)/\w+/bytes", units.size, grows_with="step"),
        Panel("Exposed time by operation", r"comm/(\w+)/(\w+)/\w+/exposed_seconds", units.seconds, grows_with="step"),
        Panel("Calls by axis", r"comm/(\w+)/calls", units.number),
        Panel("Bandwidth by axis", r"comm/(\w+)/bytes_per_second", units.rate),
        Panel("Pipeline bubble", "pipeline/bubble", units.percent),
    ),
    "Memory": (
        Panel("What a rank holds", _any_of(MEMORY_PARTS), units.size, parts=MEMORY_PARTS),
        ACTIVATIONS,
        Panel("Peak memory", "memory/peak_bytes", units.size),
    ),
}
