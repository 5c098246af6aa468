"""Blocks that our kernels can compute. transformers copies them between models, so we know them by their code."""

import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_tp.hf.patches import functions_in, is_upstream, is_written_upstream
from ds_tp.kernels.rotary import apply_rotary
from ds_tp.kernels.router import Routed, top_k_weights

_ROTARY = ("apply_rotary_pos_emb", "rotate_half")


def is_known_mlp(module: nn.Module) -> bool:
    """Whether it is `down(activation(gate(x)) * up(x))`, with gate and up in two layers or in one."""
    return _is_like("mlp", module) and not list(activation_of(module).parameters())


def activation_of(mlp: Any) -> nn.Module:
    return mlp.act_fn if hasattr(mlp, "act_fn") else mlp.activation_fn


def norm_offset(module: nn.Module) -> float | None:
    """For an RMS norm, what it adds to its weight. Otherwise None."""
    offset = 0.0 if _is_like("norm", module) else 1.0 if _is_like("offset norm", module) else None
    return offset if offset is not None and getattr(module.weight, "ndim", 0) == 1 else None


def norm_eps(norm: Any) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


def with_fused_rotary(attention: nn.Module) -> Callable[..., Any]:
    """The block's `forward`, calling our rotary kernel where it would call the usual function of its file."""
    if "forward" in vars(attention) or not (functions := list(functions_in(type(attention).forward))):
        return attention.forward
    *decorators, own = functions
    # The decorators are left out. transformers' own only rename deprecated arguments, or choose a hub kernel.
    if not (all(map(is_written_upstream, decorators)) and _has_usual_rotary(own.__globals__)):
        return attention.forward
    names = own.__globals__ | {_ROTARY[0]: apply_rotary}
    twin = FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)
    twin.__kwdefaults__ = own.__kwdefaults__
    return MethodType(twin, attention)


def fuse_router(router: Any) -> None:
    """If it takes the top k of a softmax, our kernel computes that."""
    code, known = _code(type(router)), _known_routers()
    if "forward" in vars(router) or code not in known.values():
        return
    normalizes = code != known.get("optional norm") or bool(router.norm_topk_prob)

    def forward(hidden_states: Tensor) -> Routed:
        logits = F.linear(hidden_states.reshape(-1, router.hidden_dim), router.weight)
        dtype = torch.float32 if code == known.get("fp32 weights") else logits.dtype
        return Routed(logits, *top_k_weights(logits, router.top_k, normalizes, dtype))

    router.forward = forward


def _known_routers() -> dict[str, object]:
    return {kind: _code(each) for kind, each in _router_classes().items() if is_upstream(each.forward)}


def _is_like(kind: str, module: nn.Module) -> bool:
    """A class whose code has been patched is no pattern."""
    code = _code(type(module))
    return any(code == _code(each) and all(map(is_upstream, _methods(each))) for each in _block_classes()[kind])


def _has_usual_rotary(names: dict[str, Any]) -> bool:
    ours = [_instructions(names.get(name)) for name in _ROTARY]
    patterns = ([getattr(inspect.getmodule(each), name) for name in _ROTARY] for each in _block_classes()["mlp"])
    return any(ours == list(map(_instructions, each)) and all(map(is_upstream, each)) for each in patterns)


@cache
def _router_classes() -> dict[str, Any]:
    from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter
    from transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe import Qwen3VLMoeTextTopKRouter

    return {"optional norm": Qwen3MoeTopKRouter, "norm": Qwen3VLMoeTextTopKRouter, "fp32 weights": MixtralTopKRouter}


@cache
def _block_classes() -> dict[str, list[type]]:
    from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
    from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
    from transformers.models.phi3.modeling_phi3 import Phi3MLP

    return {"mlp": [LlamaMLP, Phi3MLP], "norm": [LlamaRMSNorm, Olmo2RMSNorm], "offset norm": [Gemma2RMSNorm]}


def _methods(kind: type) -> list[object]:
    return [getattr(kind, name, None) for name in ("forward", "_norm")]


def _code(kind: type) -> object:
    return list(map(_instructions, _methods(kind)))


def _instructions(function: object) -> object:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts[1:])  # the first constant is the docstring
