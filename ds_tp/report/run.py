"""A run, read back from its folder."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, Self, overload

import numpy as np

from ds_tp.conventions import AXES
from ds_tp.errors import UserError
from ds_tp.report.files import (
    CONFIG_FILE,
    METRICS_FILE,
    MIXIN_DIR,
    Facts,
    Row,
    Start,
    read_config,
    read_rows,
    read_starts,
)
from ds_tp.report.settings import cost_settings, layout

_ABSENT = -math.inf  # a metrics file has no infinities
# These metrics are constant within a layout, and nearly always differ between two layouts.
_LAYOUT_METRICS = ("tokens", "comm/tp/bytes", "comm/dp/bytes", "comm/pp/bytes")


class Rows(Sequence[Row]):
    """The metrics of many steps, in one matrix. As dicts, a long run's ten million values would take gigabytes."""

    def __init__(self, columns: dict[str, int], values: np.ndarray) -> None:
        self._columns, self._values = columns, values

    @classmethod
    def of(cls, rows: Iterable[Row]) -> Self:
        alike: defaultdict[tuple[str, ...], tuple[list[int], array]] = defaultdict(lambda: ([], array("d")))
        count = 0
        for count, row in enumerate(rows, 1):
            indices, values = alike[tuple(row)]
            indices.append(count - 1)
            values.fromlist(list(row.values()))
        columns = {key: column for column, key in enumerate(dict.fromkeys(key for keys in alike for key in keys))}
        matrix = np.full((count, len(columns)), _ABSENT, order="F")  # it is read by column
        for keys, (indices, values) in alike.items():
            matrix[np.ix_(indices, [columns[key] for key in keys])] = np.reshape(values, (-1, len(keys)))
        return cls(columns, matrix)

    @property
    def keys(self) -> list[str]:
        return list(self._columns)

    def column(self, key: str, absent: float = math.nan) -> np.ndarray:
        if key not in self._columns:
            return np.full(len(self), absent)
        values = self._values[:, self._columns[key]]
        return np.where(values == _ABSENT, absent, values)

    def has(self, key: str) -> np.ndarray:
        """Return a mask of the rows that have this metric, whether or not it is finite."""
        return self.column(key, _ABSENT) != _ABSENT

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __len__(self) -> int:
        return len(self._values)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: Any) -> Row | Self:
        if isinstance(index, slice):
            return type(self)(self._columns, self._values[index])
        values = zip(self._columns, self._values[index].tolist(), strict=True)
        return {key: int(value) if key == "step" else value for key, value in values if value != _ABSENT}


