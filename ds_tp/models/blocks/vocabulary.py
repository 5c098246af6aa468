"""The embeddings and the head. tp splits them by vocabulary. They work token by token, so cp asks nothing of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives
from ds_tp.comm.simulated import SimulatedGroup
from ds_tp.errors import UserError
from ds_tp.kernels.cross_entropy import local_moments, soft_cap
from ds_tp.models.blocks.base import REPLICATED, SPLIT, Applied, Block, BlockContext
from ds_tp.models.lora.token_rows import split_rows, weight_with_rows
from ds_tp.models.patching import Wrapper, replace_forward
from ds_tp.models.state import is_running
from ds_tp.sharding.placement import Placement
from ds_tp.sharding.splits import aligned_split
from ds_tp.tensor_parallel.chunked_divergence import ShardedLogits
from ds_tp.tensor_parallel.embedding import vocab_parallel_embed
from ds_tp.tensor_parallel.group import TensorParallel
from ds_tp.tensor_parallel.head import Reduction, vocab_parallel_head
from ds_tp.tensor_parallel.loss import TokenStatistics, Vocabulary
from ds_tp.tensor_parallel.prompt import PromptShards

_TINY, _HUGE = 2.0**-20, 2.0**40
_BIAS_COLUMNS = 8  # one would leave the matmul an odd width

StatisticsCallback = Callable[[TokenStatistics], None]


def _local_vocabulary(size: int, tp: TensorParallel) -> Vocabulary:
    return Vocabulary(size, aligned_split(size, tp.pg.size())[tp.pg.rank()], tp.pg)


class Embedding(Block):
    """Splits an embedding table by rows. Its original `forward` still looks them up, so any scale is kept."""

    def placements(self, context: BlockContext) -> dict[str, Placement]:
        shape = self.module.num_embeddings, self.module.embedding_dim
        return {"weight": Placement(shape, 0, (_local_vocabulary(shape[0], context.tp).span,))}

    def apply(self, context: BlockContext) -> Applied:
        table, tp = self.module, context.tp
        vocabulary = _local_vocabulary(table.num_embeddings, tp)
        split_rows(table, vocabulary.span, tp.pg)
        table.padding_idx = vocabulary.span.index(table.padding_idx) if table.padding_idx in vocabulary.span else None
        return Applied([partial(self._embed_shard, vocabulary, tp)])

    def prepare_generation(self, shards: PromptShards) -> list[Wrapper]:
        if self.is_replicated:
            return []
        tp = TensorParallel(shards.pg)
        return [partial(self._embed_shard, _local_vocabulary(self.module.num_embeddings, tp), tp)]

    def _embed_shard(
        self,
        vocabulary: Vocabulary,
        tp: TensorParallel,
        forward: Callable[..., Tensor],
        ids: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if not (args or kwargs):
            return vocab_parallel_embed(forward, ids, self.module.weight, vocabulary, tp.mode, int(ids.ndim > 1))
        if tp.pg.size() > 1:
            raise UserError(f"{self.class_name} takes more than token ids, so it cannot be split.")
        return forward(ids, *args, **kwargs)


class Head(Block):
    """Turns the end of a model's `forward` into the loss.

    Attributes:
        vocabulary: the part of it whose logits this rank computes.
    """

    vocabulary = Vocabulary(0, range(0), SimulatedGroup())  # type: ignore[arg-type]

    def prepare_generation(self, shards: PromptShards) -> list[Wrapper]:
        return []

    def input_from(self, logits: Tensor) -> Tensor:
        """Given the `logits` that the model's `forward` returned, the tensor to call this head with, token by token."""
        raise NotImplementedError

    def __call__(
        self,
        inputs: Tensor,
        labels: Tensor | None = None,
        reduction: Reduction = "sum",
        *,
        scale: Tensor | float = 1.0,
        temperature: float = 1.0,
        report: StatisticsCallback | None = None,
    ) -> Tensor:
        """The loss of the labels times `scale`, or without labels this rank's logits. `temperature` divides those."""
        raise NotImplementedError


