"""Our attention, as an implementation that transformers' models can be told to use."""

import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from ds_tp.comm.host import to_device
from ds_tp.context_parallel.attention import context_parallel_attention
from ds_tp.errors import UserError
from ds_tp.models.config_checks import ropes_of
from ds_tp.models.in_place.state import current_state, wrap_forward

IMPLEMENTATION = "ds_tp"


class _Mask(NamedTuple):
    """Travels to each layer in the place of a mask tensor."""

    window: int | None


def _mask(*_: object, local_size: int | None = None, **__: object) -> _Mask:
    return _Mask(local_size)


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
    **_: object,
) -> tuple[Tensor, None]:
    """The model sees one row, `[1, heads, tokens, head_dim]`, in which the micro-batch's rows lie end to end."""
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
