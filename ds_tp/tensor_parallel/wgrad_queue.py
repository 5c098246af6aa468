"""Moving the work for weight gradients (wgrad) to where it overlaps with other work in backward.

The rest of backward needs no wgrad, so its matmul can wait for a later collective. And its input does not depend on any
gradient, so the all-gather of that input can start early.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Variable

Gradients = Callable[[], Sequence[Tensor]]
Prefetch = Callable[[], None]  # launches the gather of a wgrad's input


class _WgradQueue:
    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.unclaimed = {weight: slot for slot, weight in enumerate(weights)}
        self.waiting: list[tuple[Sequence[int], Gradients]] = []
        self.taken: dict[int, Tensor] = {}
        self.offered: list[Prefetch] = []

    def flush(self) -> None:
        while self.waiting:
            slots, gradients = self.waiting.pop(0)
            self.taken.update(zip(slots, gradients(), strict=True))

    def add(self, slots: Sequence[int], gradients: Gradients) -> None:
        self.waiting.append((slots, gradients))
        Variable._execution_engine.queue_callback(self._end_pass)

    def _end_pass(self) -> None:
        """A backward pass that stops inside the block must leave no gradient behind, and no gather in flight."""
        self.flush()
        self.taken.clear()


_open: ContextVar[_WgradQueue | None] = ContextVar("wgrad_queue", default=None)


class WgradSlot(NamedTuple):
    """A linear layer's place in the queue of its block. Without `slots`, it computes its wgrad at once."""

    wgrad_queue: _WgradQueue | None = None
    slots: Sequence[int] = ()

    @property
    def has_work(self) -> bool:
        return bool(self.wgrad_queue and self.wgrad_queue.waiting)

    def flush(self) -> None:
        """Compute the wgrads that other layers have queued. Call it while a collective is in flight."""
        if self.wgrad_queue:
            self.wgrad_queue.flush()

    def offer_prefetch(self, prefetch: Prefetch) -> None:
        """Call it in a column layer's forward. The next row layer, whose backward comes first, will run it."""
        if self.wgrad_queue:
            self.wgrad_queue.offered.append(prefetch)

    def take_prefetches(self) -> list[Prefetch]:
        """Call it in a row layer's forward, and run the prefetches in its backward."""
        if not self.wgrad_queue:
            return []
        offered, self.wgrad_queue.offered = self.wgrad_queue.offered, []
        return offered

    def submit(self, gradients: Gradients) -> Sequence[Tensor | None]:
        """Queue the wgrads, or compute them now if the layer has no slots. The layer's backward returns the result."""
        if not (self.wgrad_queue and self.slots):
            return gradients()
        self.wgrad_queue.add(self.slots, gradients)
        return [None] * len(self.slots)


def wgrad_slot(weights: Sequence[Tensor]) -> WgradSlot:
    """Claim a place in the open queue, for a layer that is about to use these weights in forward."""
    wgrad_queue = _open.get()
    if wgrad_queue is None or not all(weight in wgrad_queue.unclaimed for weight in weights):
        return WgradSlot(wgrad_queue)
    return WgradSlot(wgrad_queue, [wgrad_queue.unclaimed.pop(weight) for weight in weights])


@contextmanager
def delay_wgrad(hidden_states: Tensor, weights: Sequence[Tensor]) -> Iterator[Tensor]:
    """Delay these weights' wgrads, so that each overlaps with the next linear layer's collective in backward.

    All layers inside must descend from the tensor that this yields: its backward hands the gradients to autograd,
    so DeepSpeed sees them as it sees any other, before it leaves the block.
    """
    trained = [weight for weight in weights if weight.requires_grad]
    wgrad_queue = _WgradQueue(trained) if trained and hidden_states.requires_grad else None
    token = _open.set(wgrad_queue)
    try:
        yield _FlushWgrads.apply(wgrad_queue, hidden_states, *trained) if wgrad_queue else hidden_states
    finally:
        _open.reset(token)


class _FlushWgrads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wgrad_queue: _WgradQueue, hidden_states: Tensor, *weights: Tensor) -> Tensor:
        ctx.wgrad_queue, ctx.count = wgrad_queue, len(weights)
        return hidden_states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.wgrad_queue.flush()
        return None, grad, *(ctx.wgrad_queue.taken.pop(slot, None) for slot in range(ctx.count))
