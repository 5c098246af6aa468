"""The loss, and its scaling.

DeepSpeed averages gradients over a step's micro-batches and over dp x cp. Where those hold terms of one sum,
the factors here undo that.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_tp.comm import collectives
from ds_tp.comm.host import to_device
from ds_tp.comm.topology import Topology
from ds_tp.config import TensorParallelLinearMode
from ds_tp.context_parallel.collator import Batch
from ds_tp.tensor_parallel.mappings import leave_parallel

_SUM = TensorParallelLinearMode.ALL_REDUCE

LossFunction = Callable[[Tensor, dict[str, Tensor]], Tensor]
"""From a micro-batch's token log-probabilities and its samples to its loss."""


class LazyLogits(NamedTuple):
    """The last stage's hidden states for a micro-batch, from which a loss takes what it needs."""

    hidden_states: Tensor
    head: Any
    batch: Batch
    balancing: Tensor | None = None  # this cp rank's term of the sequences' mean balancing loss, with its coefficient

    def own_loss_sum(self, scale: Tensor | float = 1.0) -> Tensor:
        """The summed loss of this cp rank's tokens, times `scale`."""
        return self.head(self.hidden_states, self.batch.labels.flatten(), scale=scale)

    def mean_loss(self, targets: Tensor | int | None = None) -> Tensor:
        """As transformers' `loss`, which includes the balancing term."""
        scale = 1 / (max(self.batch.counted, 1) if targets is None else targets)
        if self.hidden_states.dtype == torch.float16:  # Gradients taken now, without the loss scale, would underflow.
            own = self.head(self.hidden_states, self.batch.labels.flatten(), "none").sum() * scale
        else:
            own = self.own_loss_sum(scale)
        own = own if self.balancing is None else own + self.balancing
        return leave_parallel(self._summed_over_cp(own), self.batch.split.pg, _SUM)

    def token_logprobs(self) -> Tensor:
        """`[batch, length]`, whole and lined up with the labels: 0 where a token is no target."""
        losses = self.head(self.hidden_states, self.batch.labels.flatten(), "none").view(self.batch.labels.shape)
        return F.pad(-self._whole(losses)[:, :-1], (1, 0))

    def logits(self) -> Tensor:
        """`[batch, length, vocabulary]`, whole: for a look at a small model, since training never needs them."""
        span = self.head.span
        own = F.pad(self.head(self.hidden_states), (span.start, self.head.vocab_size - span.stop))
        return self._whole(leave_parallel(own, self.head.pg, _SUM).unflatten(0, self.batch.labels.shape))

    def _whole(self, own: Tensor) -> Tensor:
        return self.batch.split.gather(self._summed_over_cp(own))[:, : self.batch.length]

    def _summed_over_cp(self, own: Tensor) -> Tensor:
        """For a result that is whole on every cp rank, each of which then holds one term of its gradient."""
        ranks = self.batch.split.pg.size()
        if own.requires_grad and ranks > 1:
            own.register_hook(lambda grad: grad * ranks)
        return own


class MicroBatch(NamedTuple):
    """A micro-batch, and what the last stage makes of it."""

    batch: Batch
    objective: Callable[[LazyLogits], Tensor]
    chunk: int = 0  # which of this rank's chunks is to run


class Objective:
    """One step's loss, as a term for each of this rank's micro-batches. The mean of all ranks' terms is the loss.

    It is the mean cross-entropy of all the step's targets, or else the mean of `loss_fn` over all its micro-batches.
    The balancing loss adds its gradient, but not its value. `loss_scale` is what fp16 multiplies the loss by.
    """

    def __init__(
        self, batches: Sequence[Batch], topology: Topology, loss_fn: LossFunction | None, loss_scale: float = 1.0
    ) -> None:
        self._batches, self._loss_fn, self._loss_scale = batches, loss_fn, loss_scale
        if loss_fn is None:
            targets = to_device(torch.tensor(sum(batch.counted for batch in batches)), topology.device)
            self._scale = topology.dp_cp_pg.size() / collectives.all_reduce(targets, topology.dp_pg)().clamp(min=1)

    def term(self, samples: dict[str, Tensor], logits: LazyLogits) -> Tensor:
        if self._loss_fn is None:
            # The first factor cancels in backward, so the head's gradients are rounded once, with their whole scale.
            own = len(self._batches) / self._loss_scale * logits.own_loss_sum(self._scale * self._loss_scale)
            return _guarded(_balanced(own, logits))
        logprobs = logits.token_logprobs()
        loss = self._loss_fn(logprobs, {name: values.to(logprobs.device) for name, values in samples.items()})
        # No gradient passes the head where there is no target.
        return _guarded(_balanced(loss.float(), logits), logits.hidden_states)


def _balanced(loss: Tensor, logits: LazyLogits) -> Tensor:
    term = logits.balancing
    return loss if term is None else loss + logits.batch.split.pg.size() * (term - term.detach())


def _guarded(loss: Tensor, *inputs: Tensor) -> Tensor:
    """A non-finite loss gets NaN gradients, so that every rank's optimizer skips the step, with no wait on the host."""
    is_finite = loss.detach().isfinite().all()
    for tensor in (loss, *inputs):
        if tensor.requires_grad:
            tensor.register_hook(lambda grad: torch.where(is_finite, grad, torch.nan))
    return loss
