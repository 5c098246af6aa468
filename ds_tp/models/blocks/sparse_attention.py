"""Attention to the keys that an indexer selects, as in DeepSeek-V3.2.

Such a block takes a mask of its own kind, which the model cannot make for a shard of packed rows. So we make it here.
"""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import groupby
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import masking_utils as masks

from ds_tp.context_parallel.selected import QueryTile, query_tiles, selected_attention
from ds_tp.errors import UserError
from ds_tp.models.blocks.attention import (
    Attention,
    by_row,
    check_understood,
    packed_attention,
    use_attention,
    with_attention,
)
from ds_tp.models.blocks.base import BY_DOCUMENT, REPLICATED, SPLIT, Applied, BlockContext
from ds_tp.models.blocks.replicated import PerToken, gather_arguments
from ds_tp.models.patching import Wrapper, mapped, replace_forward, undecorated_forward, with_globals, wrap_forward
from ds_tp.models.state import current_state
from ds_tp.tensor_parallel.prompt import PromptShards

_MASK_FROM_SELECTION = "build_attention_mask_from_topk"
_IMPLIED_BY_SELECTION = {"indices", "block_indices", "dropout"}  # with dropout, the block runs by document


class SparseAttention(Attention):
    """The base of attention that drops keys by their content. By document, it runs in transformers' eager form."""

    makes_its_mask = True

    def apply_replicated(self, context: BlockContext) -> Applied:
        applied = super().apply_replicated(context)
        if not (context.is_packed and self.runs_by_document):
            return applied
        use_attention(self.module, "eager")
        return applied._replace(wrappers=[partial(_with_document_mask, self.module), *applied.wrappers])


def _with_document_mask(
    module: Any, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, attention_mask: Any, **kwargs: Any
) -> Any:
    """Replace the mask by the one that the model would make for this document alone."""
    kind = module.config.layer_types[module.layer_idx]
    makers = masks.LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING[kind]
    ones = hidden_states.new_ones(hidden_states.shape[:2], dtype=torch.bool)
    named = makers if isinstance(makers, dict) else {kind: makers}
    made = {name: make(module.config, hidden_states, ones, None) for name, make in named.items()}
    mask = made if isinstance(attention_mask, dict) else made[kind]
    return forward(hidden_states, *args, attention_mask=mask, **kwargs)


class IndexedAttention(SparseAttention):
    """tp splits its heads. Over cp, each rank selects keys for its local queries, and attends to them.

    The indexer has no gradient, and is replicated over tp.
    """

    @classmethod
    def match(cls, module: nn.Module, tp: int, tp_rank: int) -> Self | None:
        forward = hasattr(module, "indexer") and undecorated_forward(module)
        if not (forward and _MASK_FROM_SELECTION in forward.__code__.co_names):
            return None
        if getattr(module, "attention_dropout", 0):
            return cls(module, [BY_DOCUMENT], None)
        split = cls.split_of(module, tp, tp_rank)
        return cls(module, [*([SPLIT] if split else []), REPLICATED, BY_DOCUMENT], split)

    def irregular_modules(self) -> list[nn.Module]:
        return super().irregular_modules() or [*filter(None, [self.module.indexer])]

    def replace_functions(self, context: BlockContext) -> None:
        self._replace_selection(is_packed=context.is_packed)

    def prepare_generation(self, shards: PromptShards) -> list[Wrapper]:
        if not self.is_replicated:
            self._replace_selection(is_packed=False)
        return super().prepare_generation(shards)

    def _replace_selection(self, *, is_packed: bool) -> None:
        module, forward = self.module, undecorated_forward(self.module)
        to_mask = _Selection.of if is_packed else forward.__globals__[_MASK_FROM_SELECTION]
        names: dict[str, Any] = {_MASK_FROM_SELECTION: to_mask}
        if not self.is_replicated:
            names[_MASK_FROM_SELECTION] = partial(_for_local_heads, to_mask, self.split.kv_heads)
        if is_packed:
            names |= with_attention(_attention)
        if is_packed and module.indexer is not None:
            use_attention(module.indexer, "eager")  # or MiniMax-M3's would select for a kernel of its own
            wrap_forward(module.indexer, select_by_tile)
        replace_forward(module, with_globals(forward, module, **names), "selected_keys")