class Run:
    """A run's config and metrics. Costs are only meaningful within one of its `segments`, each of which is a `Run`.

    Attributes:
        config: of the last start.
        is_part: whether it is one of several segments.
        is_unrecorded: whether its steps ran in a layout that was not recorded, and is not the config's.
    """

    def __init__(
        self, path: Path, config: Mapping[str, Any], rows: Iterable[Row], starts: Sequence[Start] = ()
    ) -> None:
        self.path, self.config, self.starts = path, config, starts
        self.rows = rows if isinstance(rows, Rows) else Rows.of(rows)
        self.steps = self.rows.column("step").astype(int)
        self.is_part = self.is_unrecorded = False
        self._is_skipped = self.rows.column("skipped", 0) != 0

    @cached_property
    def segments(self) -> list["Run"]:
        """The run, split wherever a resume changed a setting that affects the cost."""
        edges = [*np.searchsorted(self.steps, [start.first_step for start in self.starts]).tolist(), len(self.rows)]
        spans = [(start, range(*span)) for start, span in zip(self.starts, pairwise(edges), strict=True)]
        segments: list[Run] = []
        for _, alike in groupby(filter(lambda item: item[1], spans), lambda item: _cost_facts(item[0])):
            starts, rows = zip(*alike, strict=True)
            segment = Run(self.path, starts[-1].config, self.rows[rows[0].start : rows[-1].stop], starts)
            segments += segment._split_by_traffic() if starts[0].facts is None else [segment]
        for segment in segments:
            segment.is_part = len(segments) > 1
        return segments or [self]

    def _split_by_traffic(self) -> Iterator["Run"]:
        """Split a run of the first release, which did not record its starts, where its layout changed.

        Each start measured its activations once, so a change in them marks a start. The bytes sent then tell the
        layouts apart.
        """
        restarts = np.flatnonzero(np.diff(self.rows.column("memory/activation_bytes", 0))) + 1
        marks = [self.rows.column(key, 0) for key in _LAYOUT_METRICS]
        spans = pairwise([0, *restarts.tolist(), len(self.rows)])
        for _, alike in groupby(spans, lambda span: [mark[span[1] - 1] for mark in marks]):
            firsts, stops = zip(*alike, strict=True)
            segment = Run(self.path, self.config, self.rows[firsts[0] : stops[-1]], self.starts)
            segment.is_unrecorded = stops[-1] < len(self.rows)
            yield segment

    @property
    def facts(self) -> Facts:
        return (self.starts and self.starts[-1].facts) or Facts()

    @cached_property
    def _is_typical(self) -> np.ndarray:
        unusual = [self.steps[0], *(start.first_step for start in self.starts)]
        for config in (self.config, *(start.config for start in self.starts)):
            unusual += config["train"].get("profile_steps", ())
        return ~(self._is_skipped | np.isin(self.steps, unusual))

    @cached_property
    def _is_steady(self) -> np.ndarray:
        return self._is_typical if self._is_typical.any() else ~self._is_typical

    @property
    def timed_steps(self) -> int:
        """The number of typical steps. If it is 0, `steady` falls back on all the steps."""
        return int(self._is_typical.sum())

    def steady(self, key: str) -> np.ndarray:
        """Return a metric in each typical step, with 0 where it was not logged.

        Skipped and profiled steps are not typical, and neither is the first step after a start, which warms up.
        """
        return self.rows.column(key, 0)[self._is_steady]

    def has(self, key: str) -> bool:
        return bool(self.rows.has(key)[self._is_steady].all())

    def series(self, key: str) -> dict[int, float]:
        """Return the finite values of a metric, by step."""
        values = self.rows.column(key)
        return dict(zip(*(each[np.isfinite(values)].tolist() for each in (self.steps, values)), strict=True))

    @property
    def trained_ends(self) -> tuple[Row, Row]:
        """The rows of the first and the last step that was not skipped, or of all steps if all were skipped."""
        trained = np.flatnonzero(~self._is_skipped | self._is_skipped.all())
        return self.rows[int(trained[0])], self.rows[int(trained[-1])]

    @property
    def skipped_steps(self) -> set[int]:
        return set(self.steps[self._is_skipped].tolist())

    @property
    def model_name(self) -> str:
        model = self.config["model"]
        return model["name_or_path"] or f"{model['overrides']['model_type']} from scratch"

    def mean(self, key: str) -> float:
        return float(self.steady(key).mean())

    def median(self, key: str) -> float:
        return float(np.median(self.steady(key)))

    def comm(self, field: str) -> float:
        """Return the mean `bytes`, `calls`, `seconds` or `exposed_seconds` per step, summed over all axes."""
        return sum(self.mean(f"comm/{axis}/{field}") for axis in AXES)


def _cost_facts(start: Start) -> object:
    return cost_settings(start.config), start.facts and start.facts.device


def read_run(run_dir: str | Path) -> Run:
    """Read a run from its `train.output_dir`, or from the `output_dir` of a trainer with the mixin."""
    path = Path(run_dir, MIXIN_DIR) if Path(run_dir, MIXIN_DIR).is_dir() else Path(run_dir)
    for name in (CONFIG_FILE, METRICS_FILE):
        if not (path / name).is_file():
            raise UserError(f"{path} is not a run folder: it has no {name}. Give a run's train.output_dir.")
    try:
        config = read_config(path)
        layout(config["parallelism"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path / CONFIG_FILE} is not the config of a ds_tp run.") from None
    try:
        run = Run(Path(run_dir), config, read_rows(path / METRICS_FILE), read_starts(path))
    except TypeError:
        raise UserError(
            f"{path / METRICS_FILE} has a metric that is not a number. Repair or delete its line."
        ) from None
    if not run.rows:
        raise UserError(f"{path} has not finished a step yet.")
    if len(lacking := run.steps[~run.rows.has("loss")]):
        raise UserError(f"{path / METRICS_FILE} has no loss for step {lacking[0]}. Repair or delete its line.")
    return run
