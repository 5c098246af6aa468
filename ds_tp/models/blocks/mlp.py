"""MLPs. tp splits their inner features. They work token by token, so cp asks nothing of them."""

from functools import cache, partial
from typing import Any, Self

from torch import Tensor, nn

from ds_tp.kernels.gate import Gate
from ds_tp.models.blocks.base import FUSED, REPLICATED, SPLIT, Applied, BlockContext
from ds_tp.models.blocks.linear import SplitBlock, fused_columns, row_forward
from ds_tp.models.blocks.split import Split, features_of, shifted
from ds_tp.models.lora import parallel as lora
from ds_tp.models.partial_grads import partial_grads_of
from ds_tp.models.patching import has_code_of, replace_forward
from ds_tp.sharding.splits import aligned_split
from ds_tp.tensor_parallel.group import TensorParallel
from ds_tp.tensor_parallel.mlp import gated_form
from ds_tp.tensor_parallel.recomputed import Recomputed

# The names that transformers gives to the column layers and to the row layer.
_MLPS = [
    (("gate_proj", "up_proj"), "down_proj"),
    (("gate_up_proj",), "down_proj"),
    (("w1", "w3"), "w2"),
    (("input_linear",), "output_linear"),
    (("up_proj",), "down_proj"),
    (("c_fc",), "c_proj"),
    (("fc1",), "fc2"),
    (("fc_in",), "fc_out"),
    (("dense_h_to_4h",), "dense_4h_to_h"),
]


class MLP(SplitBlock):
    @classmethod
    def match(cls, module: nn.Module, tp: int, tp_rank: int) -> Self | None:
        if not (split := split_mlp(module, tp, tp_rank)):
            return None
        return cls(module, [FUSED, SPLIT, REPLICATED] if is_known_mlp(module) else [SPLIT, REPLICATED], split)

    @property
    def takes_tiles(self) -> bool:
        return self.is_fused

    def apply(self, context: BlockContext) -> Applied:
        applied = self._apply_fused(context) if self.is_fused else super().apply(context)
        tiling = context.activations.mlp_wrappers(self.module, sequence_parallel=context.tp.sequence_parallel)
        return applied._replace(wrappers=[*applied.wrappers, *tiling])

    def _apply_fused(self, context: BlockContext) -> Applied:
        module, tp, (row, columns) = self.module, context.tp, self.resized_layers()
        fuse_mlp(module, self.split, tp)
        if not tp.sequence_parallel:
            return Applied(delayed_wgrads=self.delayed(tp, [row]))
        partial_grads = partial_grads_of(
            module, tp.pg, but=set(module.parameters()) - set(lora.replicated_factors(row, columns))
        )
        # Gradients are gathered here too, which frees the columns' wgrads to hide attention's gather.
        return Applied([], partial_grads, self.delayed(tp, [row, *columns]))


def split_mlp(block: nn.Module, tp: int, rank: int) -> Split | None:
    for columns, row in _MLPS:
        if not (inner := features_of(block, row)) or inner[0] < tp:
            continue
        widths = [(features_of(block, name) or (0, 0))[1] for name in columns]
        if all(width in (inner[0], 2 * inner[0]) for width in widths) and not hasattr(block, "experts"):
            split, span = Split(list(columns), row), aligned_split(inner[0], tp)[rank]
            for name, width in zip(columns, widths, strict=True):
                split.place_column(block, name, [shifted(span, start) for start in range(0, width, inner[0])])
            split.place_row(block, span)
            return split
    return None


def is_known_mlp(module: nn.Module) -> bool:
    """Whether it is `down(activation(gate(x)) * up(x))`, with gate and up in two layers or in one."""
    return has_code_of(module, *gated_mlp_classes()) and not list(_activation_of(module).parameters())


def _activation_of(mlp: Any) -> nn.Module:
    return mlp.act_fn if hasattr(mlp, "act_fn") else mlp.activation_fn


@cache
def gated_mlp_classes() -> list[type]:
    from transformers.models.llama.modeling_llama import LlamaMLP
    from transformers.models.phi3.modeling_phi3 import Phi3MLP

    return [LlamaMLP, Phi3MLP]


def fuse_mlp(mlp: Any, split: Split, tp: TensorParallel) -> None:
    row, columns = getattr(mlp, split.row), [getattr(mlp, name) for name in split.columns]
    lora.group_up_factors(columns)
    replace_forward(row, partial(row_forward, row, tp))
    replace_forward(mlp, partial(_fused_mlp, columns, gated_form(_activation_of(mlp)), row, tp))


def _fused_mlp(columns: list[Any], gate: Gate, row: Any, tp: TensorParallel, hidden_states: Tensor) -> Tensor:
    return row(Recomputed(gate, (fused_columns(columns, tp, hidden_states),)))
