"""From the stream to the loss, a chunk of tokens at a time: neither all logits nor the gathered stream exist at once.

A chunk is the same rows of every rank's shard. Its gather hides behind the chunk before, its softmax statistics behind
the chunk after, and the reduction of its gradient behind the weight's gradient.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ds_tp.comm.meter import phase
from ds_tp.layout.pieces import loss_chunk_tokens
from ds_tp.tensor.loss import Scores, Targets
from ds_tp.tensor.overlap import TensorAxis


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """In fp32 at least: a bf16 running sum would drop the later terms' low bits."""
    if total is None:
        return (left @ right).to(torch.promote_types(left.dtype, torch.float32))
    return total.addmm_(left, right) if total.dtype == left.dtype else total.add_(left @ right)


class _Chunk(NamedTuple):
    rows: slice  # of each shard
    hidden: Tensor
    targets: Targets
    scores: Callable[[], Scores]
    slope: Tensor | None  # of the soft cap


@dataclass(frozen=True)
class ChunkedLoss:
    """`labels` are the whole sequence's; a stream is `[this rank's tokens, hidden]`."""

    axis: TensorAxis
    labels: Tensor
    vocab_size: int
    softcap: float | None

    def summed(self, stream: Tensor, weight: Tensor) -> Tensor:
        if torch.is_grad_enabled() and (stream.requires_grad or weight.requires_grad):
            return _SummedLoss.apply(self, stream, weight)
        return self.losses(stream, weight).sum()

    def by_token(self, stream: Tensor, weight: Tensor) -> Tensor:
        return _TokenLosses.apply(self, stream, weight)

    def losses(self, stream: Tensor, weight: Tensor) -> Tensor:
        return self._joined([chunk.scores().losses for chunk in self._chunks(stream, weight)])

    def losses_and_grads(
        self, stream: Tensor, weight: Tensor, losses_grad: Tensor | None, wanted: Sequence[bool]
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """`wanted` says whether the stream and the weight need their gradients."""
        losses, weight_grad = [], None
        stream_grad = torch.empty_like(stream) if wanted[0] else None
        for rows, hidden, targets, scores, slope in self._chunks(stream, weight):
            loss, softmax, share = scores()
            grad = targets.logits_grad(softmax, share, 1.0 if losses_grad is None else self._taken(losses_grad, rows))
            grad = (grad if slope is None else grad.mul_(slope)).to(weight.dtype)
            losses.append(loss)
            if stream_grad is not None:
                with phase("backward"):
                    reduced = self.axis.reduce(grad @ weight)
            if wanted[1]:
                weight_grad = _add_product(weight_grad, grad.T, hidden)
            if stream_grad is not None:
                stream_grad[rows] = reduced()
            del scores, softmax, grad, slope  # before the next chunk's are made
        return self._joined(losses), stream_grad, None if weight_grad is None else weight_grad.to(weight.dtype)

    def _chunks(self, stream: Tensor, weight: Tensor) -> Iterator[_Chunk]:
        axis = self.axis
        size = max(1, loss_chunk_tokens(stream.shape[1], self.vocab_size, axis.pg.size()) // axis.shards)
        started: deque[_Chunk] = deque()
        gathering = axis.gather(stream[:size])
        for start in range(0, len(stream), size):
            rows, hidden = slice(start, start + size), gathering()
            if rows.stop < len(stream):
                gathering = axis.gather(stream[rows.stop : rows.stop + size])
            targets = Targets(self._taken(self.labels, rows), self.vocab_size, axis.pg)
            logits = soft_cap(hidden @ weight.T, self.softcap)
            slope = None if self.softcap is None else 1 - (logits / self.softcap).square()
            started.append(_Chunk(rows, hidden, targets, targets.score(logits), slope))
            del logits, slope
            if len(started) > (axis.pg.size() > 1):
                yield started.popleft()
        while started:
            yield started.popleft()

    def _taken(self, whole: Tensor, rows: slice) -> Tensor:
        return whole.reshape(self.axis.shards, -1)[:, rows].flatten()

    def _joined(self, chunks: list[Tensor]) -> Tensor:
        return torch.cat([chunk.view(self.axis.shards, -1) for chunk in chunks], 1).flatten()


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: ChunkedLoss, stream: Tensor, weight: Tensor) -> Tensor:
        losses, *grads = loss.losses_and_grads(stream, weight, None, ctx.needs_input_grad[1:])
        ctx.save_for_backward(*grads)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(None if saved is None else saved * grad for saved in ctx.saved_tensors)


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: ChunkedLoss, stream: Tensor, weight: Tensor) -> Tensor:
        ctx.loss = replace(loss, labels=loss.labels.clone())  # the caller may fill its buffer again
        ctx.save_for_backward(stream, weight)
        return loss.losses(stream, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.loss.losses_and_grads(*ctx.saved_tensors, grad, ctx.needs_input_grad[1:])[1:]
