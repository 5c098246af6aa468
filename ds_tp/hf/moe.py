"""Finding the experts of a transformers model, and the settings of their balancing loss."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_tp.errors import UserError
from ds_tp.hf.classifier import score_layer

_EXPERT_WEIGHTS = {f"{name}{bias}" for name in ("gate_up_proj", "up_proj", "down_proj") for bias in ("", "_bias")}
_SHARED_EXPERTS = ("shared_expert", "shared_experts", "shared_mlp")
ROUTING_BIASES = ("e_score_correction_bias", "expert_bias")
NO_BALANCING = "Set model.overrides.output_router_logits=false."


def is_expert_stack(module: nn.Module, weight: Tensor) -> bool:
    """Whether this parameter of the module is a matrix for each expert."""
    return weight.ndim == 3 and len(weight) == getattr(module, "num_experts", None)


def find_experts(block: nn.Module) -> Any:
    """The block's one module that follows transformers' experts interface with the usual weights, or None."""
    found = [module for module in block.modules() if hasattr(module, "_apply_gate") and hasattr(module, "has_gate")]
    if len(found) != 1 or found[0].has_post_expert_norm:
        return None
    weights = dict(found[0].named_parameters())
    is_usual = "down_proj" in weights and weights.keys() <= _EXPERT_WEIGHTS
    return found[0] if is_usual and len({len(weight) for weight in weights.values()}) == 1 else None


def shared_expert_name(block: nn.Module) -> str | None:
    return next((name for name, _ in block.named_children() if name in _SHARED_EXPERTS), None)


def routing_bias(block: nn.Module) -> Tensor | None:
    """What the block's router adds to each expert's score when it chooses, and not when it weights their outputs."""
    tensors = (*block.named_buffers(), *block.named_parameters())
    return next((tensor for name, tensor in tensors if name.rpartition(".")[2] in ROUTING_BIASES), None)


class Balancing(NamedTuple):
    coefficient: float
    top_k: int
    router: type[nn.Module]
    logits_index: int  # in the router's outputs
    own_loss: Callable[..., Tensor]  # transformers', of all layers' logits


def balancing_of(model: Any) -> Balancing | None:
    """The settings of the model's balancing loss, or None unless its config sets `output_router_logits`.

    A classifier has none.
    """
    text = model.config.get_text_config(decoder=True) if isinstance(model, PreTrainedModel) else None
    if not getattr(text, "output_router_logits", False) or score_layer(model):
        return None
    own_loss = getattr(inspect.getmodule(type(model)), "load_balancing_loss_func", None)
    recorder = (model.get_decoder()._can_record_outputs or {}).get("router_logits")
    router, index = getattr(recorder, "target_class", recorder), getattr(recorder, "index", 0)
    coefficient, top_k = (getattr(text, name, None) for name in ("router_aux_loss_coef", "num_experts_per_tok"))
    coefficient = getattr(model, "router_aux_loss_coef", coefficient)  # many copy it when they are built
    if not (own_loss and isinstance(router, type) and top_k) or coefficient is None:
        raise UserError(
            f"output_router_logits is set, but {type(model).__name__} has no balancing loss. {NO_BALANCING}"
        )
    return Balancing(coefficient, top_k, router, index, own_loss)
