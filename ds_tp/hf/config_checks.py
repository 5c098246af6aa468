"""What can be wrong with a transformers config. Each problem is a sentence that names its key."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ds_tp.errors import UserError
from ds_tp.hf.fields import HfConfig, ropes
from ds_tp.sharding.shape import ModelShape

# The most that each size may be: far beyond any real model, but short of what would hang the checks themselves.
_SIZES = {
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 2**24),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"), 2**16),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 2**16),
    **dict.fromkeys(("max_position_embeddings", "no_rope_layer_interval"), 2**63),
}
_MAY_BE_ZERO = ("num_experts", "num_local_experts", "n_routed_experts")
_POSITIVE = ("query_pre_attn_scalar", "final_logit_softcapping", "attn_logit_softcapping")
_POSITIVE_IN_ROPE = ("rope_theta", "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor")
_ACTIVATIONS = ("hidden_act", "hidden_activation", "activation_function")
_SEES_AHEAD = "so a token would see those after it"


def size_problems(fields: Mapping[str, Any], aliases: Mapping[str, str] | None = None) -> Iterator[str]:
    """Yield the sizes that are out of range. `aliases` maps the usual field names to this config's."""
    for usual, most in _SIZES.items():
        least = int(usual not in _MAY_BE_ZERO)
        for name in dict.fromkeys((usual, (aliases or {}).get(usual, usual))):
            size = fields.get(name)
            sizes = size if isinstance(size, list) and usual == "intermediate_size" else [size]  # one per layer
            if size is not None and not all(type(each) is int and least <= each <= most for each in sizes):
                yield f"{name} is {size!r}; it should be a whole number from {least} to {most:,}."
    layers, ropes = fields.get("num_hidden_layers"), fields.get("no_rope_layers")
    is_unset = ropes == [] and fields.get("model_type") == "llama4_text"
    if isinstance(layers, int) and isinstance(ropes, list) and len(ropes) < layers and not is_unset:
        yield f"no_rope_layers has {len(ropes)} entries, but num_hidden_layers is {layers}."


def ropes_of(hf_config: HfConfig) -> list[dict[str, Any]]:
    """The rotary settings: none, one, or one per layer type."""
    return ropes(vars(hf_config))


def unsupported_settings(hf_config: HfConfig) -> Iterator[tuple[str, str, str]]:
    """Yield each key whose value cannot be trained, with the reason and a value that can be."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    fields = vars(hf_config)
    for name in ("layerdrop", "decoder_layerdrop"):
        if fields.get(name):
            yield name, f"it is {fields[name]}, and ranks would skip different layers", "0.0"
    if fields.get("is_encoder_decoder"):
        yield "is_encoder_decoder", "only a decoder can be trained, without its encoder", "false"
    is_bert_like = hf_config.model_type in (*MODEL_FOR_MASKED_LM_MAPPING_NAMES, "bert-generation")
    for name in ("is_causal", *(("is_decoder", "causal") if is_bert_like else ())):
        if fields.get(name) is False:
            yield name, f"it is false, {_SEES_AHEAD}", "true"
    if (both_ways := fields.get("use_bidirectional_attention")) in (True, "all"):
        yield "use_bidirectional_attention", f"it is {both_ways}, {_SEES_AHEAD}", "null"
    if fields.get("attn_type") == "bi":
        yield "attn_type", f"it is 'bi', {_SEES_AHEAD}", "uni"


def absurd_values(text_config: HfConfig) -> Iterator[str]:
    """Yield the values with which transformers would build a model, and then fail or compute nonsense."""
    fields = vars(text_config)
    for rope in ropes_of(text_config):
        yield from _not_positive(rope, _POSITIVE_IN_ROPE)
    yield from _not_positive(fields, _POSITIVE)
    for name, value in fields.items():
        if isinstance(value, int | float):
            if name.endswith(("_eps", "_epsilon", "initializer_range")) and value < 0:
                yield f"{name} is {value}; it should not be negative."
            if name.endswith(("dropout", "dropout_prob", "pdrop")) and not 0 <= value <= 1:
                yield f"{name} is {value}; it should be from 0 to 1."
    window, kinds = fields.get("sliding_window"), fields.get("layer_types") or ["sliding_attention"]
    if isinstance(window, int) and window < 1 and "sliding_attention" in kinds:
        yield f"sliding_window is {window}; it should be at least 1."
    heads, kv_heads = fields.get("num_attention_heads"), fields.get("num_key_value_heads")
    if isinstance(heads, int) and isinstance(kv_heads, int) and heads % kv_heads:
        yield f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})."


def build_problems(text_config: HfConfig) -> Iterator[str]:
    """Yield the values with which most models cannot be built, though some models never read them."""
    from transformers.activations import ACT2FN

    fields = vars(text_config)
    for name in _ACTIVATIONS:
        if isinstance(fields.get(name), str) and fields[name] not in ACT2FN:
            yield f"{name} is {fields[name]!r}; transformers has {', '.join(ACT2FN)}."
    pad, vocab = fields.get("pad_token_id"), fields.get("vocab_size")
    if isinstance(pad, int) and vocab and not -vocab <= pad < vocab:
        yield f"pad_token_id is {pad}, outside the vocabulary of {vocab}."


def check_length(seq_len: int, hf_config: HfConfig, shape: ModelShape) -> list[str]:
    """Refuse a length that the model cannot take, and return a warning for one beyond what it was made for."""
    text = hf_config.get_text_config(decoder=True)
    if shape.positions and seq_len > shape.positions:
        key = text.attribute_map.get("max_position_embeddings", "max_position_embeddings")
        raise UserError(f"data.seq_len is {seq_len}, but the model has only {shape.positions} positions ({key}).")
    most = getattr(text, "max_position_embeddings", None)
    if not most or not 0 < most < seq_len:
        return []
    beyond = f"data.seq_len is {seq_len}, beyond the model's max_position_embeddings of {most}"
    if any(rope.get("rope_type") == "dynamic" for rope in ropes_of(text)):
        raise UserError(
            f"{beyond}, where dynamic rope depends on what else a rank has seen. "
            "Lower data.seq_len, or override rope_parameters with a fixed scaling such as yarn."
        )
    return [f"{beyond}."]


def _not_positive(fields: Mapping[str, Any], names: Iterable[str]) -> Iterator[str]:
    for name in names:
        value = fields.get(name)
        if value is not None and not (isinstance(value, int | float) and value > 0):
            yield f"{name} is {value!r}; it should be a number above 0."
