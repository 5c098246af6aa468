"""The sizes of any transformers model, measured on a copy with no weights."""

import math
from typing import Any

from torch import nn

from ds_tp.hf.config import meta_model
from ds_tp.hf.fields import HfConfig
from ds_tp.hf.moe import is_expert_stack
from ds_tp.models.blocks.recurrent import Recurrent
from ds_tp.models.spec import find_layers
from ds_tp.sharding.shape import ModelShape

_WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv", "recurrent", "mlp", "moe")
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def shape_of(hf_config: HfConfig) -> ModelShape:
    model = meta_model(hf_config)
    text = model.config.get_text_config(decoder=True)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = find_layers(model)
    first = _first_layer(model.config)
    hidden = _size(first, "hidden_size") or embedding.weight.shape[1]
    heads = _size(first, "decoder_attention_heads", "num_attention_heads")
    kinds = getattr(text, "layer_types", None) or [None] * len(layers)
    window = _size(first, "sliding_window") or None
    stacks = [
        len(each) for owner in layers.modules() for each in owner.parameters(False) if is_expert_stack(owner, each)
    ]
    mixers = filter(None, (Recurrent.match(module, 1, 0) for module in layers.modules()))
    chunk = _size(first, "attention_chunk_size")
    return ModelShape(
        hidden=hidden,
        layers=len(layers),
        heads=heads,
        kv_heads=_size(first, "num_key_value_heads") or heads,
        head_dim=heads and (_size(first, "qk_head_dim", "head_dim") or hidden // heads),
        mlp=_size(first, "intermediate_size"),
        vocab=_size(text, "vocab_size") or len(embedding.weight),
        tied=getattr(head, "weight", None) is embedding.weight,
        windows=tuple(
            window if kind in (None, "sliding_attention") else None for kind in kinds if kind not in _WITHOUT_ATTENTION
        ),
        chunks=tuple(chunk for kind in kinds if kind == "chunked_attention" and chunk),
        scans=tuple(filter(None, (mixer.scan_shape() for mixer in mixers))),
        experts=math.gcd(*stacks),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        active_weights=active_weights(layers, model.config),
        positions=_positions(model.get_decoder(), _size(text, "max_position_embeddings", "max_target_positions")),
    )


def _first_layer(hf_config: HfConfig) -> HfConfig:
    text = hf_config.get_text_config(decoder=True)
    return text.per_layer_config[0] if text.is_heterogeneous else text


def _size(hf_config: Any, *names: str) -> int:
    """The first of these fields that is a size, or 0."""
    return next((size for name in names if type(size := getattr(hf_config, name, None)) is int and size > 0), 0)


def active_weights(layers: nn.Module, hf_config: HfConfig) -> int:
    """Elements of the matrices by which one token is multiplied."""
    total, experts_per_token = 0, _size(_first_layer(hf_config), *_EXPERTS_PER_TOKEN)
    for module in layers.modules():
        for weight in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            if is_expert_stack(module, weight) and experts_per_token:
                total += weight[0].numel() * experts_per_token
            elif weight.ndim > 1:
                total += weight.numel()
    return total


def _positions(decoder: nn.Module, most: int) -> int | None:
    """`most`, if the decoder looks positions up in a table of that length. Some tables start with two spare rows."""
    tables = (*decoder.named_parameters(), *decoder.named_buffers())
    lengths = (len(table) for name, table in tables if table.ndim == 2 and ("pos" in name or "wpe" in name))
    return most if most and any(most <= length <= most + 2 for length in lengths) else None
