"""Shrinking any transformers config to a tiny one with the same heads and kinds of layers.

The probe, the census and `ds-tp verify` all use it. Every feature of the model must still change the result: a window
as long as the sample, or a cap far above the logits, does nothing, and code that ignored it would pass.
"""

import copy
import math
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import torch

from ds_tp.errors import UserError
from ds_tp.hf.fields import Fields, HfConfig, dropout_rates, ropes
from ds_tp.models.reference import logits_of

VOCABULARY = 256
ORDINARY_TOKENS = 224  # special tokens get ids above these
LONG_DOCUMENT = 36

_WIDTH = re.compile(
    r"\w*(_size|_dims?|_rank|_width|headdim|_d_state|_d_head|_d_ssm|_lowrank)|kv_channels|d_model|n_embd|n_inner|d_inner|dff|dim_\w+"
    r"|hidden_size_\w+|\w*intermediate_size_\w+"
)
_NO_WIDTH = re.compile(r"vocab|window|chunk|kernel|conv|patch|image|group|block_size|merge|bucket|ngram|batch|pool|top")
_MLP_WIDTH = re.compile(r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|n_inner")
_EXPERTS = re.compile(r"(num|n)_(local_|routed_)?experts|moe_num_experts|zero_expert_num")
_MOST_BY_NAME = {
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts"), 2),
    **dict.fromkeys(("n_group", "num_expert_group"), 2),
    "topk_group": 1,
}
_OF_INPUTS = re.compile(r"vocab|token_(id|index)|position_embeddings|n_positions|max_seq_len")
_MOST_PARAMETERS = 60_000_000
_MOST_EXPERTS, _WIDEST_MLP, _MOST_POSITIONS, _ROPE_CONTEXT = 8, 96, 512, 16
_USUAL_HEAD_DIM = 64
_LEAST_EPS = 1e-2
_MAIN_SIZES = ("hidden_size", "num_hidden_layers", "vocab_size")
_NO_LENGTH = re.compile(
    r"head|layer|vocab|_ids?$|_groups$|token_index|rope_|scal|multipl|factor|seed|image|audio|vision|patch"
)
_SHORT_LENGTH = 4  # so that a long document also exceeds the product of two, such as blocks and their size
_DEPTHS = ("num_hidden_layers", "num_layers", "decoder_layers", "depth", "num_blocks")
_WINDOW = re.compile(r"(\w+_)?(windows?(_size|_len)?|chunk_(size|length))|index_topk|floor_scale")
_CAP = re.compile(r"\w*soft_?cap(ping)?|clip_qkv|swiglu_limit")
_LAYER_INDEX = re.compile(r"[a-z]\w*(layer\w*|_pattern|_interval|_period|_step|_dense_replace)|layer_\w+")
NORM_EPS = re.compile(r"\w*norm_eps(ilon)?")


def tiny_config(
    model_class: Any, hf_config: HfConfig, layers: int = 2, *, for_real_data: bool = False, ep: int = 1
) -> HfConfig:
    """The smallest config that still trains, with at least `layers` layers if the model has that many.

    `for_real_data` keeps the real vocabulary and positions.
    """
    errors, experts = [], math.lcm(_MOST_EXPERTS, ep)
    for factor, depth in product(_factors(hf_config), (layers, 2 * layers, 4 * layers, sys.maxsize)):
        try:
            tiny = type(hf_config).from_dict(_shrunk(hf_config, factor, depth, experts, keeps_inputs=False))
            _try_out(model_class, tiny)
        except Exception as error:  # the model's own code may raise anything
            errors.append(error)
        else:
            return (
                type(hf_config).from_dict(_shrunk(hf_config, factor, depth, experts, True)) if for_real_data else tiny
            )
    raise UserError(
        f"A tiny copy of {model_class.__name__} does not train on plain text even untouched ({brief(errors[0])}), so "
        "nothing can show that a layout of it is exact."
    )


def probed_config(
    model_class: Any, hf_config: HfConfig, layers: int, *, for_real_data: bool = False, ep: int = 1
) -> HfConfig:
    """A tiny config in which every number that may count tokens is small too, whatever its name.

    A block of 128 keys, or a rule that begins at 2,048 tokens, would otherwise never act on a short document.
    """
    tiny = tiny_config(model_class, hf_config, layers, ep=ep)
    lengths = _short_lengths(model_class, tiny)
    if for_real_data:
        tiny = tiny_config(model_class, hf_config, layers, for_real_data=True, ep=ep)
        lengths = {name: value for name, value in lengths.items() if not _OF_INPUTS.search(name)}
    return _with_text_fields(tiny, lengths)


def _short_lengths(model_class: Any, tiny: HfConfig) -> dict[str, Any]:
    """Small values for the text model's fields that may be lengths, as long as it still trains with them."""
    text = tiny.get_text_config()
    old = text.to_dict()
    kept = {*thresholds(old, sys.maxsize), *text.sub_configs}
    kept |= {text.attribute_map.get(name, name) for name in _MAIN_SIZES}
    if any(rope["rope_type"] == "longrope" for rope in ropes(old)):
        kept.add("max_position_embeddings")  # it sets the scale of the rotation
    new = {name: short for name in sorted(old.keys() - kept) if (short := _shortened(name, old[name])) != old[name]}

    def trains(fields: dict[str, Any]) -> bool:
        with suppress(Exception):  # the model's own code may raise anything
            _try_out(model_class, _with_text_fields(tiny, fields))
            return True
        return False

    # A name such as segment_size may be a width's or a length's. A width shapes some tensor.
    shapes = _shapes(model_class, tiny, {})
    new = {
        name: value
        for name, value in new.items()
        if not _may_be_a_width(name) or _shapes(model_class, tiny, {name: value}) == shapes
    }
    if not new or trains(new):
        return new
    taken: dict[str, Any] = {}
    for name, value in new.items():
        if trains(taken | {name: value}):
            taken[name] = value
    return taken


def _with_text_fields(hf_config: HfConfig, changes: dict[str, Any]) -> HfConfig:
    fields, text = hf_config.to_dict(), hf_config.get_text_config()
    block = next((name for name in hf_config.sub_configs if getattr(hf_config, name) is text), None)
    return type(hf_config).from_dict(copy.deepcopy(fields | ({block: fields[block] | changes} if block else changes)))


def _shortened(name: str, value: Any) -> Any:
    if _NO_LENGTH.search(name) or _EXPERTS.fullmatch(name) or _MLP_WIDTH.fullmatch(name):
        return value
    if isinstance(value, dict):
        return {key: at if _WIDTH.fullmatch(str(key)) else _shortened(str(key), at) for key, at in value.items()}
    if isinstance(value, list):
        return [_shortened(name, item) for item in value]
    return _SHORT_LENGTH if type(value) is int and value > 2 * _SHORT_LENGTH else value


def _may_be_a_width(name: str) -> bool:
    return bool((_WIDTH.fullmatch(name) and not _NO_WIDTH.search(name)) or _OF_INPUTS.search(name))


def _shapes(model_class: Any, tiny: HfConfig, changes: dict[str, Any]) -> list[torch.Size] | None:
    with suppress(Exception), torch.device("meta"):  # the model's own code may raise anything
        model = model_class._from_config(_with_text_fields(tiny, changes))
        return [tensor.shape for tensor in (*model.parameters(), *model.buffers())]
    return None


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _try_out(model_class: Any, hf_config: HfConfig) -> None:
    """Raise unless the model is small, and runs forward and backward."""
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in model_class._from_config(copy.deepcopy(hf_config)).parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    # transformers' grouped experts refuse some widths.
    model = model_class._from_config(
        copy.deepcopy(hf_config), dtype=torch.float32, experts_implementation="eager"
    ).train()
    tokens = torch.arange(LONG_DOCUMENT).unsqueeze(0)
    logits_of(model, tokens % 8, tokens).sum().backward()


def _factors(hf_config: HfConfig) -> list[int]:
    """The factors to try dividing the widths by, largest first. Some may break a relation between two sizes."""
    text = hf_config.get_text_config()
    fields = text.to_dict()  # as attributes, sizes that vary by layer cannot be read
    heads, hidden = (fields.get(text.attribute_map.get(name, name)) for name in ("num_attention_heads", "hidden_size"))
    hidden = hidden or _USUAL_HEAD_DIM * 16
    head_dim = fields.get("head_dim") or (hidden // heads if isinstance(heads, int) and heads else _USUAL_HEAD_DIM)
    return [*(factor for factor in (16, 8, 4, 2) if head_dim // factor >= 8 and hidden // factor >= 32), 1]


def _shrunk(hf_config: HfConfig, factor: int, layers: int, experts: int, keeps_inputs: bool) -> dict[str, Any]:
    """The config's fields with every width divided by `factor`, which keeps the relations among them."""
    fields = copy.deepcopy(hf_config.to_dict())
    names = hf_config.attribute_map
    for name, value in fields.items():
        if hasattr(inner := vars(hf_config).get(name), "attribute_map"):
            fields[name] = _shrunk(inner, factor, layers, experts, keeps_inputs)
        elif _EXPERTS.fullmatch(name) and type(value) is int:
            fields[name] = min(value, experts)
        elif not (keeps_inputs and _OF_INPUTS.search(name)):
            fields[name] = _shrunk_value(name, value, factor)
    fields |= dict.fromkeys(dropout_rates(fields), 0.0)
    depth = next((key for name in _DEPTHS if isinstance(fields.get(key := names.get(name, name)), int)), None)
    if depth and (needed := max(layers, _layers_needed(fields, depth))) < fields[depth]:
        fields |= {name: needed for name in _DEPTHS if name != depth and fields.get(name) == fields[depth]}
        fields = _with_layers(fields, needed, depth)
        if by_layer := fields.get("per_layer_config"):
            fields["per_layer_config"] = {index: each for index, each in by_layer.items() if int(index) < needed}
    for rope in ropes(fields):
        _shrink_rope(rope, factor)
    most_positions = fields.get("max_position_embeddings")
    fields = with_short_thresholds(fields, sys.maxsize, LONG_DOCUMENT)
    if most_positions:  # Beyond them, dynamic rope is refused.
        fields["max_position_embeddings"] = most_positions
    if isinstance(fields.get(hidden := names.get("hidden_size", "hidden_size")), int):
        capped = with_low_caps(fields | {"initializer_range": fields[hidden] ** -0.5}, hidden)
        fields = {name: capped[name] for name in fields}
    return fields


def _shrunk_value(name: str, value: Any, factor: int) -> Any:
    if isinstance(value, list | tuple) and value:
        return [_shrunk_value(name, item, factor) for item in value]
    if name == "per_layer_config" and value:
        return {index: {k: _shrunk_value(k, v, factor) for k, v in each.items()} for index, each in value.items()}
    if isinstance(value, float) and NORM_EPS.fullmatch(name) and value < _LEAST_EPS:
        # It then changes the result, and a norm over a few features no longer magnifies their rounding.
        return _LEAST_EPS + 100 * value
    if type(value) is not int or value <= 0:
        return value
    if "vocab" in name:
        return min(value, VOCABULARY)
    if re.search(r"token_(id|index)s?$|_index$", name) and value >= ORDINARY_TOKENS:
        return ORDINARY_TOKENS + value % (VOCABULARY - ORDINARY_TOKENS)
    if _EXPERTS.fullmatch(name):
        return min(value, _MOST_EXPERTS)
    if name in ("max_position_embeddings", "n_positions", "max_seq_len"):
        return min(max(value, 2 * LONG_DOCUMENT), _MOST_POSITIONS)
    if _MLP_WIDTH.fullmatch(name) and factor > 1:
        return min(value, _WIDEST_MLP)
    if _WIDTH.fullmatch(name) and not _NO_WIDTH.search(name) and value % factor == 0 and value >= 2 * factor:
        return value // factor
    return min(value, _MOST_BY_NAME.get(name, value))


def _shrink_rope(rope: dict[str, Any], factor: int) -> None:
    for name in {"short_factor", "long_factor"} & rope.keys():
        rope[name] = rope[name][factor - 1 :: factor]
    if sections := rope.get("mrope_section"):
        others = [size // factor for size in sections[1:]]
        rope["mrope_section"] = [sum(sections) // factor - sum(others), *others]
    if "original_max_position_embeddings" in rope and rope["rope_type"] != "longrope":
        rope["original_max_position_embeddings"] = _ROPE_CONTEXT
    # A small head has few frequencies. Packed closer, they all turn within a short document.
    if rope.get("rope_theta"):
        rope["rope_theta"] **= 1 / 3


def _layers_needed(fields: Fields, layers_key: str = "num_hidden_layers") -> int:
    """How many of the first layers it takes to include every kind of layer."""
    layers, lists = fields[layers_key], _per_layer(fields, layers_key)
    # A list of every index, such as Llama 4's moe_layers, does not tell layers apart. But [0, 1] may be two flags.
    kinds = list(zip(*(each for each in lists.values() if layers <= 2 or each != [*range(layers)]), strict=True))
    firsts = [kinds.index(kind) for kind in kinds]
    for name, value in fields.items():  # such as first_k_dense_replace: 3, or attn_layer_indices: [9, 18]
        if _LAYER_INDEX.fullmatch(name) and name not in lists:
            firsts += [index for index in _numbers(value)[:1] if isinstance(index, int) and index < layers]
    return max(firsts, default=0) + 1


def _with_layers(fields: Fields, layers: int, layers_key: str = "num_hidden_layers") -> Fields:
    return (
        fields | {name: each[:layers] for name, each in _per_layer(fields, layers_key).items()} | {layers_key: layers}
    )


def with_low_caps(fields: Fields, hidden_key: str = "hidden_size") -> Fields:
    """Lower soft caps and clips to the size that random weights give a projection's output."""
    fields = copy.deepcopy(fields)
    size = fields.get("initializer_range", 0.02) * fields[hidden_key] ** 0.5
    caps = sorted({name for name in fields if _CAP.fullmatch(name) and isinstance(fields[name], int | float)})
    for place, name in enumerate(caps, 1):
        fields[name] = min(fields[name], size / place or fields[name])
    return fields


def thresholds(fields: Fields, seq_len: int) -> dict[str, int]:
    """By field, the longest length below `seq_len` beyond which the model treats a document differently."""
    found = [
        (name, value) for block, name in _lengths(fields) for value in _numbers(block[name]) if 0 < value < seq_len
    ]
    return dict(sorted(found))


def with_short_thresholds(fields: Fields, seq_len: int, document: int) -> Fields:
    """Lower each threshold that `seq_len` tokens would cross to at most half of `document` tokens.

    Thresholds that differ stay different, and keep their order.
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
    """Find each block and key of the config that holds a threshold in tokens, such as a window."""
    names, blocks = {name for name in fields if _WINDOW.fullmatch(name) and _numbers(fields[name])}, ropes(fields)
    if any(rope["rope_type"] == "dynamic" for rope in blocks):
        names.add("max_position_embeddings")
    if long := [rope for rope in blocks if rope["rope_type"] == "longrope"]:
        names |= {"original_max_position_embeddings"} & fields.keys()
        yield from ((rope, "original_max_position_embeddings") for rope in long)
    yield from ((fields, name) for name in sorted(names))


def _per_layer(fields: Fields, layers_key: str) -> dict[str, list[Any]]:
    lists = {name: value for name, value in fields.items() if isinstance(value, list) and "token" not in name}
    return {name: value for name, value in lists.items() if len(value) == fields[layers_key]}


def _numbers(value: object) -> list[Any]:
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) in (int, float)]
