"""The loss, a chunk of tokens at a time: neither all logits nor all gathered hidden states exist at once.

A chunk is the same rows of every rank's shard. Its all-gather overlaps with the previous chunk, the exchange of its
softmax statistics with the next chunk, and the reduction of its input gradient with its wgrad.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ds_tp.comm.meter import phase
from ds_tp.kernels import matmul
from ds_tp.kernels.cross_entropy import local_moments, scaled
from ds_tp.sharding.splits import loss_chunk_tokens
from ds_tp.tensor_parallel.group import TensorParallel
from ds_tp.tensor_parallel.loss import Scores, TokenStatistics, Vocabulary


class _Chunk(NamedTuple):
    rows: slice  # of each shard
    hidden: Tensor
    scores: Callable[[], Scores]
    moments: Any  # a tensor, if they were asked for


@dataclass(frozen=True)
class ChunkedLoss:
    """The cross-entropy of one micro-batch, from `[local tokens, hidden]` states and the full sequence's labels.

    `by_token` also calls `report`, with statistics that it takes while it has each chunk's logits.
    """

    tp: TensorParallel
    labels: Tensor
    vocabulary: Vocabulary
    softcap: float | None
    report: Callable[[TokenStatistics], None] | None = None

    def summed(self, hidden_states: Tensor, weight: Tensor, scale: Tensor | float) -> Tensor:
        """The scaled sum of the losses. Its gradients are computed in forward, while each chunk's logits exist."""
        if torch.is_grad_enabled() and (hidden_states.requires_grad or weight.requires_grad):
            return _SummedLoss.apply(self, hidden_states, weight, scale)
        return self.losses(hidden_states, weight).sum() * scale

    def by_token(self, hidden_states: Tensor, weight: Tensor) -> Tensor:
        """Each token's loss. Backward computes the logits again."""
        return _TokenLosses.apply(self, hidden_states, weight)

    def losses(self, hidden_states: Tensor, weight: Tensor) -> Tensor:
        losses, moments = [], []
        for chunk in self._chunks(hidden_states, weight):
            losses.append(chunk.scores().losses)
            moments.append(chunk.moments)
        if self.report:
            self.report(self.vocabulary.statistics(join_chunks(moments, self.tp.shards)))
        return join_chunks(losses, self.tp.shards)

    def losses_and_grads(
        self, hidden_states: Tensor, weight: Tensor, losses_grad: Tensor, wanted: Sequence[bool]
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The losses, and the gradients of the hidden states and of the weight, each if it is `wanted`.

        The weight's gradient stays in fp32 at least.
        """
        losses, weight_grad = [], None
        hidden_grad = torch.empty_like(hidden_states) if wanted[0] else None
        for rows, hidden, scores, _ in self._chunks(hidden_states, weight):
            loss, logits_grad = scores()
            losses.append(loss)
            with phase("backward"):
                grad = logits_grad(take_chunk(losses_grad, rows, self.tp.shards), weight.dtype)
                if hidden_grad is not None:
                    reduced = self.tp.reduce(matmul.dgrad(weight)(grad))
                if wanted[1]:
                    weight_grad = matmul.accumulate_wgrad(weight_grad, grad, hidden)
                if hidden_grad is not None:
                    hidden_grad[rows] = reduced()
            del scores, logits_grad, grad  # before the next chunk's are made
        return join_chunks(losses, self.tp.shards), hidden_grad, weight_grad

    def _chunks(self, hidden_states: Tensor, weight: Tensor) -> Iterator[_Chunk]:
        """Yield the chunks in order. Over several ranks, the next one has already been started."""
        tp = self.tp
        size = max(1, loss_chunk_tokens(hidden_states.shape[1], self.vocabulary.size, tp.pg.size()) // tp.shards)
        started: deque[_Chunk] = deque()
        gathering = tp.gather(hidden_states[:size])
        for start in range(0, len(hidden_states), size):
            rows, hidden = slice(start, start + size), gathering()
            if rows.stop < len(hidden_states):
                gathering = tp.gather(hidden_states[rows.stop : rows.stop + size])
            started.append(self._start(rows, hidden, weight))
            if len(started) > (tp.pg.size() > 1):
                yield started.popleft()
        while started:
            yield started.popleft()

    def _start(self, rows: slice, hidden: Tensor, weight: Tensor) -> _Chunk:
        logits, labels = matmul.forward(weight)(hidden), take_chunk(self.labels, rows, self.tp.shards)
        scores = self.vocabulary.score(logits, labels, self.softcap, in_place=True)
        return _Chunk(rows, hidden, scores, local_moments(logits, self.softcap) if self.report else None)


def take_chunk(by_token: Tensor, rows: slice, shards: int) -> Tensor:
    """The same `rows` of each shard, from a tensor whose last dimension is the full sequence."""
    return by_token.unflatten(-1, (shards, -1))[..., rows].flatten(-2)


def join_chunks(chunks: Sequence[Tensor], shards: int) -> Tensor:
    """Put all chunks' values back into the order of the full sequence."""
    return torch.cat([chunk.unflatten(-1, (shards, -1)) for chunk in chunks], -1).flatten(-2)


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: ChunkedLoss, hidden_states: Tensor, weight: Tensor, scale: Tensor | float) -> Tensor:
        each = torch.ones_like(loss.labels, dtype=torch.promote_types(hidden_states.dtype, torch.float32)) * scale
        losses, hidden_grad, weight_grad = loss.losses_and_grads(hidden_states, weight, each, ctx.needs_input_grad[1:])
        # CUDA scales and rounds it in one pass, in backward. A CPU would make an fp32 temporary for that.
        if weight_grad is not None and not weight_grad.is_cuda:
            weight_grad = weight_grad.to(weight.dtype)
        ctx.dtype = weight.dtype
        ctx.save_for_backward(hidden_grad, weight_grad)
        return losses.sum() * scale

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(None if saved is None else scaled(saved, grad, ctx.dtype) for saved in ctx.saved_tensors), None


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: ChunkedLoss, hidden_states: Tensor, weight: Tensor) -> Tensor:
        ctx.loss = replace(loss, labels=loss.labels.clone(), report=None)  # the caller may fill its buffer again
        ctx.save_for_backward(hidden_states, weight)
        return loss.losses(hidden_states, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.loss.losses_and_grads(*ctx.saved_tensors, grad, ctx.needs_input_grad[1:])[1:]
