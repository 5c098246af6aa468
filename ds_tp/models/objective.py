"""The loss, and its scaling.

DeepSpeed averages gradients over dp x cp. So a rank's term of the loss is multiplied by the number of those ranks, and
the loss is the mean of their terms.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives
from ds_tp.comm.host import to_device
from ds_tp.comm.topology import Topology
from ds_tp.config import TensorParallelLinearMode
from ds_tp.context_parallel.collator import Batch
from ds_tp.sharding.splits import aligned_split
from ds_tp.tensor_parallel.chunked_divergence import ShardedLogits, chunked_divergence
from ds_tp.tensor_parallel.group import TensorParallel
from ds_tp.tensor_parallel.mappings import all_reduced, enter_parallel, leave_parallel

_SUM = TensorParallelLinearMode.ALL_REDUCE

LossFunction = Callable[[Tensor, dict[str, Tensor]], Tensor]
"""Takes a micro-batch's token log-probabilities and its samples, and returns its loss."""


class LazyLogits(NamedTuple):
    """The last stage's hidden states for a micro-batch, from which a loss takes what it needs."""

    hidden_states: Tensor
    head: Any
    batch: Batch
    balancing: Tensor | None = None  # this rank's term of the balancing loss
    balancing_coefficient: float = 0.0

    def local_loss_sum(self, scale: Tensor | float = 1.0) -> Tensor:
        """The summed loss of this cp rank's tokens, times `scale`."""
        return self.head(self.hidden_states, self.batch.labels.flatten(), scale=scale)

    def cross_entropy_term(self, targets: Tensor, ranks: int, loss_scale: float | None = None) -> Tensor:
        """This rank's term of the mean cross-entropy of `targets` tokens, which are spread over `ranks` ranks.

        The head takes its gradients at once, so it is given their full scale, fp16's included, and rounds them once.
        """
        scale = ranks / targets.clamp(min=1)
        if loss_scale is None and self.hidden_states.dtype == torch.float16:  # With no loss scale they would underflow.
            return -scale * self.local_logprobs().sum()
        return self.local_loss_sum(scale * (loss_scale or 1.0)) / (loss_scale or 1.0)

    def weighted_balancing(self) -> Tensor | float:
        return 0.0 if self.balancing is None else self.balancing_coefficient * self.balancing

    def mean_loss(self, targets: Tensor, pg: ProcessGroup) -> Tensor:
        """The `loss` that transformers would return, with its balancing term, for a batch that is spread over `pg`."""
        return mean_over(self.cross_entropy_term(targets, pg.size()) + pg.size() * self.weighted_balancing(), pg)

    def local_logprobs(self, **head_options: Any) -> Tensor:
        """`[batch, tokens]`: the log-probability of what each of this cp rank's tokens predicts, or 0."""
        labels = self.batch.labels
        return -self.head(self.hidden_states, labels.flatten(), "none", **head_options).view(labels.shape)

    def local_divergence(
        self, teacher: "LazyLogits | None", tp_pg: ProcessGroup, beta: float, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """`[batch, tokens]`: each token's divergence from a teacher on the same batch, and its detached entropy."""
        with torch.no_grad():
            theirs = teacher._sharded(tp_pg, temperature) if teacher else None
        divergence, entropy = chunked_divergence(
            self._sharded(tp_pg, temperature), theirs, beta, self.head.vocabulary.size
        )
        return divergence.view_as(self.batch.labels), entropy.view_as(self.batch.labels)

    def local_entropy(self, tp_pg: ProcessGroup, temperature: float) -> Tensor:
        """`[batch, tokens]`: each token's entropy, with a gradient. It is -KL(p || 1)."""
        return -self.local_divergence(None, tp_pg, 1.0, temperature)[0]

    def _sharded(self, tp_pg: ProcessGroup, temperature: float) -> ShardedLogits:
        if not self.head.is_replicated:
            logits = self.head.projection(self.hidden_states, temperature)
            return logits._replace(inputs=logits.inputs.to(logits.weight.dtype))
        span = aligned_split(self.head.vocabulary.size, tp_pg.size())[tp_pg.rank()]
        columns = enter_parallel(self.hidden_states, tp_pg, _SUM)[:, span.start : span.stop]
        return ShardedLogits(columns / temperature, None, None, TensorParallel(tp_pg))

    def token_logprobs(self) -> Tensor:
        """The full rows' log-probabilities, `[batch, length]`, aligned with the labels. Non-targets have 0."""
        return F.pad(self.gather(self.local_logprobs())[:, :-1], (1, 0))

    def logits(self) -> Tensor:
        """The full logits, `[batch, length, vocabulary]`. They are large, and training never needs them."""
        size, span, pg = self.head.vocabulary
        term = F.pad(self.head(self.hidden_states), (span.start, size - span.stop))
        return self.gather(leave_parallel(term, pg, _SUM).unflatten(0, self.batch.labels.shape))

    def gather(self, local: Tensor) -> Tensor:
        """Gather a value for each token over cp, into full rows."""
        split = self.batch.split
        return split.gather(scale_gradient(local, split.pg.size()))[:, : self.batch.length]


def scale_gradient(tensor: Tensor, ranks: int) -> Tensor:
    """Undo DeepSpeed's mean over `ranks` ranks, for this rank's shard of a result that they all gather and use."""
    if tensor.requires_grad and ranks > 1:
        tensor.register_hook(lambda grad: grad * ranks)
    return tensor


def mean_over(term: Tensor, pg: ProcessGroup) -> Tensor:
    """The mean of the ranks' terms. Its gradient is this rank's term's, since DeepSpeed takes the mean of those."""
    return term if pg.size() == 1 else all_reduced(term.detach(), pg) / pg.size() + (term - term.detach())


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
            self._targets, self._ranks = collectives.all_reduce(targets, topology.dp_pg)(), topology.dp_cp_pg.size()

    def term(self, samples: dict[str, Tensor], logits: LazyLogits) -> Tensor:
        if self._loss_fn is None:
            # The first factor cancels in backward, which takes the mean over the micro-batches.
            term = len(self._batches) * logits.cross_entropy_term(self._targets, self._ranks, self._loss_scale)
            return _guarded(_balanced(term, logits))
        logprobs = logits.token_logprobs()
        loss = self._loss_fn(logprobs, {name: values.to(logprobs.device) for name, values in samples.items()})
        # No gradient passes the head where there is no target.
        return _guarded(_balanced(loss.float(), logits), logits.hidden_states)


def _balanced(loss: Tensor, logits: LazyLogits) -> Tensor:
    term = logits.weighted_balancing()
    return loss if isinstance(term, float) else loss + logits.batch.split.pg.size() * (term - term.detach())


def _guarded(loss: Tensor, *inputs: Tensor) -> Tensor:
    """A non-finite loss gets NaN gradients, so that every rank's optimizer skips the step, with no wait on the host."""
    is_finite = loss.detach().isfinite().all()
    for tensor in (loss, *inputs):
        if tensor.requires_grad:
            tensor.register_hook(lambda grad: torch.where(is_finite, grad, torch.nan))
    return loss
