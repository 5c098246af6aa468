"""Our attention, as an implementation that transformers' models can be told to use."""

import copy
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers import masking_utils as masks
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ds_tp.comm.host import to_device
from ds_tp.context_parallel.attention import context_parallel_attention
from ds_tp.errors import UserError
from ds_tp.hf.config_checks import ropes_of
from ds_tp.hf.patches import is_upstream
from ds_tp.models.in_place.state import current_state, wrap_forward

IMPLEMENTATION = "ds_tp"
# Models hand these on to attention, whose result does not depend on them.
_INERT_ARGUMENTS = {"position_ids", "cache_position", "use_cache", "logits_to_keep", "return_dict", "labels"}
_INERT_ARGUMENTS |= {"output_attentions", "output_hidden_states", "output_router_logits", "num_items_in_batch"}


class _Mask(NamedTuple):
    """Travels to each layer in the place of a mask tensor. A model may make masks that no layer of it uses."""

    window: int | None
    is_causal: bool  # within the window, and with no other rule


def _mask(*, mask_function: Any, local_size: int | None = None, **_: object) -> _Mask:
    causal = masks.causal_mask_function if local_size is None else masks.sliding_window_causal_mask_function(local_size)
    tensors: list[Tensor] = []
    form = _form(mask_function, tensors)
    if form == _form(masks.or_masks(causal, masks.blockwise_overlay(torch.empty(0))), []):
        # Gemma 4 numbers its images, whose tokens see each other. Text has -1. This check does not wait for the device.
        torch._assert_async(tensors[0].max() < 0, "ds_tp's attention has no blocks of tokens that see each other.")
        return _Mask(local_size, is_causal=True)
    return _Mask(local_size, is_causal=form == _form(causal, []))


def _form(value: object, tensors: list[Tensor]) -> object:
    """The code and the constants of which a mask function is composed. Its tensors are put into `tensors`."""
    if isinstance(value, FunctionType):
        return value.__code__, _form(tuple(cell.cell_contents for cell in value.__closure__ or ()), tensors)
    if isinstance(value, Tensor):
        tensors.append(value)
        return Tensor
    return [_form(each, tensors) for each in value] if isinstance(value, tuple) else value


def _check_understood(module: nn.Module, mask: object, is_causal: bool | None, others: dict[str, object]) -> None:
    """The probe meets this error even at a size where the argument changes nothing, and takes a lower tier."""
    unknown = [name for name, value in others.items() if value is not None and name not in _INERT_ARGUMENTS]
    if mask is None and not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        unknown.append("is_causal=False")
    if not (mask is None or (isinstance(mask, _Mask) and mask.is_causal)):
        unknown.append("a mask that is neither causal nor a sliding window")
    if unknown:
        raise UserError(f"{type(module).__name__} gives its attention {unknown[0]}, which ds_tp cannot apply.")


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """The model sees one row, `[1, heads, tokens, head_dim]`, in which the micro-batch's rows lie end to end."""
    _check_understood(module, attention_mask, is_causal, others)
    state = current_state()
    storage = value.untyped_storage()
    if storage.nbytes() > value.nbytes and storage is not query.untyped_storage():
        value = value.clone()  # a view would keep the unrotated q and k alive until backward
    q, k, v = (each.squeeze(0).transpose(0, 1).unflatten(0, state.split.local_shape) for each in (query, key, value))
    out = context_parallel_attention(
        q,
        k,
        v,
        state.split,
        scale=scaling,
        window=sliding_window if attention_mask is None else attention_mask.window,
        softcap=softcap,
        sinks=s_aux,
        dropout=dropout,
        dropout_seed=state.next_seed(per_tp_rank=True) if dropout else None,
    )
    return out.flatten(0, 1).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)


def use_attention(model: nn.Module, implementation: str) -> None:
    """On copies of the configs, which the caller's other models may share."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            name = config._attn_implementation
            if name != IMPLEMENTATION and not is_upstream(ALL_ATTENTION_FUNCTIONS.get(name)):
                raise UserError(
                    f"The attention implementation {name!r} is not transformers' own, and ds_tp would run its own in "
                    "its place. Load the model without that attn_implementation, or put the change in its class."
                )
            module.config = copy.deepcopy(config, copies)
            module.config._attn_implementation = implementation


def rotate_by_document(model: nn.Module) -> None:
    """These rotary types choose their frequencies by the highest position that they are given.

    That must be each document's own, or the result would depend on the layout and on what else is in the micro-batch.
    """
    for module in (module for module in model.modules() if "Rotary" in type(module).__name__):
        config: Any = getattr(module, "config", None)
        ropes = {rope["rope_type"]: rope for rope in ropes_of(config)} if config else {}
        if "longrope" in ropes:
            wrap_forward(module, partial(_long_rope, ropes["longrope"]["original_max_position_embeddings"]))
        if "dynamic" in ropes:
            wrap_forward(module, partial(_dynamic_rope, config.max_position_embeddings))


def _long_rope(limit: int, forward: Any, like: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    batch = current_state().batch
    is_long = torch.zeros_like(batch.whole_position_ids, dtype=torch.bool)
    for document in batch.split.documents():
        is_long[document] = batch.whole_position_ids[document].max() >= limit
    own = to_device(batch.split.take(is_long).view(1, -1, 1), position_ids.device)
    short = forward(like, position_ids.clamp(max=limit - 1), *args, **kwargs)
    long = forward(like, nn.functional.pad(position_ids, (0, 1), value=limit), *args, **kwargs)
    return tuple(torch.where(own, a[:, :-1], b) for a, b in zip(long, short, strict=True))


def _dynamic_rope(limit: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
    if current_state().batch.whole_position_ids.max() >= limit:
        raise UserError(f"With dynamic rope, a document may have at most max_position_embeddings ({limit}) tokens.")
    return forward(*args, **kwargs)
