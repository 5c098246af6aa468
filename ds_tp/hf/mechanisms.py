"""Rewriting any transformers config for a small check, so that each of its mechanisms still changes the result.

A window as long as the sample, or a cap far above the logits, does nothing, and code that ignores it would pass.
These functions take and give `config.to_dict()`. They go by transformers' field names alone.
"""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

Fields = dict[str, Any]

_WINDOW = re.compile(r"(\w+_)?(windows?(_size|_len)?|chunk_(size|length))|index_topk|floor_scale")
_CAP = re.compile(r"\w*soft_?cap(ping)?|clip_qkv|swiglu_limit")
_LAYER_INDEX = re.compile(r"[a-z]\w*(layer\w*|_pattern|_interval|_period|_step|_dense_replace)|layer_\w+")
_MLP_WIDTH = re.compile(r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)|n_inner")
NORM_EPS = re.compile(r"\w*norm_eps(ilon)?")
# Those of classification heads do not act in a language model.
_DROPOUT = re.compile(r"(?!summary_|classif)\w*(dropout|pdrop|drop_rate|drop_path|jitter)\w*")
_HEAD_DIM = 8
_ROPE_CONTEXT = 32


def layers_needed(fields: Fields, layers_key: str = "num_hidden_layers") -> int:
    """How many of the first layers hold every kind of layer."""
    layers, lists = fields[layers_key], _per_layer(fields, layers_key)
    kinds = list(zip(*lists.values(), strict=True))
    firsts = [kinds.index(kind) for kind in kinds]
    for name, value in fields.items():  # such as first_k_dense_replace: 3, or attn_layer_indices: [9, 18]
        if _LAYER_INDEX.fullmatch(name) and name not in lists:
            firsts += [index for index in _numbers(value)[:1] if isinstance(index, int) and index < layers]
    return max(firsts, default=0) + 1


def with_layers(fields: Fields, layers: int, layers_key: str = "num_hidden_layers") -> Fields:
    return (
        fields | {name: each[:layers] for name, each in _per_layer(fields, layers_key).items()} | {layers_key: layers}
    )


def narrowed(fields: Fields, hidden_key: str = "hidden_size", heads_key: str = "num_attention_heads") -> Fields:
    """The same heads at a small width, for random weights."""
    fields, heads = copy.deepcopy(fields), fields[heads_key]
    hidden, old_head_dim = heads * _HEAD_DIM, fields.get("head_dim") or fields[hidden_key] // heads
    head_dim = _HEAD_DIM if old_head_dim == fields[hidden_key] // heads else 2 * _HEAD_DIM
    for name, value in fields.items():
        if _MLP_WIDTH.fullmatch(name) and isinstance(value, int):
            fields[name] = min(value, 2 * hidden + value % hidden)  # an awkward width stays awkward
        elif NORM_EPS.fullmatch(name) and value:
            fields[name] = 100 * value
    for rope in ropes(fields):
        # A small head has few frequencies. Packed closer, some still fall in each band of llama3 and yarn.
        rope["rope_theta"] **= 1 / 3
        if rope["rope_type"] in ("llama3", "yarn"):
            rope["original_max_position_embeddings"] = _ROPE_CONTEXT
        if rope["rope_type"] == "yarn" and rope["factor"]:  # transformers warns if these disagree
            fields["max_position_embeddings"] = round(_ROPE_CONTEXT * rope["factor"])
        for name in {"short_factor", "long_factor"} & rope.keys():
            rope[name] = rope[name][-(len(rope[name]) * head_dim // old_head_dim) :]
    # Activations of size 1 make attention uneven and take the MLP's activation out of its linear range.
    sizes = {hidden_key: hidden, "head_dim": head_dim, "initializer_range": hidden**-0.5}
    return fields | {name: size for name, size in sizes.items() if name in fields}


def with_low_caps(fields: Fields, hidden_key: str = "hidden_size") -> Fields:
    """Soft caps and clips at the size that random weights give a projection's output."""
    fields = copy.deepcopy(fields)
    size = fields.get("initializer_range", 0.02) * fields[hidden_key] ** 0.5
    caps = sorted({name for name in fields if _CAP.fullmatch(name) and isinstance(fields[name], int | float)})
    for place, name in enumerate(caps, 1):
        fields[name] = min(fields[name], size / place or fields[name])
    return fields


def dropout_rates(fields: Fields) -> dict[str, float]:
    """Those above 0."""
    return {name: rate for name, rate in fields.items() if _DROPOUT.fullmatch(name) and type(rate) is float and rate}


def thresholds(fields: Fields, seq_len: int) -> dict[str, int]:
    """By field, the longest length below `seq_len` beyond which a document is treated in another way."""
    found = [
        (name, value) for block, name in _lengths(fields) for value in _numbers(block[name]) if 0 < value < seq_len
    ]
    return dict(sorted(found))


def with_short_thresholds(fields: Fields, seq_len: int, document: int) -> Fields:
    """Whatever samples of `seq_len` tokens would cross, a `document` of so many crosses by half its length.

    Thresholds that differ stay different, and in their order.
    """
    fields = copy.deepcopy(fields)
    places = list(_lengths(fields))
    lengths = sorted({value for block, name in places for value in _numbers(block[name]) if 0 < value < seq_len})
    cut = {old: min(old, max(rank, document // 2 * rank // len(lengths))) for rank, old in enumerate(lengths, 1)}
    for block, name in places:
        old = block[name]
        block[name] = [cut.get(each, each) for each in old] if isinstance(old, list) else cut.get(old, old)
    return fields


def _lengths(fields: Fields) -> Iterator[tuple[Fields, str]]:
    """Where the config holds a number of tokens at which something sets in."""
    names, blocks = {name for name in fields if _WINDOW.fullmatch(name) and _numbers(fields[name])}, ropes(fields)
    if any(rope["rope_type"] == "dynamic" for rope in blocks):
        names.add("max_position_embeddings")
    if long := [rope for rope in blocks if rope["rope_type"] == "longrope"]:
        names |= {"original_max_position_embeddings"} & fields.keys()
        yield from ((rope, "original_max_position_embeddings") for rope in long)
    yield from ((fields, name) for name in sorted(names))


def ropes(fields: Mapping[str, Any]) -> list[Fields]:
    """One block of rotary parameters, or one per layer type."""
    given = fields.get("rope_parameters") or {}
    return [given] if "rope_type" in given else [rope for rope in given.values() if isinstance(rope, dict)]


def _per_layer(fields: Fields, layers_key: str) -> dict[str, list[Any]]:
    lists = {name: value for name, value in fields.items() if isinstance(value, list) and "token" not in name}
    return {name: value for name, value in lists.items() if len(value) == fields[layers_key]}


def _numbers(value: object) -> list[Any]:
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) in (int, float)]
