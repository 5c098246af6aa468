"""An embedding split by vocabulary."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.config import TensorParallelLinearMode
from ds_tp.sharding.placement import Placement
from ds_tp.sharding.random import init_normal
from ds_tp.tensor_parallel.linear import TensorParallelLayer
from ds_tp.tensor_parallel.loss import Vocabulary
from ds_tp.tensor_parallel.mappings import leave_parallel

# Up to this many ids, CUDA's backward adds into the 16-bit gradient after every 32. Above, it sorts and sums in fp32.
MAX_UNSORTED_IDS = 3072


def look_up(embed: Callable[[Tensor], Tensor], ids: Tensor, weight: Tensor) -> Tensor:
    """`embed(ids)`, so that on CUDA the gradient of a frequent token's row of `weight` is summed in fp32."""
    count, is_trained = ids.numel(), weight.requires_grad and torch.is_grad_enabled()
    if not (is_trained and ids.is_cuda and weight.itemsize == 2 and 0 < count <= MAX_UNSORTED_IDS):
        return embed(ids)
    padded = embed(F.pad(ids.reshape(1, count), (0, MAX_UNSORTED_IDS + 1 - count)))
    return padded[0, :count].view(*ids.shape, -1).clone()  # a view would keep the padding alive


def vocab_parallel_embed(
    embed: Callable[[Tensor], Tensor],
    ids: Tensor,
    weight: Tensor,
    vocabulary: Vocabulary,
    mode: TensorParallelLinearMode,
    sequence_dim: int,
) -> Tensor:
    """Embed the ids. `embed` looks up rows of this rank's `weight`, and the ranks' results are summed."""
    if vocabulary.pg.size() == 1:
        return look_up(embed, ids, weight)
    rows, elsewhere = vocabulary.locate(ids)
    terms = look_up(embed, rows, weight).masked_fill(elsewhere.unsqueeze(-1), 0)
    return leave_parallel(terms, vocabulary.pg, mode, sequence_dim)


class TensorParallelEmbedding(TensorParallelLayer):
    """Takes the full sequence's token ids, which must be the same on every tp rank, and returns the hidden states."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        pg: ProcessGroup,
        mode: TensorParallelLinearMode | str = TensorParallelLinearMode.ALL_REDUCE,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        sequence_dim: int = 0,
        spans: Sequence[range] | None = None,
    ) -> None:
        super().__init__(num_embeddings, pg, mode, sequence_dim, spans, shareable=False)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else range(num_embeddings)[padding_idx]
        self._padding_row = self.span.index(self.padding_idx) if self.padding_idx in self.span else None  # type: ignore[arg-type]
        self.add_shard("weight", Placement((num_embeddings, embedding_dim), 0, (self.span,)), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_normal(self.weight, 1.0)
        if self._padding_row is not None:
            self.weight.detach()[self._padding_row] = 0

    def forward(self, input_ids: Tensor) -> Tensor:
        embed = partial(F.embedding, weight=self.weight, padding_idx=self._padding_row)
        vocabulary = Vocabulary(self.num_embeddings, self.span, self.pg)
        return vocab_parallel_embed(embed, input_ids, self.weight, vocabulary, self.mode, self.sequence_dim)
