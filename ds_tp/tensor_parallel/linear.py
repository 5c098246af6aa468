"""Column- and row-parallel linear layers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_tp.config import TensorParallelLinearMode
from ds_tp.errors import UserError
from ds_tp.sharding.placement import Placement, ShardedModule
from ds_tp.sharding.random import init_normal
from ds_tp.sharding.splits import even_split
from ds_tp.tensor_parallel.functional import column_linear, row_linear
from ds_tp.tensor_parallel.mappings import sum_gradients
from ds_tp.tensor_parallel.recomputed import Recomputed


class TensorParallelLayer(ShardedModule):
    """A layer whose `features` are split over a tp group: evenly, or into one given range per rank."""

    weight: nn.Parameter

    def __init__(
        self,
        features: int,
        pg: ProcessGroup,
        mode: TensorParallelLinearMode | str,
        sequence_dim: int,
        spans: Sequence[range] | None,
        *,
        shareable: bool,
    ) -> None:
        super().__init__()
        spans = even_split(features, pg.size()) if spans is None else list(spans)
        if len(spans) != pg.size() or not all(spans):
            raise UserError(f"{features} features cannot be split so that each of {pg.size()} ranks has some.")
        self.pg, self.mode, self.sequence_dim = pg, TensorParallelLinearMode(mode), sequence_dim
        self.spans, self.span = spans, spans[pg.rank()]
        first = spans.index(self.span)
        self.replica_ranks = range(first, first + spans.count(self.span))
        if len(self.replica_ranks) > 1 and not shareable:
            raise UserError("Only a column layer's ranks can share a span: here it would count twice in the sum.")

    def extra_repr(self) -> str:
        return f"{self._shards['weight'].shape}, holds {self.span}, mode={self.mode.value}"


class _ParallelLinear(TensorParallelLayer):
    in_features: int
    bias: nn.Parameter | None

    def reset_parameters(self) -> None:
        """Draw the weights with `nn.Linear`'s variance. With one seed on all ranks, every tp size gives one layer."""
        init_normal(self.weight, (3 * self.in_features) ** -0.5)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class TensorParallelColumnLinear(_ParallelLinear):
    """A linear layer split by output features. Neighbouring ranks that are given the same span hold replicas."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        pg: ProcessGroup,
        mode: TensorParallelLinearMode | str = TensorParallelLinearMode.ALL_REDUCE,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        async_communication: bool = True,
        tp_recompute_allgather: bool = True,
        *,
        sequence_dim: int = 0,
        spans: Sequence[range] | None = None,
    ) -> None:
        super().__init__(out_features, pg, mode, sequence_dim, spans, shareable=True)
        self.in_features, self.out_features = in_features, out_features
        self.async_communication, self.tp_recompute_allgather = async_communication, tp_recompute_allgather
        owner = pg.rank() == self.replica_ranks.start
        self.add_shard("weight", Placement((out_features, in_features), 0, (self.span,), owner), device, dtype)
        if bias:
            self.add_shard("bias", Placement((out_features,), 0, (self.span,), owner), device, dtype)
        else:
            self.register_parameter("bias", None)
        self.reset_parameters()

    def forward(self, stream: Tensor | Recomputed) -> Tensor:
        return fused_columns(stream, [self])


def fused_columns(stream: Tensor | Recomputed, layers: Sequence[TensorParallelColumnLinear]) -> Tensor:
    """Run column layers with one collective and one matmul, in the first one's mode. Their outputs are joined."""
    first = layers[0]
    weights, biases = [], []
    for layer in layers:
        parameters = [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
        weight, *bias = sum_gradients(parameters, layer.pg, layer.replica_ranks)
        weights.append(weight)
        biases += bias
    if len(biases) not in (0, len(layers)):
        raise ValueError("Fused column layers need a bias each, or none.")
    return column_linear(
        stream,
        weights,
        torch.cat(biases) if biases else None,
        first.pg,
        first.mode,
        first.async_communication,
        first.tp_recompute_allgather,
        sequence_dim=first.sequence_dim,
    )


class TensorParallelRowLinear(_ParallelLinear):
    """A linear layer split by input features. Every rank holds the full bias."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        pg: ProcessGroup,
        mode: TensorParallelLinearMode | str = TensorParallelLinearMode.ALL_REDUCE,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        async_communication: bool = True,
        *,
        sequence_dim: int = 0,
        spans: Sequence[range] | None = None,
    ) -> None:
        super().__init__(in_features, pg, mode, sequence_dim, spans, shareable=False)
        self.in_features, self.out_features = in_features, out_features
        self.async_communication = async_communication
        self.add_shard("weight", Placement((out_features, in_features), 1, (self.span,)), device, dtype)
        full_bias = nn.Parameter(torch.empty(out_features, device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", full_bias)
        self.reset_parameters()

    def forward(self, features: Tensor | Recomputed) -> Tensor:
        return row_linear(
            features,
            self.weight,
            self.bias,
            self.pg,
            self.mode,
            self.async_communication,
            sequence_dim=self.sequence_dim,
        )
