"""A rank's local experts, as two grouped matmuls around a gate.

Backward comes in two steps, the rows' gradient (dgrad) and the weights' (wgrad), so that dispatch can put its
transfers between them. Rows are sorted by expert, and `ends[i]` is where those of expert i end.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_tp.comm.meter import count_work
from ds_tp.kernels.gate import Gate
from ds_tp.kernels.grouped import grouped_matmul, grouped_outer, grouped_sum

Weights = Sequence[Tensor | None]


class GroupedLinear(NamedTuple):
    """A linear layer for each expert. LoRA adds `scale * B @ A` to its matrix, without ever forming the product."""

    matrix: Tensor  # [experts, out, in], or with `is_transposed` [experts, in, out]
    bias: Tensor | None = None  # [experts, out]
    A: Tensor | None = None  # [experts, rank, in]
    B: Tensor | None = None  # [experts, out, rank]
    scale: float = 1.0
    is_transposed: bool = False

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        """Multiply each row by its expert's matrix. The next kernel adds the bias."""
        result = grouped_matmul(rows, self.matrix if self.is_transposed else self.matrix.mT, ends)
        if self.A is not None and self.B is not None:
            result += grouped_matmul(self._reduce(rows, self.A.mT, ends), self.B.mT, ends)
        return result

    def dgrad(self, grad: Tensor, ends: Tensor) -> Tensor:
        result = grouped_matmul(grad, self.matrix.mT if self.is_transposed else self.matrix, ends)
        if self.A is not None and self.B is not None:
            result += grouped_matmul(self._reduce(grad, self.B, ends), self.A, ends)
        return result

    def wgrads(
        self, grad: Tensor, rows: Tensor, ends: Tensor, idle: Sequence[int] | None, is_trained: Sequence[bool]
    ) -> Weights:
        """The gradients of the matrix, the bias, A and B, with None for each that is not trained."""
        gradients = (
            lambda: grouped_outer(*((rows, grad) if self.is_transposed else (grad, rows)), ends, idle),
            lambda: grouped_sum(grad, ends, idle),
            lambda: grouped_outer(self._reduce(grad, self.B, ends), rows, ends, idle),
            lambda: grouped_outer(grad, self._reduce(rows, self.A.mT, ends), ends, idle),  # type: ignore[union-attr]
        )
        return [gradient() if is_wanted else None for gradient, is_wanted in zip(gradients, is_trained, strict=True)]

    def _reduce(self, rows: Tensor, factor: Any, ends: Tensor) -> Tensor:
        return grouped_matmul(rows, factor, ends).mul_(self.scale)


class WgradOperands(NamedTuple):
    """The operands of the wgrads, for each of the rank's rows: the up layer's input and gradient, then down's."""

    rows: Tensor
    inner_grad: Tensor
    gated: Tensor
    result_grad: Tensor

    @classmethod
    def allocate(cls, rows: Tensor, inner: Tensor, result_grad: Tensor, experts: "ExpertMLPs") -> "WgradOperands":
        """Allocates `inner_grad` and `gated`, which `ExpertMLPs.backward_to_inner` fills in."""
        width = experts.down.matrix.shape[1 if experts.down.is_transposed else 2]
        return cls(rows, inner.new_empty(len(rows), inner.shape[1]), inner.new_empty(len(rows), width), result_grad)


class ExpertMLPs(NamedTuple):
    up: GroupedLinear  # with the gate's features, if it has any
    gate: Gate
    down: GroupedLinear

    @property
    def local_count(self) -> int:
        return len(self.up.matrix)

    @property
    def weights(self) -> Weights:
        """Both layers' weights in the order of `wgrads`, with None for any that these experts lack."""
        return *self.up[:4], *self.down[:4]

    def with_weights(self, weights: Sequence[Any]) -> "ExpertMLPs":
        up, down = GroupedLinear(*weights[:4], *self.up[4:]), GroupedLinear(*weights[4:], *self.down[4:])  # type: ignore[call-arg]
        return ExpertMLPs(up, self.gate, down)

    def to(self, dtype: torch.dtype) -> "ExpertMLPs":
        return self.with_weights([None if weight is None else weight.to(dtype) for weight in self.weights])

    def forward(self, rows: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        """The gate's input (`inner`), which backward needs, and the result without the down layer's bias."""
        count_work("experts", lambda: 2 * len(rows) * (self.up.matrix[0].numel() + self.down.matrix[0].numel()))
        inner = self.up.forward(rows, ends)
        if not len(rows):
            return inner, torch.empty_like(rows)
        return inner, self.down.forward(self.gate.forward(inner, self.up.bias, ends), ends)

    def backward_to_inner(self, operands: WgradOperands, span: slice, inner: Tensor, ends: Tensor) -> Tensor:
        """Backward through the down layer and the gate, for the rows in `span`. It returns the gradient of `inner`.

        `inner` and `ends` are for those rows alone. The gradient and the gate's result are written into `operands`.
        """
        _, inner_grad, gated, result_grad = (operand[span] for operand in operands)
        if len(inner):
            gated_grad = self.down.dgrad(result_grad, ends)
            self.gate.backward(gated_grad, inner, self.up.bias, ends, features_grad=inner_grad, result=gated)
        return inner_grad

    def wgrads(
        self, operands: WgradOperands, ends: Tensor, idle: Sequence[int] | None, is_trained: Sequence[bool]
    ) -> Weights:
        """All weight gradients, in one matmul each. `idle` lists the experts with no rows, if the host knows them."""
        return (
            *self.up.wgrads(operands.inner_grad, operands.rows, ends, idle, is_trained[:4]),
            *self.down.wgrads(operands.result_grad, operands.gated, ends, idle, is_trained[4:]),
        )
