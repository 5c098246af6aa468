"""Cutting a run down to what one process can check, while keeping what makes its layout and its model hard."""

import copy
import math
from typing import Any

import numpy as np
from torch import Tensor

from ds_tp.config import Config, ModelConfig
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.errors import UserError
from ds_tp.hf.config import meta_model
from ds_tp.hf.fields import Fields, HfConfig, dropout_rates
from ds_tp.hf.overrides import ROPE, ROPE_SPELLINGS, derived_fields, overridable_fields
from ds_tp.models.measure import shape_of
from ds_tp.models.recurrence import torch_form
from ds_tp.models.spec import find_layers
from ds_tp.models.trainable import select_trained
from ds_tp.probe.shrink import probed_config, with_low_caps, with_short_thresholds
from ds_tp.probe.trial import layers_of_every_kind, undisturbed
from ds_tp.sharding.placement import Box
from ds_tp.sharding.source import TensorSource

_MOST_LOGITS = 2**27  # the reference holds those of a full document, in fp64


def shrink(config: Config, hf_config: HfConfig, most_parameters: float) -> tuple[Config, list[str]]:
    """Return a resolved config for the check, and notes on what changed. Heads, vocabulary and layout stay."""
    shape, text, changes, notes = shape_of(hf_config), hf_config.get_text_config(), dict[str, Any](), []
    stored = hf_config.to_dict()
    all_fields, is_large = stored, shape.parameters > most_parameters
    chunks = config.parallelism.pp * config.parallelism.chunks_per_rank
    if is_large:
        all_fields = _shrunk(hf_config, chunks, config.parallelism.ep)
        shrunk = type(hf_config).from_dict(copy.deepcopy(all_fields))
        small = shrunk.get_text_config()
        changes["model.init"] = "random"
        notes.append(
            f"{shape.parameters:,} parameters are too many for one process, so the model is shrunk to "
            f"{small.num_hidden_layers} layers of width {small.hidden_size}, with random weights. "
            "Its head counts and the layout are kept."
        )
        if not _selection_survives(config.model, hf_config, shrunk):
            changes |= {
                "model.freeze": None,
                "model.adapter": None,
                "model.lora": {} if config.model.has_lora else None,
            }
            notes.append("The run picks what trains among layers that are gone, so in the check every layer trains.")

    seq_len = config.data.seq_len
    length = min(seq_len, _MOST_LOGITS // shape.vocab)
    if length < seq_len:
        changes["data.seq_len"] = length
        changes["data.overlong"] = "split"
        notes.append(f"Samples are cut to {length} tokens, so that the reference's logits fit.")

    block = next((name for name in stored if getattr(hf_config, name, None) is text), None)
    names = overridable_fields(type(text))
    fields = {name: value for name, value in (all_fields[block] if block else all_fields).items() if name in names}
    lowered = with_short_thresholds(fields, seq_len, long_document(length))
    if is_large or config.model.init == "random":
        lowered = with_low_caps(lowered, text.attribute_map.get("hidden_size", "hidden_size"))
    for name in (name for name in fields if lowered[name] != fields[name]):
        notes.append(f"{name} is lowered from {fields[name]} to {lowered[name]}, so that it affects the check.")
    if rates := dropout_rates(lowered):
        notes.append(f"The check runs without dropout ({', '.join(rates)}): one process would draw other masks.")
    lowered |= dict.fromkeys(rates, 0.0)
    if changed := _changed(hf_config, all_fields | ({block: all_fields[block] | lowered} if block else lowered)):
        changes["model.overrides"] = _merged(config.model.overrides, changed)

    micro_batches = chunks + 1  # with fewer, a pipeline would never reuse a buffer
    if config.accumulation_steps > micro_batches:
        changes["deepspeed.gradient_accumulation_steps"] = micro_batches
        changes["deepspeed.train_batch_size"] = config.batch_size // config.accumulation_steps * micro_batches
        notes.append(f"A step has {micro_batches} micro-batches, not {config.accumulation_steps}.")
    if config.model.has_lora:
        notes.append("The check uses random adapters, without their dropout: new ones would add nothing to the loss.")
    if config.precision != "fp32":
        notes.append(f"The check runs in fp32: {config.precision}'s rounding would hide a small fault.")
    return config.updated(changes), notes


def _shrunk(hf_config: HfConfig, chunks: int, ep: int) -> Fields:
    """The probe's tiny config with the real vocabulary, and with a layer for every pipeline chunk and of every kind."""
    model = meta_model(hf_config)
    with undisturbed(), torch_form(model):
        layers = max(chunks, layers_of_every_kind(model))
        tiny = probed_config(type(model), hf_config, layers, for_real_data=True, ep=ep)
    text = tiny.get_text_config()
    if hasattr(text, "initializer_range"):
        # Activations of size 1 make attention uneven, and take the MLP's activation out of its linear range.
        text.initializer_range = text.hidden_size**-0.5
    return tiny.to_dict()


def _selection_survives(settings: ModelConfig, large: HfConfig, small: HfConfig) -> bool:
    """Whether `model.freeze` and the adapter's targets, which may name layers by number, suit the small model too."""
    if not (settings.has_lora or settings.freeze):
        return True

    def trains_a_layer(hf_config: HfConfig) -> bool:
        select_trained(model := meta_model(hf_config), settings)
        return any(parameter.requires_grad for parameter in find_layers(model).parameters())

    expected = trains_a_layer(large)  # this raises if the run's selection is itself wrong
    try:
        return trains_a_layer(small) == expected
    except UserError:
        return False


def _changed(hf_config: HfConfig, new: Fields) -> Fields:
    """The fields that differ, leaving out those that a config.json holds only for tools other than transformers.

    A nested config is compared field by field, as overrides are merged into it.
    """
    old, kind = hf_config.to_dict(), type(hf_config)
    names = old.keys() & (overridable_fields(kind) | derived_fields(kind))
    return {
        name: _changed(getattr(hf_config, name), value)
        if isinstance(value, dict) and "model_type" in value
        else _replacing(old[name], value)
        for name, value in new.items()
        if name in names and value != old[name]
    }


def _replacing(old: Any, new: Any) -> Any:
    """The override that turns `old` into `new`: a mapping needs a null for each key that it loses."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return dict.fromkeys(old) | {name: _replacing(old.get(name), value) for name, value in new.items()}


def _merged(overrides: Fields, changed: Fields) -> Fields:
    if ROPE in changed:  # which holds what its older spellings set
        overrides = {name: value for name, value in overrides.items() if name not in ROPE_SPELLINGS}
    nested = [name for name in changed if isinstance(changed[name], dict) and isinstance(overrides.get(name), dict)]
    return overrides | changed | {name: _merged(overrides[name], changed[name]) for name in nested}


class SlowDecay:
    """Random weights in which a recurrence's state lasts for about `tokens` tokens.

    As initialised it is gone within a few, so a state that was lost between ranks would hardly change the result.
    """

    def __init__(self, random_weights: TensorSource, tokens: int) -> None:
        self._weights, self._log_rate = random_weights, -math.log(tokens)

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        values = self._weights.read(name, shape, box)
        return self._log_rate + values.sin() if name.endswith("A_log") else values  # the heads still differ


def long_document(seq_len: int) -> int:
    """The length of the longer document in `hard_sample`. It crosses both borders between the ranks of cp 2."""
    return seq_len - seq_len // 5


def hard_sample(seq_len: int, vocab_size: int) -> dict[str, np.ndarray]:
    """A synthetic sample with all that a check needs, which a run's first samples may lack.

    It is a short document that starts with masked labels, then a long one. The tokens come from every vocabulary shard.
    """
    short = seq_len - long_document(seq_len)
    input_ids = np.random.default_rng(0).integers(vocab_size, size=seq_len)
    return {
        "input_ids": input_ids,
        "labels": np.where(np.arange(seq_len) < short // 2, IGNORE_INDEX, input_ids),
        "position_ids": np.concatenate([np.arange(short), np.arange(seq_len - short)]),
    }
