"""The config fields that many model types share, and the types whose fields the test suite covers."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

HfConfig = Any
"""A transformers `PreTrainedConfig`."""
Fields = dict[str, Any]
"""What its `to_dict` gives."""

# The dropout of a classification head has no effect in a language model.
_DROPOUT = re.compile(r"(?!summary_|classif)\w*(dropout|pdrop|drop_rate|drop_path|jitter)\w*")
_BASIC_FIELDS = frozenset(
    {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "tie_word_embeddings"}
    | {"num_attention_heads", "num_key_value_heads", "head_dim", "rope_parameters", "max_position_embeddings"}
    | {"hidden_act", "rms_norm_eps", "initializer_range", "pad_token_id", "bos_token_id", "eos_token_id", "use_cache"}
)
_FIXED_FIELDS = {"attention_dropout": 0.0, "is_causal": True, "quantization_config": None}
_QWEN_WINDOWS = ("use_sliding_window", "sliding_window", "max_window_layers", "layer_types")


def ropes(fields: Mapping[str, Any]) -> list[Fields]:
    """The blocks of rotary parameters: one, or one per layer type."""
    given = fields.get("rope_parameters") or {}
    return [given] if "rope_type" in given else [rope for rope in given.values() if isinstance(rope, dict)]


def dropout_rates(fields: Fields) -> dict[str, float]:
    """The dropout rates that are above 0, by field."""
    return {name: rate for name, rate in fields.items() if _DROPOUT.fullmatch(name) and type(rate) is float and rate}


class Coverage(NamedTuple):
    """Which fields of a type's config the tests cover."""

    fields: frozenset[str]  # at any value
    fixed: Mapping[str, Any]  # at this value only

    def exceeded_by(self, values: Mapping[str, Any]) -> set[str]:
        """The fixed fields that have another value."""
        return {name for name, value in self.fixed.items() if values.get(name) not in (None, value)}


def _covering(*fields: str, **fixed: Any) -> Coverage:
    return Coverage(_BASIC_FIELDS.union(fields), _FIXED_FIELDS | fixed)


TESTED_TYPES = MappingProxyType(
    {
        # pretraining_tp only records how the model was trained; transformers does not read it.
        "llama": _covering("attention_bias", "mlp_bias", "pretraining_tp", rope_interleaved=False),
        "mistral": _covering("sliding_window"),
        "qwen2": _covering(*_QWEN_WINDOWS),
        "qwen3": _covering(*_QWEN_WINDOWS, "attention_bias"),
        "smollm3": _covering(*_QWEN_WINDOWS, "attention_bias", "mlp_bias", "no_rope_layers", "no_rope_layer_interval"),
        "gemma3_text": _covering(
            *("attention_bias", "hidden_activation", "query_pre_attn_scalar", "final_logit_softcapping"),
            *("sliding_window", "layer_types"),
            attn_logit_softcapping=None,
            use_bidirectional_attention=False,
        ),
    }
)