class _Selection(NamedTuple):
    """Travels to attention in the place of a mask tensor, which would be as large as all the scores of a head."""

    indices: Tensor  # `[1 or kv heads, tokens, any]`

    @classmethod
    def of(cls, _config: Any, topk_indices: Tensor, *_: Any, **__: Any) -> Self:
        return cls(topk_indices if topk_indices.ndim == 3 else topk_indices[0])

    def repeat_interleave(self, *_: Any, **__: Any) -> Self:
        """MiniMax-M3 repeats each kv head's mask for the heads that it serves. Our attention needs no copies."""
        return self


def _for_local_heads(
    to_mask: Any, kv_heads: range, config: Any, topk_indices: Tensor, *args: Any, **kwargs: Any
) -> Any:
    is_by_head = topk_indices.ndim == 4 and topk_indices.shape[1] > 1
    local = topk_indices[:, kv_heads.start : kv_heads.stop] if is_by_head else topk_indices
    return to_mask(config, local, *args, **kwargs)


def _attention(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, scaling: float, **kwargs: Any) -> Any:
    if not isinstance(mask, _Selection):  # a layer of the same class that attends to all keys
        return packed_attention(module, q, k, v, mask, scaling=scaling, **kwargs)
    sinks = kwargs.pop("s_aux", None)
    check_understood(module, None, True, {name: kwargs[name] for name in kwargs.keys() - _IMPLIED_BY_SELECTION})
    output = selected_attention(by_row(q), by_row(k), by_row(v), mask.indices, current_state().split, scaling, sinks)
    return output.flatten(0, 1).unsqueeze(0), None


class _KeysFound(Exception):
    """Leaves a module once it has computed its keys, before it scores them."""


def _stand_in_cache(update: Callable[..., Tensor]) -> Any:
    """In generation, a module gives its new keys to the cache's `update`, and gets all keys back."""
    return SimpleNamespace(update_compressed_states=update, get_compression_tail=lambda *_, **__: None)


def keys_of(call: Callable[..., Any]) -> Tensor:
    """Run `call(cache=...)` until it gives its keys to the cache, and return those."""

    def leave(keys: Tensor, *_: Any, **__: Any) -> Tensor:
        raise _KeysFound(keys)

    try:
        call(cache=_stand_in_cache(leave))
    except _KeysFound as found:
        return found.args[0]
    raise UserError("The model computed its keys without giving them to the cache.")


@torch.no_grad()
def select_by_tile(indexer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the indexer on one tile of local queries at a time, with its document's keys, as in a chunked prefill."""
    split, arguments = current_state().split, inspect.signature(indexer).bind(*args, **kwargs).arguments
    arguments |= arguments.pop("kwargs", {})
    full, results = gather_arguments(arguments, split), []

    def select(tile: QueryTile, queries: slice, cache: Any) -> Any:
        given = mapped(full, PerToken, lambda each: each.tensor[tile.row, None, tile.document][:, queries])
        tokens_before = torch.arange(queries.stop + 1, device=given["hidden_states"].device)[None]
        return indexer(**given | {"attention_mask": tokens_before, "cache": cache})

    for _, tiles in groupby(split.planned(query_tiles), attrgetter("origin")):
        cache = None
        for tile in tiles:
            everything = slice(0, tile.document.stop - tile.document.start)
            if cache is None and tile.queries != everything:
                keys = keys_of(partial(select, tile, everything))
                cache = _stand_in_cache(lambda *_, keys=keys, **__: keys)
            results.append(select(tile, tile.queries, cache))
    return _joined(results) if isinstance(results[0], Tensor) else tuple(map(_joined, zip(*results, strict=True)))


def _joined(selections: Any) -> Tensor:
    """Join tiles of `[..., queries, selected]`. A short document may have selected fewer keys."""
    width = max(each.shape[-1] for each in selections)
    return torch.cat([F.pad(each.int(), (0, width - each.shape[-1]), value=-1) for each in selections], -2)
