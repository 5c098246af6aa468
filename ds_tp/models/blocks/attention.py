"""Attention. tp splits its heads. Over cp it runs our attention, which transformers' models can be told to use.

Where there are fewer kv heads than ranks, several ranks hold a copy of one, and sum its gradient among themselves.
"""

import copy
import re
from collections.abc import Callable
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers import masking_utils as masks
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ds_tp.context_parallel.attention import context_parallel_attention
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.errors import UserError
from ds_tp.hf.patches import is_upstream
from ds_tp.models.blocks.base import BY_DOCUMENT, FUSED, REPLICATED, SPLIT, Applied, BlockContext
from ds_tp.models.blocks.linear import SplitBlock
from ds_tp.models.blocks.norm import fuse_head_norm, norm_offset, split_norm, use_native_norm
from ds_tp.models.blocks.recurrent import mixes_tokens
from ds_tp.models.blocks.rotary import with_fused_rotary
from ds_tp.models.blocks.split import Split, features_of, shifted
from ds_tp.models.patching import Wrapper, replace_forward
from ds_tp.models.state import current_state
from ds_tp.sharding.random import derive_seed
from ds_tp.sharding.splits import attention_groups, scaled, split_heads
from ds_tp.tensor_parallel.prompt import PromptShards

IMPLEMENTATION = "ds_tp"
# Models hand these on to attention, whose result does not depend on them.
_INERT_ARGUMENTS = {"position_ids", "cache_position", "use_cache", "logits_to_keep", "return_dict", "labels"}
_INERT_ARGUMENTS |= {"output_attentions", "output_hidden_states", "output_router_logits", "num_items_in_batch"}
# The names that transformers gives to its layers and its counts of heads.
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "dense", "c_proj")
_BY_QUERY_HEAD = ("q_proj", "q_b_proj", "kv_b_proj", "query_key_value", "g_proj", "gate_proj")
_BY_KV_HEAD = ("k_proj", "v_proj")
_QKV = ("qkv_proj", "c_attn")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads")


class Attention(SplitBlock):
    """Splits attention by heads. The fused tier computes q, k and v in one matmul, and norms and rotates in kernels."""

    @classmethod
    def match(cls, module: nn.Module, tp: int, tp_rank: int) -> Self | None:
        if not mixes_tokens(module):
            return None
        split = cls.split_of(module, tp, tp_rank)
        tiers = [FUSED, SPLIT] if split and split.only_columns_read_input else [SPLIT] if split else []
        return cls(module, [*tiers, REPLICATED, BY_DOCUMENT], split)

    @staticmethod
    def split_of(module: nn.Module, tp: int, tp_rank: int) -> Split | None:
        return _split_attention(module, tp, tp_rank)

    def replace_functions(self, context: BlockContext) -> None:
        """Change the functions of its file that the block's `forward` calls. It is not called to run by document."""
        module = self.module
        if self.is_fused and (forward := with_fused_rotary(module)) != module.forward:
            replace_forward(module, forward, "fused_rotary")

    def apply_replicated(self, context: BlockContext) -> Applied:
        if not self.runs_by_document:
            self.replace_functions(context)
        return super().apply_replicated(context)

    def apply(self, context: BlockContext) -> Applied:
        self.replace_functions(context)
        _resize(self.module, self.split.sizes)
        self._replace_norms(context.tp.pg, fuse_head_norm)
        return super().apply(context)

    def prepare_generation(self, shards: PromptShards) -> list[Wrapper]:
        if not self.is_replicated:
            self._replace_norms(shards.pg, use_native_norm)
        return super().prepare_generation(shards)

    def _replace_norms(self, pg: ProcessGroup, fuse: Callable[[nn.Module], None]) -> None:
        for name, child in self.module.named_children():
            if name in self.split.norms_over_heads:
                split_norm(child, len(self.split.copies.get(f"{name}.weight", range(1))), pg)
            elif self.is_fused and norm_offset(child) is not None:
                fuse(child)

    def local_heads(self, heads: int, kv_heads: int) -> tuple[int, int] | None:
        if self.is_replicated:
            return None if self.runs_by_document else (heads, kv_heads)
        return self.split.sizes["num_heads"], self.split.sizes["num_key_value_heads"]


