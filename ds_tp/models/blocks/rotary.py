"""Rotary positions: our kernel for them, and the types whose frequencies depend on the length."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ds_tp.comm.host import to_device
from ds_tp.errors import UserError
from ds_tp.hf.config_checks import ropes_of
from ds_tp.hf.patches import is_upstream
from ds_tp.kernels.rotary import apply_rotary
from ds_tp.models.blocks.mlp import gated_mlp_classes
from ds_tp.models.patching import instructions_of, undecorated_forward, with_globals, wrap_forward
from ds_tp.models.state import current_state

_ROTARY = ("apply_rotary_pos_emb", "rotate_half")


def with_fused_rotary(attention: nn.Module) -> Callable[..., Any]:
    """The block's `forward`, calling our rotary kernel where it would call the usual function of its file."""
    original = undecorated_forward(attention)
    if "forward" in vars(attention) or not (original and _has_usual_rotary(original.__globals__)):
        return attention.forward
    return with_globals(original, attention, apply_rotary_pos_emb=apply_rotary)


def _has_usual_rotary(names: dict[str, Any]) -> bool:
    ours = [instructions_of(names.get(name)) for name in _ROTARY]
    patterns = ([getattr(inspect.getmodule(each), name) for name in _ROTARY] for each in gated_mlp_classes())
    return any(ours == list(map(instructions_of, each)) and all(map(is_upstream, each)) for each in patterns)


def rotate_by_document(model: nn.Module) -> None:
    """Make longrope and dynamic rope choose their frequencies for each document separately.

    They go by the highest position that they are given, which would depend on the layout and on the other documents.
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
    is_long = torch.zeros_like(batch.full_position_ids, dtype=torch.bool)
    for document in batch.split.documents():
        is_long[document] = batch.full_position_ids[document].max() >= limit
    is_long = to_device(batch.split.take(is_long).view(1, -1, 1), position_ids.device)
    short = forward(like, position_ids.clamp(max=limit - 1), *args, **kwargs)
    long = forward(like, nn.functional.pad(position_ids, (0, 1), value=limit), *args, **kwargs)
    return tuple(torch.where(is_long, a[:, :-1], b) for a, b in zip(long, short, strict=True))


def _dynamic_rope(limit: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
    if current_state().batch.full_position_ids.max() >= limit:
        raise UserError(f"With dynamic rope, a document may have at most max_position_embeddings ({limit}) tokens.")
    return forward(*args, **kwargs)