class SplitHead(Head):
    """A head that is split by vocabulary. In training it never holds all the logits.

    The model's `forward` hands its last hidden states to the output layer, and gets test logits back. What it makes of
    those shows the scale and the soft cap that it applies. A script that calls the layer directly calls this head.
    """

    def __init__(self, layer: Any, softcap: float | None) -> None:
        super().__init__(layer, [SPLIT])
        self._scale, self._softcap, self._is_fitted = 1.0, softcap, False
        self._received: list[Tensor] = []

    def placements(self, context: BlockContext) -> dict[str, Placement]:
        layer = self.module
        size, span, _ = _local_vocabulary(layer.out_features, context.tp)
        weights = {"weight": layer.weight} | ({} if layer.bias is None else {"bias": layer.bias})
        return {name: Placement((size, *weight.shape[1:]), 0, (span,)) for name, weight in weights.items()}

    def apply(self, context: BlockContext) -> Applied:
        layer, tp = self.module, context.tp
        self._tp, self.vocabulary = tp, _local_vocabulary(layer.out_features, tp)
        layer.spans, layer.span = aligned_split(layer.out_features, tp.pg.size()), self.vocabulary.span
        split_rows(layer, layer.span, tp.pg)
        replace_forward(layer, self._receive, "split_head")
        return Applied()

    def prepare_generation(self, shards: PromptShards) -> list[Wrapper]:
        return [partial(_gathered_logits, list(map(len, self.module.spans)), shards.pg)] if shards.pg.size() > 1 else []

    def input_from(self, logits: Tensor) -> Tensor:
        (hidden_states,), self._received = self._received, []
        if not self._is_fitted:
            self._scale, self._softcap = _fit(self._test_logits(logits.device), logits.detach())
            self._is_fitted = True
        return hidden_states.flatten(0, -2)

    def __call__(
        self,
        inputs: Tensor,
        labels: Tensor | None = None,
        reduction: Reduction = "sum",
        *,
        scale: Tensor | float = 1.0,
        temperature: float = 1.0,
        report: StatisticsCallback | None = None,
    ) -> Tensor:
        inputs, weight, softcap, tp = self.projection(inputs, temperature)
        assert weight is not None
        return vocab_parallel_head(
            inputs, weight, labels, self.vocabulary, tp, reduction, scale, softcap=softcap, report=report
        )

    def projection(self, inputs: Tensor, temperature: float = 1.0) -> ShardedLogits:
        """Fold the bias, the model's scale and the temperature into one matmul and a soft cap."""
        weight, bias = weight_with_rows(self.module), self.module.bias
        if bias is not None:
            inputs = F.pad(inputs, (0, _BIAS_COLUMNS), value=1)
            weight = torch.cat([weight, F.pad(bias.unsqueeze(1), (0, _BIAS_COLUMNS - 1))], 1)
        if self._scale != temperature:
            inputs = inputs * (self._scale / temperature)
        return ShardedLogits(inputs, weight, self._softcap and self._softcap / temperature, self._tp)

    def _receive(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not is_running():
            return self(hidden_states, *args, **kwargs)
        self._received.append(hidden_states)
        return self._test_logits(hidden_states.device)

    def _test_logits(self, device: torch.device) -> Tensor:
        logits = torch.linspace(-30, 30, self.vocabulary.size, device=device)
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


def _gathered_logits(
    widths: list[int], pg: ProcessGroup, forward: Callable[..., Tensor], hidden_states: Tensor
) -> Tensor:
    """Gather the full logits on every rank, for generation to sample from."""
    local = F.pad(forward(hidden_states), (0, max(widths) - widths[pg.rank()]))
    parts = collectives.all_gather(local.unsqueeze(0), pg)()
    return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], -1)


class ReplicatedHead(Head):
    """The head of a model whose original `forward` computes all the logits, on every tp rank."""

    def __init__(self) -> None:
        super().__init__(None, [REPLICATED])

    def input_from(self, logits: Tensor) -> Tensor:
        self.vocabulary = self.vocabulary._replace(size=logits.shape[-1], span=range(logits.shape[-1]))
        return logits.flatten(0, -2)

    def __call__(
        self,
        inputs: Tensor,
        labels: Tensor | None = None,
        reduction: Reduction = "sum",
        *,
        scale: Tensor | float = 1.0,
        temperature: float = 1.0,
        report: StatisticsCallback | None = None,
    ) -> Tensor:
        if temperature != 1:
            inputs = inputs / temperature
        if report:
            report(self.vocabulary.statistics(local_moments(inputs.detach(), None)))
        return inputs if labels is None else scale * F.cross_entropy(inputs.float(), labels, reduction=reduction)
