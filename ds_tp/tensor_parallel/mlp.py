"""The parallel MLP: column, then row."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_tp.config import TensorParallelLinearMode
from ds_tp.errors import UserError
from ds_tp.kernels.gate import Gate
from ds_tp.tensor_parallel.linear import TensorParallelColumnLinear, TensorParallelRowLinear, fused_columns
from ds_tp.tensor_parallel.recomputed import Recomputed


def gated_form(activation: Callable[[Tensor], Tensor]) -> Gate:
    """The function `activation(gate) * up`, of gate and up side by side in one tensor."""
    return Gate(partial(_gate, _unhooked(activation)))


def plain_form(activation: Callable[[Tensor], Tensor]) -> Gate:
    """The activation alone, for an MLP with no gate."""
    return Gate(_unhooked(activation), is_gated=False)


def _unhooked(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Bypass a module's hooks. Backward runs the activation again, which ZeRO-3's hooks do not expect."""
    return activation.forward if isinstance(activation, nn.Module) else activation


def _gate(activation: Callable[[Tensor], Tensor], gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return activation(gate) * up


class TensorParallelMLP(nn.Module):
    """`down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` when not gated.

    The activation is computed again in backward, so it must be a plain function: no weights and no randomness.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        pg: ProcessGroup,
        mode: TensorParallelLinearMode | str = TensorParallelLinearMode.ALL_REDUCE,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        async_communication: bool = True,
        tp_recompute_allgather: bool = True,
        *,
        activation: Callable[[Tensor], Tensor] = F.silu,
        gated: bool = True,
        sequence_dim: int = 0,
        spans: Sequence[range] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(activation, nn.Module) and list(activation.parameters()):
            raise UserError(f"The activation {type(activation).__name__} has weights, which are not supported.")
        row: dict[str, Any] = {"pg": pg, "mode": mode, "bias": bias, "device": device, "dtype": dtype}
        row |= {"async_communication": async_communication, "sequence_dim": sequence_dim, "spans": spans}
        column: dict[str, Any] = {**row, "tp_recompute_allgather": tp_recompute_allgather}
        self.gate_proj = TensorParallelColumnLinear(hidden_size, intermediate_size, **column) if gated else None
        self.up_proj = TensorParallelColumnLinear(hidden_size, intermediate_size, **column)
        self.down_proj = TensorParallelRowLinear(intermediate_size, hidden_size, **row)
        self._activate = gated_form(activation) if gated else plain_form(activation)

    def forward(self, stream: Tensor | Recomputed) -> Tensor:
        columns = [self.up_proj] if self.gate_proj is None else [self.gate_proj, self.up_proj]
        return self.down_proj(Recomputed(self._activate, (fused_columns(stream, columns),)))
