"""A tiny random model of any causal type that transformers has."""

import json
from contextlib import suppress
from functools import cache

import torch
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ds_tp.hf.config import build_model, model_class_of
from ds_tp.probe import shrink
from ds_tp.probe.trial import randomized, undisturbed

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
TOKENS = shrink.ORDINARY_TOKENS


def _alternating(field, *kinds):
    return {"num_hidden_layers": 2, field: list(kinds)}


_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 8}
_INDEXER |= {"indexer_compress_ratio": 2}
# Where the config class's defaults make no model, or leave out what sets the type apart.
_SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "deepseek_v4": {"num_attention_heads": 8, "o_groups": 4},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "flex_olmo": {"num_experts": 8},
    "granitemoehybrid": _alternating("layer_types", "linear_attention", "full_attention"),
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8, "moe_topk": 2},
    "lfm2": _alternating("layer_types", "conv", "full_attention"),
    "lfm2_moe": _alternating("layer_types", "conv", "full_attention") | {"num_dense_layers": 1},
    "minimax_m3_vl_text": _alternating("layer_types", "full_attention", "indexed_attention")
    | {"mlp_layer_types": ["dense", "sparse"], "index_n_heads": 2},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 48},
    "phi3": {"sliding_window": 2047},
    "phimoe": {"sliding_window": 2047},
    "qwen4_exp_text": _INDEXER,
    "qwen4_exp": {"text_config": _INDEXER},
    "starcoder2": {"sliding_window": 4096},
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
}
# The families whose recurrent mixers are split, each with enough heads for several ranks.
_MIXED = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_FOUR_KEY_HEADS = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
RECURRENT = {
    "qwen3_5_text": _MIXED | _FOUR_KEY_HEADS,
    "qwen3_next": _MIXED | _FOUR_KEY_HEADS,
    "kimi_linear": {"linear_num_heads": 4},
    "nemotron_h": {"mamba_num_heads": 8, "n_groups": 4},
    "granitemoehybrid": {},  # one group
    "falcon_h1": {"mamba_rms_norm": True},
    "lfm2": {},
}


def zoo_config(model_type, **settings):
    return _config(model_type, json.dumps(settings))


@cache
def _config(model_type, settings):
    config_class = CONFIG_MAPPING[model_type]
    decoder = {"is_decoder": True} if "is_decoder" in config_class.__dataclass_fields__ else {}
    decoder |= {"is_encoder_decoder": False} if "is_encoder_decoder" in config_class.__dataclass_fields__ else {}
    fields = decoder | _SETTINGS.get(model_type, {}) | json.loads(settings)
    with undisturbed():
        real = config_class(**fields)
        with suppress(Exception):  # Four heads are quicker, where the other sizes allow them.
            narrow = config_class(**_with_four_heads(real) | fields)
            return shrink.tiny_config(model_class_of(narrow), narrow)
        return shrink.tiny_config(model_class_of(real), real)


def _with_four_heads(real):
    heads = real.num_attention_heads
    sizes = {"num_attention_heads": 4, "hidden_size": max(512, real.hidden_size // heads * 4)}
    if kv_heads := getattr(real, "num_key_value_heads", None):
        sizes["num_key_value_heads"] = 4 if kv_heads == heads else min(kv_heads, 2)
    return {real.attribute_map.get(name, name): size for name, size in sizes.items()}


def zoo_model(model_type, *, attention="eager", seed=1, **settings):
    """`settings` are fields of the full-size config. Only eager attention applies soft caps and sinks."""
    return model_of(zoo_config(model_type, **settings), attention, seed)


def model_of(hf_config, attention="eager", seed=1):
    torch.manual_seed(seed)
    return randomized(build_model(hf_config, attn_implementation=attention)).train()
