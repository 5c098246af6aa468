"""What our parts of a model share during one call of its original `forward`, which has no argument for it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from ds_tp.context_parallel.collator import Batch
from ds_tp.context_parallel.look_ahead import MutualSpan
from ds_tp.context_parallel.ring import AttentionCache
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.errors import UserError
from ds_tp.sharding.random import derive_seed

Weights = Mapping[tuple[nn.Module, str], Tensor]
"""Tensors that stand in for parameters, by the parameter's module and name."""


@dataclass(frozen=True)
class ForwardState:
    batch: Batch
    split: SequenceSplit  # of the tokens that attention is given
    tp_rank: int
    weights: Weights = field(default_factory=dict)
    seed: int | None = None  # the same on all tp ranks; None if nothing is drawn
    draws: Iterator[int] = field(default_factory=count)
    membership: Tensor | None = None  # of the tokens that this rank routes; see `Routing`
    checkpoints: Any = None  # the stage's `Checkpoints`, if its layers are recomputed
    tiles: int = 1  # in how many parts a block may take the tokens, or attention its heads
    attention_cache: AttentionCache | None = None  # of the layer that is running
    mutual_spans: tuple[MutualSpan, ...] = ()  # the images, for the layers in which their tokens see each other

    def next_seed(self, *, per_tp_rank: bool) -> int:
        return derive_seed(self.seed, next(self.draws), self.tp_rank * per_tp_rank)

    def reseed(self, *, per_tp_rank: bool) -> None:
        """Dropout must agree where tp ranks hold the same values, and should differ where they do not."""
        if self.seed is not None:
            device, seed = self.batch.input_ids.device, self.next_seed(per_tp_rank=per_tp_rank)
            generator = (
                torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
            )
            generator.manual_seed(seed)

    def part(self, name: object, **changes: Any) -> "ForwardState":
        """The state for a named part of the pass. It is seeded by its name, so recomputation repeats its draws."""
        return replace(self, seed=self.seed and derive_seed(self.seed, name), draws=count(), **changes)


_current: ContextVar[ForwardState | None] = ContextVar("forward_state", default=None)


def current_state() -> ForwardState:
    state = _current.get()
    if state is None:
        raise UserError("A part of a parallelized model was called by itself. Call the model itself.")
    return state


def is_running() -> bool:
    return _current.get() is not None


def reseed(*, per_tp_rank: bool) -> None:
    if state := _current.get():
        state.reseed(per_tp_rank=per_tp_rank)


@contextmanager
def running(state: ForwardState, *, sequence_parallel: bool) -> Iterator[None]:
    device, token = state.batch.input_ids.device, _current.set(state)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=state.seed is not None):
            state.reseed(per_tp_rank=sequence_parallel)
            yield
    finally:
        _current.reset(token)
