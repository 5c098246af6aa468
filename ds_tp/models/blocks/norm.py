"""RMS norms. They work token by token, so every rank holds their weight and norms its local tokens."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_tp.kernels.norm import gated_rms_norm, head_rms_norm, rms_norm
from ds_tp.models.blocks.base import FUSED, REPLICATED, Applied, Block, BlockContext
from ds_tp.models.partial_grads import partial_grads_of
from ds_tp.models.patching import Wrapper, has_code_of, replace_forward
from ds_tp.sharding.placement import placement_of
from ds_tp.tensor_parallel.mappings import enter_parallel, leave_parallel
from ds_tp.tensor_parallel.prompt import PromptShards
from ds_tp.tensor_parallel.recomputed import Recomputed


class Norm(Block):
    has_matrices = False

    @classmethod
    def match(cls, module: nn.Module, tp: int, tp_rank: int) -> Self | None:
        return None if norm_offset(module) is None else cls(module, [FUSED, REPLICATED])

    def apply(self, context: BlockContext) -> Applied:
        fuse_norm(self.module)
        return self.apply_replicated(context)

    def apply_replicated(self, context: BlockContext) -> Applied:
        return Applied(
            partial_grads=partial_grads_of(self.module, context.tp.pg) if context.tp.sequence_parallel else []
        )

    def prepare_generation(self, shards: PromptShards) -> list[Wrapper]:
        if self.is_fused:
            use_native_norm(self.module)
        return []


def norm_offset(module: nn.Module) -> float | None:
    """For an RMS norm, what it adds to its weight. Otherwise None."""
    offset = next((offset for offset, kinds in _norm_classes().items() if has_code_of(module, *kinds)), None)
    return offset if offset is not None and getattr(module.weight, "ndim", 0) == 1 else None


@cache
def _norm_classes() -> dict[float, list[type]]:
    from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm
    from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

    return {0.0: [LlamaRMSNorm, Olmo2RMSNorm], 1.0: [Gemma2RMSNorm]}


def fuse_norm(norm: Any) -> None:
    """Use our kernel. Backward keeps only the norm's input, and so does a fused block that takes its output."""
    normalize = _for_norm(rms_norm, norm)

    def fused_norm(hidden_states: Tensor) -> Tensor:
        return Recomputed(normalize, (hidden_states, norm.weight)).labelled_value()

    replace_forward(norm, fused_norm)


def fuse_head_norm(norm: Any) -> None:
    """Use our kernel for a norm of each head. It saves a copy of its input: a view would keep q, k and v all alive."""
    normalize = _for_norm(head_rms_norm, norm)

    def fused_head_norm(heads: Tensor) -> Tensor:
        if heads.ndim == 4 and heads.stride(1) < heads.stride(2):  # Heads first; rotary would copy them back.
            return fused_head_norm(heads.transpose(1, 2)).transpose(1, 2)
        return normalize(heads, norm.weight)

    replace_forward(norm, fused_head_norm)


def use_native_norm(norm: Any) -> None:
    """Use torch's RMS norm, which on a few tokens is the quickest to call. It cannot add to the weight in fp32."""
    eps = _eps_of(norm)

    def native_norm(hidden_states: Tensor) -> Tensor:
        return F.rms_norm(hidden_states, norm.weight.shape, norm.weight.to(hidden_states.dtype), eps)

    if norm_offset(norm) == 0:
        replace_forward(norm, native_norm)


def fuse_gated_norm(norm: Any) -> None:
    """Use our kernel if this is a delta net's gated norm, whose own code keeps four fp32 copies of its input."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated

    def fused_gated_norm(hidden_states: Tensor, gate: Tensor) -> Tensor:
        return gated_rms_norm(hidden_states, gate, norm.weight, _eps_of(norm))

    if has_code_of(norm, Qwen3_5RMSNormGated) and norm.activation in ("silu", "swish"):
        replace_forward(norm, fused_gated_norm)


def split_norm(norm: Any, copies: int, pg: ProcessGroup) -> None:
    """Shard a norm that spans all heads. Each head is held by `copies` ranks."""
    replace_forward(norm, partial(_norm_over_heads, norm, copies, pg))


def _norm_over_heads(norm: Any, copies: int, pg: ProcessGroup, features: Tensor) -> Tensor:
    wide, placement = features.float(), placement_of(norm._parameters["weight"])
    assert placement is not None
    term = wide.square().sum(-1, keepdim=True) / (copies * placement.shape[0])
    mean_square = enter_parallel(leave_parallel(term, pg, "all_reduce"), pg, "all_reduce")
    gain = norm.weight.float() + (norm_offset(norm) or 0.0)
    return (wide * (mean_square + _eps_of(norm)).rsqrt() * gain).to(features.dtype)


def _for_norm(kernel: Callable[..., Tensor], norm: Any) -> Callable[[Tensor, Tensor], Tensor]:
    return partial(kernel, eps=_eps_of(norm), offset=norm_offset(norm) or 0.0)


def _eps_of(norm: Any) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
