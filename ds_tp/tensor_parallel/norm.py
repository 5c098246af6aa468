"""Norms of the hidden states. With sequence parallelism ranks see different tokens, so weight gradients are summed."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_tp.config import TensorParallelLinearMode
from ds_tp.kernels.norm import rms_norm
from ds_tp.tensor_parallel.mappings import splits_sequence, sum_gradients
from ds_tp.tensor_parallel.recomputed import Recomputed


class TensorParallelRMSNorm(nn.Module):
    """RMS norm over the last dimension, which scales by `offset + weight`.

    `per_head` is for a norm inside attention: ranks hold different heads, so its gradient is summed in both modes.
    """

    def __init__(
        self,
        size: int,
        pg: ProcessGroup,
        mode: TensorParallelLinearMode | str = TensorParallelLinearMode.ALL_REDUCE,
        eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        per_head: bool = False,
        offset: float = 0.0,
    ) -> None:
        super().__init__()
        self.pg, self.eps, self.offset = pg, eps, offset
        self.has_partial_gradient = per_head or splits_sequence(mode)
        self.weight = nn.Parameter(torch.full((size,), 1.0 - offset, device=device, dtype=dtype))

    def forward(self, stream: Tensor, weight: Tensor | None = None) -> Tensor:
        return self.recomputed(stream, weight).value()

    def recomputed(self, stream: Tensor, weight: Tensor | None = None) -> Recomputed:
        """The output as a recipe, which a linear layer computes. `weight` is this norm's after `sum_gradients`."""
        if weight is None:
            (weight,) = sum_gradients([self.weight], self.pg) if self.has_partial_gradient else (self.weight,)
        return Recomputed(self._normalize, (stream, weight))

    def _normalize(self, stream: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(stream, weight, self.eps, self.offset)


class TensorParallelLayerNorm(nn.LayerNorm):
    def __init__(
        self,
        size: int,
        pg: ProcessGroup,
        mode: TensorParallelLinearMode | str = TensorParallelLinearMode.ALL_REDUCE,
        eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(size, eps, device=device, dtype=dtype)
        self.pg = pg
        self.has_partial_gradient = splits_sequence(mode)

    def forward(self, input: Tensor) -> Tensor:
        weights = [self.weight, self.bias]
        weight, bias = sum_gradients(weights, self.pg) if self.has_partial_gradient else weights
        return F.layer_norm(input, self.normalized_shape, weight, bias, self.eps)
