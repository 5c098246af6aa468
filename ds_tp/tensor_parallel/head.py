"""The output projection with its loss, which never holds all the logits."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.config import TensorParallelLinearMode
from ds_tp.kernels.cross_entropy import soft_cap
from ds_tp.sharding.placement import Placement
from ds_tp.sharding.random import init_normal
from ds_tp.tensor_parallel.chunked_loss import ChunkedLoss
from ds_tp.tensor_parallel.functional import autocast_dtype
from ds_tp.tensor_parallel.group import TensorParallel
from ds_tp.tensor_parallel.linear import TensorParallelLayer
from ds_tp.tensor_parallel.loss import TokenStatistics, Vocabulary
from ds_tp.tensor_parallel.mappings import enter_parallel

Reduction = Literal["sum", "none"]


def vocab_parallel_head(
    hidden_states: Tensor,
    weight: Tensor,
    labels: Tensor | None,
    vocabulary: Vocabulary,
    tp: TensorParallel,
    reduction: Reduction,
    scale: Tensor | float,
    *,
    softcap: float | None,
    report: Callable[[TokenStatistics], None] | None = None,
    sequence_dim: int = 0,
) -> Tensor:
    """`TensorParallelHead.forward` for any `weight`, such as that of a transformers model's output layer."""
    dtype = autocast_dtype(hidden_states) or weight.dtype
    hidden_states, weight = hidden_states.to(dtype), weight.to(dtype)
    if labels is None:
        return soft_cap(enter_parallel(hidden_states, tp.pg, tp.mode, sequence_dim) @ weight.T, softcap)
    if reduction not in ("sum", "none"):
        raise ValueError(f"reduction is {reduction!r}; use 'sum' or 'none'.")
    dim = tp.sequence_dim(hidden_states, sequence_dim)
    shape = tuple(size * tp.shards if at == dim else size for at, size in enumerate(hidden_states.shape[:-1]))
    if labels.shape != shape:
        raise ValueError(f"Expected labels of shape {shape}, not {tuple(labels.shape)}.")
    labels, tokens = labels.movedim(dim, 0), hidden_states.movedim(dim, 0).reshape(-1, weight.shape[1])
    loss = ChunkedLoss(tp, labels.flatten(), vocabulary, softcap, report)
    if reduction == "sum":
        return loss.summed(tokens, weight, scale)
    return scale * loss.by_token(tokens, weight).view(labels.shape).movedim(0, dim)


class TensorParallelHead(TensorParallelLayer):
    """The output projection and its loss, a chunk of tokens at a time. Its weight can be tied to the embedding's."""

    def __init__(
        self,
        hidden_size: int,
        vocab_size: int,
        pg: ProcessGroup,
        mode: TensorParallelLinearMode | str = TensorParallelLinearMode.ALL_REDUCE,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        async_communication: bool = True,
        *,
        sequence_dim: int = 0,
        softcap: float | None = None,
        spans: Sequence[range] | None = None,
    ) -> None:
        super().__init__(vocab_size, pg, mode, sequence_dim, spans, shareable=False)
        self.hidden_size, self.vocab_size, self.softcap = hidden_size, vocab_size, softcap
        self.async_communication = async_communication
        self.add_shard("weight", Placement((vocab_size, hidden_size), 0, (self.span,)), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_normal(self.weight, (3 * self.hidden_size) ** -0.5)

    def forward(
        self,
        stream: Tensor,
        labels: Tensor | None = None,
        reduction: Reduction = "sum",
        *,
        scale: Tensor | float = 1.0,
    ) -> Tensor:
        """The loss of the full sequence's labels (already shifted), or without labels this rank's logits.

        `sum` computes its gradients while it has each chunk's logits; `none` computes the logits again in backward.
        `scale` multiplies the loss before its gradients are rounded to the weight's precision.
        """
        tp = TensorParallel.of(self.pg, self.mode, self.async_communication)
        vocabulary = Vocabulary(self.vocab_size, self.span, self.pg)
        return vocab_parallel_head(
            stream,
            self.weight,
            labels,
            vocabulary,
            tp,
            reduction,
            scale,
            softcap=self.softcap,
            sequence_dim=self.sequence_dim,
        )
