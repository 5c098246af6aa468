"""A model's own embeddings and head, split by vocabulary."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_tp.comm.simulated import SimulatedGroup
from ds_tp.errors import UserError
from ds_tp.kernels.cross_entropy import local_moments, soft_cap
from ds_tp.models.blocks.context import place, sequence_dim
from ds_tp.models.lora.token_rows import split_rows, weight_with_rows
from ds_tp.models.patching import replace_forward, wrap_forward
from ds_tp.models.state import is_running
from ds_tp.sharding.placement import Placement
from ds_tp.sharding.splits import aligned_split
from ds_tp.tensor_parallel.chunked_loss import ChunkedLoss
from ds_tp.tensor_parallel.embedding import locate, look_up
from ds_tp.tensor_parallel.functional import autocast_dtype
from ds_tp.tensor_parallel.group import TensorParallel
from ds_tp.tensor_parallel.loss import TokenStatistics, Vocabulary
from ds_tp.tensor_parallel.mappings import enter_parallel, leave_parallel

_TINY, _HUGE = 2.0**-20, 2.0**40
_BIAS_COLUMNS = 8  # one would leave the matmul an odd width


def split_embedding(embedding: Any, tp: TensorParallel) -> None:
    """Its own `forward` still runs, so a scale that it applies stays."""
    size = embedding.num_embeddings
    span = aligned_split(size, tp.pg.size())[tp.pg.rank()]
    place(embedding.weight, Placement((size, embedding.embedding_dim), 0, (span,)))
    split_rows(embedding, span, tp.pg)
    embedding.padding_idx = span.index(embedding.padding_idx) if embedding.padding_idx in span else None

    def embed_full(forward: Callable[..., Tensor], ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return forward(ids, *args, **kwargs) if args or kwargs else look_up(forward, ids, embedding.weight)

    def embed_shard(forward: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        rows, elsewhere = locate(ids, span, size)
        terms = look_up(forward, rows, embedding.weight).masked_fill(elsewhere.unsqueeze(-1), 0)
        return leave_parallel(terms, tp.pg, tp.mode, sequence_dim(terms))

    wrap_forward(embedding, embed_shard if tp.pg.size() > 1 else embed_full)


class SplitHead:
    """The model's output layer, with the interface of `TensorParallelHead`: it never holds all the logits.

    The model's `forward` hands its last hidden states to the layer, and gets test logits back. What it makes of those
    shows the scale and the soft cap that it applies. Called by itself, the layer is this head.
    """

    def __init__(self, layer: Any, tp: TensorParallel, softcap: float | None) -> None:
        self._layer, self._tp, self.pg, self.vocab_size = layer, tp, tp.pg, layer.out_features
        layer.spans = aligned_split(self.vocab_size, tp.pg.size())
        self.span = layer.span = layer.spans[tp.pg.rank()]
        split_rows(layer, self.span, tp.pg)
        for parameter in (each for each in (layer.weight, layer.bias) if each is not None):
            whole = (self.vocab_size, *parameter.shape[1:])
            place(parameter, Placement(whole, 0, (self.span,)))
        self._scale, self._softcap, self._is_fitted = 1.0, softcap, False
        self._received: list[Tensor] = []
        replace_forward(layer, self._receive, "split_head")

    def input_from(self, logits: Tensor) -> Tensor:
        """After the model's `forward` has returned `logits`: what to call this head with, `[tokens, hidden]`."""
        (hidden_states,), self._received = self._received, []
        if not self._is_fitted:
            self._scale, self._softcap = _fit(self._test_logits(logits.device), logits.detach())
            self._is_fitted = True
        return hidden_states.flatten(0, -2)

    def __call__(
        self,
        hidden_states: Tensor,
        labels: Tensor | None = None,
        reduction: str = "sum",
        *,
        scale: Tensor | float = 1.0,
        report: Callable[[TokenStatistics], None] | None = None,
    ) -> Tensor:
        tp, weight, softcap = self._tp, weight_with_rows(self._layer), self._softcap
        if self._layer.bias is not None:
            hidden_states = F.pad(hidden_states, (0, _BIAS_COLUMNS), value=1)
            weight = torch.cat([weight, F.pad(self._layer.bias.unsqueeze(1), (0, _BIAS_COLUMNS - 1))], 1)
        if self._scale != 1:
            hidden_states = hidden_states * self._scale
        dtype = autocast_dtype(hidden_states) or weight.dtype
        hidden_states, weight = hidden_states.to(dtype), weight.to(dtype)
        if labels is None:
            return soft_cap(enter_parallel(hidden_states, tp.pg, tp.mode) @ weight.T, softcap)
        axis, vocabulary = (
            tp,
            Vocabulary(self.vocab_size, self.span, tp.pg),
        )
        loss = ChunkedLoss(axis, labels.flatten(), vocabulary, softcap, report)
        tensors = hidden_states.flatten(0, -2), weight
        return loss.summed(*tensors, scale) if reduction == "sum" else scale * loss.by_token(*tensors).view_as(labels)

    def _receive(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not is_running():
            return self(hidden_states, *args, **kwargs)
        self._received.append(hidden_states)
        return self._test_logits(hidden_states.device)

    def _test_logits(self, device: torch.device) -> Tensor:
        logits = torch.linspace(-30, 30, self.vocab_size, device=device)
        logits[:1].fill_(_TINY), logits[1:2].fill_(_HUGE)
        return logits.view(1, 1, -1)


def _fit(given: Tensor, returned: Tensor) -> tuple[float, float | None]:
    """The scale and the soft cap that turn `given` into `returned`."""
    if returned.is_meta:
        return 1.0, None
    tiny, huge = returned.flatten()[:2].tolist()
    scale, softcap = tiny / _TINY, huge if huge < tiny / _TINY * _HUGE / 2 else None
    if returned.shape != given.shape or not torch.allclose(soft_cap(given * scale, softcap), returned.float(), 1e-5):
        raise UserError("The model does more to its logits than to scale and cap them, so its head cannot be split.")
    return scale, softcap


class WholeHead:
    """For a model whose own `forward` makes all the logits, on every tp rank."""

    def __init__(self) -> None:
        self.pg: Any = SimulatedGroup()
        self.vocab_size, self.span = 0, range(0)

    def input_from(self, logits: Tensor) -> Tensor:
        self.vocab_size, self.span = logits.shape[-1], range(logits.shape[-1])
        return logits.flatten(0, -2)

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor | None = None,
        reduction: str = "sum",
        *,
        scale: Tensor | float = 1.0,
        report: Callable[[TokenStatistics], None] | None = None,
    ) -> Tensor:
        if report:
            report(Vocabulary(self.vocab_size, self.span, self.pg).statistics(local_moments(logits.detach(), None)))
        return logits if labels is None else scale * F.cross_entropy(logits.float(), labels, reduction=reduction)