def _split_attention(block: Any, tp: int, rank: int) -> Split | None:
    widths = {name: features for name, _ in block.named_children() if (features := features_of(block, name))}
    row = next((name for name in _ATTENTION_OUTPUTS if name in widths), None)
    head_dim = next(filter(None, (getattr(block, name, 0) for name in ("qk_head_dim", "head_dim", "head_size"))), 0)
    columns = [name for name in widths if name in (*_BY_QUERY_HEAD, *_BY_KV_HEAD, *_QKV)]
    if not (row and head_dim and columns):
        return None
    value_dim = getattr(block, "v_head_dim", None) or head_dim
    heads = kv_heads = widths[row][0] // value_dim
    fused = next((name for name in columns if name in _QKV), None)
    if "k_proj" in widths or fused:
        kv_heads = (widths[fused][1] // head_dim - heads) // 2 if fused else widths["k_proj"][1] // head_dim
    # One weight cannot be partly sharded and partly replicated.
    if min(heads, kv_heads) < 1 or (fused and kv_heads < tp):
        return None
    try:
        slices = split_heads(heads, kv_heads, tp)
    except UserError:
        return None
    local, split = slices[rank], Split(columns, row, kv_heads=slices[rank].kv)
    copies = [peer for peer in range(tp) if slices[peer].kv == local.kv]
    owns_kv = rank == copies[0]

    for name in columns:
        count, span = (kv_heads, local.kv) if name in _BY_KV_HEAD else (heads, local.query)
        if name == fused:
            spans = [local.query, shifted(local.kv, heads), shifted(local.kv, heads + kv_heads)]
            split.place_column(block, name, [scaled(each, head_dim) for each in spans])
        elif widths[name][1] % count:
            return None
        else:
            split.place_column(block, name, [scaled(span, widths[name][1] // count)], owns_kv or span is local.query)
    split.place_row(block, scaled(local.query, value_dim))

    for name, parameter in block.named_parameters():
        child, by_kv = name.partition(".")[0], name.startswith(("k_", "key_", "v_"))
        count, span = (kv_heads, local.kv) if by_kv else (heads, local.query)
        if child == "indexer":  # it has heads of its own
            continue
        if child not in widths and (child in ("sinks", "gate_bias") or parameter.shape == (count, head_dim)):
            split.place(block, name, [span], owner=owns_kv or not by_kv)
        elif re.fullmatch(r"[qk]_(layer_?)?norm", child) and parameter.shape == (count * head_dim,) and count > 1:
            split.place(block, name, [scaled(span, head_dim)], owner=owns_kv or not by_kv)
            split.norms_over_heads.append(child)
        if by_kv and name in split.placements:
            split.copies[name] = range(copies[0], copies[-1] + 1)

    biases = {getattr(block, name).bias is None for name in columns}
    split.only_columns_read_input = len(columns) + 1 == len(widths) and len(biases) == 1
    split.sizes = dict.fromkeys(_HEAD_COUNTS, len(local.query)) | {
        "num_key_value_heads": len(local.kv),
        "num_key_value_groups": len(local.query) // len(local.kv),
        **dict.fromkeys(("split_size", "embed_dim", "all_head_size"), len(local.query) * head_dim),
    }
    return split


def _resize(module: Any, sizes: dict[str, int]) -> None:
    for name in sizes.keys() & vars(module).keys():
        setattr(module, name, sizes[name])
    if sizes and hasattr(module, "config"):  # Phi-3 cuts its q, k and v apart by the config's count
        module.config = copy.copy(module.config)
        vars(module.config).update({name: sizes[name] for name in ("num_attention_heads", "num_key_value_heads")})


class _Mask(NamedTuple):
    """Describes a mask, in place of its tensor. It is checked only on use, as a model may make masks that go unused."""

    window: int | None
    is_causal: bool  # within the window or the chunk, and with no other rule
    chunk: int | None = None  # a token sees only its own chunk of so many tokens
    is_mutual: bool = False  # an image's tokens also see its later ones


def _mask(*, mask_function: Any, local_size: int | None = None, config: Any = None, **_: object) -> _Mask:
    causal = masks.causal_mask_function if local_size is None else masks.sliding_window_causal_mask_function(local_size)
    tensors: list[Tensor] = []
    form = _form(mask_function, tensors)
    if local_size and form == _form(masks.chunked_causal_mask_function(local_size, torch.empty(0)), []):
        return _Mask(None, is_causal=True, chunk=local_size)
    if form == _form(causal, []):
        return _Mask(local_size, is_causal=True)
    in_blocks, window = masks.or_masks(causal, masks.blockwise_overlay(torch.empty(0))), local_size
    if form != _form(in_blocks, []):  # Gemma 3 applies its window last, and so within a block too.
        window = getattr(config, "sliding_window", None)
        if local_size or form != _form(masks.and_masks(in_blocks, masks.sliding_window_overlay(window)), []):
            return _Mask(local_size, is_causal=False)
    # The model is shown only text, whose block is -1. This check does not wait for the device.
    torch._assert_async(tensors[0].max() < 0, "The model's mask has blocks that are not images.")
    return _Mask(window, is_causal=True, is_mutual=local_size is None)


def _form(value: object, tensors: list[Tensor]) -> object:
    """The code and the constants of which a mask function is composed. Its tensors are put into `tensors`."""
    if isinstance(value, FunctionType):
        return value.__code__, _form(tuple(cell.cell_contents for cell in value.__closure__ or ()), tensors)
    if isinstance(value, Tensor):
        tensors.append(value)
        return Tensor
    return [_form(each, tensors) for each in value] if isinstance(value, tuple) else value


def check_understood(module: nn.Module, mask: object, is_causal: bool | None, others: dict[str, object]) -> None:
    """Refuse what our attention cannot apply. The probe then takes a lower tier, even if its tiny copy would pass."""
    unknown = [name for name, value in others.items() if value is not None and name not in _INERT_ARGUMENTS]
    if mask is None and not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        unknown.append("is_causal=False")
    if not (mask is None or (isinstance(mask, _Mask) and mask.is_causal)):
        unknown.append("a mask that is neither causal nor a sliding window")
    if unknown:
        raise UserError(f"{type(module).__name__} gives its attention {unknown[0]}, which ds_tp cannot apply.")


def packed_attention(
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
    """Our attention function for transformers. Its inputs are `[1, heads, tokens, head_dim]`: all rows, end to end."""
    check_understood(module, attention_mask, is_causal, others)
    state = current_state()
    storage = value.untyped_storage()
    if storage.nbytes() > value.nbytes and storage is not query.untyped_storage():
        value = value.clone()  # a view would keep the unrotated q and k alive until backward
    (q, k, v), chunk = map(by_row, (query, key, value)), attention_mask and attention_mask.chunk
    attend = partial(
        context_parallel_attention,
        split=state.split.planned(SequenceSplit.in_chunks, chunk) if chunk else state.split,
        scale=scaling,
        window=sliding_window if attention_mask is None else attention_mask.window,
        softcap=softcap,
        dropout=dropout,
        cache=state.attention_cache,
        mutual_spans=state.mutual_spans if attention_mask and attention_mask.is_mutual else (),
    )
    # One draw for all groups: tp ranks may have unequally many, and their later draws must stay in step.
    seed = state.next_seed(per_tp_rank=True) if dropout else None

    def attend_to(group: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return attend(q, k, v, sinks=sinks, dropout_seed=derive_seed(seed, group) if group and dropout else seed)

    # Groups of heads keep the kernels', the ring's and Ulysses' buffers small.
    if (groups := attention_groups(state.tiles, k.shape[2], state.split.ulysses_size)) == 1:
        out = attend_to(0, q, k, v, s_aux)
    else:
        sinks = [None] * groups if s_aux is None else s_aux.chunk(groups)
        out = torch.cat([*map(attend_to, range(groups), *(each.chunk(groups, 2) for each in (q, k, v)), sinks)], 2)
    return out.flatten(0, 1).unsqueeze(0), None


def by_row(heads: Tensor) -> Tensor:
    """From the model's `[1, heads, tokens, head_dim]` to `[rows, tokens, heads, head_dim]`."""
    return heads.squeeze(0).transpose(0, 1).unflatten(0, current_state().split.local_shape)


def with_attention(function: Callable[..., Any]) -> dict[str, Any]:
    """The global names with which a block's `forward` calls `function` as its attention."""
    return {"ALL_ATTENTION_FUNCTIONS": SimpleNamespace(get_interface=lambda *_: function)}


AttentionInterface.register(IMPLEMENTATION, packed_attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)


def use_attention(model: nn.Module, implementation: str) -> None:
    """Set the attention implementation, on copies of the configs: the caller's other models may share those."""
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
