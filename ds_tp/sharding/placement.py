"""The placement record, which says what part of the full tensor a parameter holds.

Initialising, loading, the gradient norm, checkpoints and export all read this one record. They see every
tensor as a matrix, `[shape[0], everything else]`, and every part of it as a box of rows and columns.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ds_tp.sharding.splits import overlap, scaled


class Box(NamedTuple):
    """A rectangle of a tensor that is seen as a matrix."""

    rows: range
    columns: range

    @classmethod
    def full(cls, shape: tuple[int, ...]) -> "Box":
        return cls(range(shape[0] if shape else 1), range(math.prod(shape[1:])))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def intersect(self, other: "Box") -> "Box":
        return Box(overlap(self.rows, other.rows), overlap(self.columns, other.columns))

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """The index of this box in a matrix that holds the box `outer`."""
        top, left = outer.rows.start, outer.columns.start
        return (
            slice(self.rows.start - top, self.rows.stop - top),
            slice(self.columns.start - left, self.columns.stop - left),
        )

    def of(self, full: Tensor) -> Tensor:
        """A view of this box in the full tensor."""
        outer = Box.full(tuple(full.shape))
        return full.view(outer.shape)[self.within(outer)]

    def cut(self, elements: range) -> Iterator["Box"]:
        """The boxes, three at most, that a contiguous range of this box's elements covers, in row-major order."""
        width, start = len(self.columns), elements.start
        while start < elements.stop:
            row, column = divmod(start, width)
            left = elements.stop - start
            height = left // width if column == 0 and left >= width else 1
            box = Box(self.rows[row : row + height], self.columns[column : column + left])
            yield box
            start += box.size


class Section(NamedTuple):
    """A box of the full tensor, and where it lies in the rank's local tensor."""

    full: Box
    local: Box

    def to_full(self, part: Box) -> Box:
        rows, columns = part.within(self.local)
        return Box(self.full.rows[rows], self.full.columns[columns])


@dataclass(frozen=True)
class Placement:
    """A tp rank holds these `spans`, side by side, along `dim` of a full tensor of `shape`.

    A fused weight, such as q, k and v in one, has a span for each of its sections. Among the ranks that hold replicas
    of the same spans, one is the `owner`. Experts are sharded over `ep` ranks instead; for other weights `ep` is 0.
    """

    shape: tuple[int, ...]
    dim: int
    spans: tuple[range, ...]
    owner: bool = True
    ep: int = 0

    @property
    def local_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.dim], sum(map(len, self.spans)), *self.shape[self.dim + 1 :])

    @property
    def sections(self) -> list[Section]:
        """Any dimensions before `dim`, other than the first, must have size 1."""
        full, axis = Box.full(self.shape), "columns" if self.dim else "rows"
        spans = [scaled(span, math.prod(self.shape[self.dim + 1 :]) if self.dim else 1) for span in self.spans]
        return [
            Section(full._replace(**{axis: span}), full._replace(**{axis: range(start, start + len(span))}))
            for span, start in zip(spans, accumulate(map(len, spans), initial=0), strict=False)
        ]

    def take(self, full: Tensor) -> Tensor:
        return torch.cat([full.narrow(self.dim, span.start, len(span)) for span in self.spans], self.dim)

    def tag(self, parameter: nn.Parameter) -> None:
        # DeepSpeed counts a flagged parameter in the gradient norm on every tp rank, others on tp rank 0 alone.
        parameter.__dict__.update(ds_tp_placement=self, tensor_model_parallel=self.owner)


def placement_of(parameter: Tensor) -> Placement | None:
    """The parameter's placement, or None if every tp rank holds all of it."""
    return getattr(parameter, "ds_tp_placement", None)


def sections_of(parameter: Tensor, shape: Sequence[int] | None = None) -> tuple[tuple[int, ...], list[Section]]:
    """The full parameter's shape, and this tp rank's sections of it. Pass `shape` if ZeRO-3 has taken its data."""
    if placement := placement_of(parameter):
        return placement.shape, placement.sections
    shape = tuple(parameter.shape if shape is None else shape)
    return shape, [Section(Box.full(shape), Box.full(shape))]


def local_box(sections: Sequence[Section]) -> Box:
    last = sections[-1].local
    return Box(range(last.rows.stop), range(last.columns.stop))


class ShardedModule(nn.Module):
    """A module whose parameters keep their placements, even where torch replaces the parameter objects."""

    def __init__(self) -> None:
        super().__init__()
        self._shards: dict[str, Placement] = {}

    def add_shard(
        self, name: str, shard: Placement, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        self._shards[name] = shard
        self.register_parameter(name, nn.Parameter(torch.empty(shard.local_shape, device=device, dtype=dtype)))

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if param is not None and name in self._shards:
            self._shards[name].tag(param)
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        for name, shard in self._shards.items():
            shard.tag(getattr(self, name))
        return self
