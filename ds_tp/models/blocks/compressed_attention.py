"""DeepSeek-V4's attention: to a sliding window of tokens, and to keys that each summarise several earlier ones.

Its `forward` joins both kinds of key under one dense mask. So on packed rows we run a `forward` of our own.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ds_tp.context_parallel.selected import CompressedKeys, compressed_attention, query_tiles
from ds_tp.hf.patches import is_upstream
from ds_tp.models.blocks.attention import by_row, packed_attention
from ds_tp.models.blocks.base import BY_DOCUMENT, REPLICATED, SPLIT, BlockContext
from ds_tp.models.blocks.sparse_attention import SparseAttention, keys_of, select_by_tile
from ds_tp.models.blocks.split import Split
from ds_tp.models.patching import override_attrs, replace_forward, undecorated_forward, without_hooks, wrap_forward
from ds_tp.models.state import current_state
from ds_tp.sharding.splits import even_split, scaled


class CompressedAttention(SparseAttention):
    """tp splits its groups of heads. Its one kv head and its compressor are replicated over tp."""

    @classmethod
    def match(cls, module: nn.Module, tp: int, tp_rank: int) -> Self | None:
        if not hasattr(module, "compressor"):
            return None
        if not (hasattr(module, "o_a_proj") and is_upstream(type(module).forward)) or module.attention_dropout:
            return cls(module, [BY_DOCUMENT], None)
        split = cls.split_of(module, tp, tp_rank)
        return cls(module, [*([SPLIT] if split else []), REPLICATED, BY_DOCUMENT], split)

    @staticmethod
    def split_of(module: Any, tp: int, tp_rank: int) -> Split | None:
        groups = module.o_a_proj.n_groups
        if groups < tp or module.num_heads % groups:
            return None
        local, split = even_split(groups, tp)[tp_rank], Split(["q_b_proj", "o_a_proj"], "o_b_proj")
        heads, outputs = (scaled(local, size // groups) for size in (module.num_heads, module.o_a_proj.out_features))
        split.place_column(module, "q_b_proj", [scaled(heads, module.head_dim)])
        split.place(module, "sinks", [heads])
        split.place_column(module, "o_a_proj", [outputs])
        split.place_row(module, outputs)
        split.sizes = dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_groups"), len(heads))
        split.sizes |= {"num_key_value_heads": 1, "o_groups": len(local)}
        return split

    def replace_functions(self, context: BlockContext) -> None:
        module, compressor = self.module, self.module.compressor
        if not self.is_replicated:
            module.config = copy.copy(module.config)
            module.config.o_groups = module.o_a_proj.n_groups = self.split.sizes["o_groups"]
        if not context.is_packed:
            return
        rotate = undecorated_forward(module).__globals__["apply_rotary_pos_emb"]
        replace_forward(module, partial(_packed_forward, module, rotate))
        if compressor is not None:
            wrap_forward(compressor, partial(_compress_by_document, compressor))


def _packed_forward(
    module: Any,
    rotate: Callable[..., Tensor],
    hidden_states: Tensor,
    position_embeddings: dict[str, tuple[Tensor, Tensor]],
    position_ids: Tensor,
    **_: object,
) -> tuple[Tensor, None]:
    (cos, sin), by_head = position_embeddings[module.rope_layer_type], (*hidden_states.shape[:2], -1, module.head_dim)
    q_latent = module.q_a_norm(module.q_a_proj(hidden_states))
    q = rotate(module.q_b_norm(module.q_b_proj(q_latent).view(by_head).transpose(1, 2)), cos, sin)
    kv = rotate(module.kv_norm(module.kv_proj(hidden_states)).view(by_head).transpose(1, 2), cos, sin)
    window, scale, sinks = module.sliding_window, module.scaling, module.sinks
    if module.compressor is None:
        output = packed_attention(module, q, kv, kv, None, scaling=scale, sliding_window=window, s_aux=sinks)[0]
    else:
        summaries, counts, selected = module.compressor(hidden_states, q_latent, position_ids)
        by_document = dict(zip(counts, summaries.split([*counts.values()]), strict=True))
        keys = CompressedKeys(by_document, module.compressor.compress_rate, selected)
        by_rows = compressed_attention(by_row(q), by_row(kv), keys, current_state().split, window, scale, sinks)
        output = by_rows.flatten(0, 1).unsqueeze(0)
    output = rotate(output, cos, -sin, unsqueeze_dim=2)  # the values were rotated, since they are the keys
    grouped = output.reshape(*hidden_states.shape[:2], module.o_a_proj.n_groups, -1)
    return module.o_b_proj(module.o_a_proj(grouped).flatten(2)), None


def _compress_by_document(
    compressor: Any, forward: Callable[..., Any], hidden_states: Tensor, q_latent: Tensor, position_ids: Tensor
) -> tuple[Tensor, dict[tuple[int, int], int], Tensor | None]:
    """Summarise each document that has local queries, and select among the summaries if there is an indexer.

    A rank projects its local tokens, and gathers the results. Backward gathers and pools them again.

    Returns:
        All summaries in one tensor, since ZeRO-3 needs as many results on every rank; how many each document has; and
        the selection.
    """
    split, layers = current_state().split, (compressor.kv_proj, compressor.gate_proj)
    documents = {tile.origin: (tile.row, None, tile.document) for tile in split.planned(query_tiles)}

    def summarise(projected: Tensor) -> Tensor:
        results = zip(layers, projected.chunk(2, -1), strict=True)
        tokens_before = torch.arange(projected.shape[1] + 1, device=projected.device)[None]
        computed = {(layer, "forward"): lambda _, result=result: result for layer, result in results}
        with override_attrs(computed), without_hooks(compressor):
            return keys_of(partial(forward, projected, None, None, tokens_before)).transpose(0, 1)

    def summarise_all(local: Tensor) -> list[Tensor]:
        full = split.gather(local, partial_gradient=True)
        return [summarise(full[document]) for document in documents.values()]

    local = torch.cat([layer(hidden_states) for layer in layers], -1)[0].unflatten(0, split.local_shape)
    summaries = checkpoint(summarise_all, local, use_reentrant=False, preserve_rng_state=False)
    with without_hooks(compressor):
        indexer = compressor.indexer
        selected = indexer and select_by_tile(indexer.forward, hidden_states, q_latent, position_ids, None)
    return torch.cat(summaries), dict(zip(documents, map(len, summaries), strict=True)), selected
