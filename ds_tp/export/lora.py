"""Exporting a LoRA checkpoint, as an adapter that peft loads or merged into the weights of a full model."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from safetensors.torch import save_file

from ds_tp import hub
from ds_tp.checkpoint.lora import check_same_base, fingerprint
from ds_tp.checkpoint.manifest import Manifest
from ds_tp.checkpoint.provenance import Origin
from ds_tp.checkpoint.reading import stored_tensors
from ds_tp.config import ModelConfig
from ds_tp.errors import UserError
from ds_tp.export.config_json import differing_fields, write_json
from ds_tp.hf.config import meta_model
from ds_tp.hf.quantization import quantization_in
from ds_tp.hf.quantized_weights import packings_of
from ds_tp.models.lora.peft_model import CONFIG_FILE
from ds_tp.models.lora.record import Lora, to_peft
from ds_tp.models.lora.sources import WEIGHTS_FILE, MergedWeights, TrainedWeights
from ds_tp.models.lora.text_names import renamed_key, renamed_options, text_names
from ds_tp.models.weights import rounded_weights, unrounded_weights
from ds_tp.sharding.placement import Box
from ds_tp.sharding.source import TensorSource, read_full

BASE_CONFIG = "base_config"  # the folder, in an adapter's, with the config that its base model needs


def write_adapter(
    directory: Path, manifest: Manifest, lora: Lora, origin: Origin, folder: Path, dtype: torch.dtype
) -> None:
    stored = stored_tensors(directory, manifest)
    tensors = {
        lora.peft_key(name): to_peft(name, read_full(stored, name, shape)).to(dtype).contiguous()
        for name, shape in lora.shapes.items()
    }
    tensors |= {lora.peft_key(second): tensors[lora.peft_key(first)].clone() for second, first in lora.ties.items()}
    options = lora.as_published().peft_config
    if names := text_names(meta_model(origin.hf_config)):  # The multimodal and text classes use other names.
        twins = {renamed_key(key, names.to_text): tensor for key, tensor in tensors.items()}
        tensors |= {key: tensor.clone() for key, tensor in twins.items() if key and key not in tensors}
        options = renamed_options(lora.as_published(), [str, names.to_text])
    save_file(tensors, folder / WEIGHTS_FILE, {"format": "pt"})
    base = origin.source and hub.absolute_name(origin.source)
    write_json(folder / CONFIG_FILE, options | {"inference_mode": True, "base_model_name_or_path": base})
    (folder / WEIGHTS_FILE).chmod((folder / CONFIG_FILE).stat().st_mode)  # safetensors ignores the umask


def quantizing_advice(lora: Lora, origin: Origin) -> str | None:
    """Say how to quantise the adapter's base model, if the run did so as it loaded it."""
    if not lora.packed or origin.is_from_scratch or quantization_in(origin.source_config):
        return None
    return (
        "The adapter was trained over the base model in NF4. For the same weights, load that with "
        "quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type='nf4')."
    )


def base_advice(origin: Origin, target: Path) -> str | None:
    """Say how to load the adapter's base model, if a plain `from_pretrained` of the source would give another."""
    if origin.is_from_scratch or origin.source is None:
        return "The adapter's base model is not in any folder that the run names. --merge exports the full model."
    if not (changed := _changed_settings(origin, origin.source)):
        return None
    grown = ", ignore_mismatched_sizes=True" * any(name.endswith("vocab_size") for name in changed)
    return (
        f"The run changed {', '.join(changed)} of {origin.source}, which an adapter cannot do. Load the base model "
        f"with config=AutoConfig.from_pretrained({str(target / BASE_CONFIG)!r}){grown}, or export with --merge."
    )


def _changed_settings(origin: Origin, source: str) -> list[str]:
    from transformers import AutoConfig

    if folder := hub.local_folder(source):
        with suppress(Exception):  # it may be valid only with the run's overrides; validators raise many kinds
            return differing_fields(AutoConfig.from_pretrained(folder, trust_remote_code=False), origin.hf_config)
    return sorted(origin.overrides or ())


def merged_model(
    directory: Path, manifest: Manifest, lora: Lora, origin: Origin, *, check: bool = True
) -> tuple[Origin, TensorSource]:
    """Return the merged model's origin and weights. `check` reads the full base model to verify its fingerprint."""
    base, hf_config = _base(directory, manifest, lora, origin), deepcopy(origin.hf_config)
    if lora.unties:
        hf_config.tie_word_embeddings = hf_config.get_text_config(decoder=True).tie_word_embeddings = False
    if check:
        model = origin.meta_model()
        # Trained rows leave the base model tied, and a saved copy of either end does not.
        if lora.saved.keys() & set(chain(*model.all_tied_weights_keys.items())):
            model = meta_model(hf_config)
        frozen = {name: tuple(each.shape) for name, each in model.named_parameters()}
        frozen |= {name: each.packed_shape for name, each in packings_of(base).items() if name in lora.packed}
        boxes = ((name, shape, Box.full(shape)) for name, shape in frozen.items() if name not in lora.saved)
        now = fingerprint((name, box, base.read(name, shape, box)) for name, shape, box in boxes)
        check_same_base(manifest.base_fingerprint or {}, now, directory, lora.base)
    trained = TrainedWeights(base, stored_tensors(directory, manifest), lora, manifest.buffers or ())
    return replace(origin, hf_config=hf_config), MergedWeights(trained, lora)


def _base(directory: Path, manifest: Manifest, lora: Lora, origin: Origin) -> TensorSource:
    if origin.overrides is None:  # saved by a custom training loop
        if origin.source is None:
            raise UserError(f"{directory} holds an adapter, and does not say for which model. Name it with --model.")
        settings, seed = ModelConfig(name_or_path=origin.source), 0
    else:
        config = manifest.metadata["config"]
        settings = ModelConfig(name_or_path=origin.source, init=config["model"]["init"], overrides=origin.overrides)
        seed = config["train"]["seed"]
    weights = unrounded_weights(settings, origin.hf_config, seed)
    return rounded_weights(weights, settings, origin.hf_config, only=lora.packed) if lora.packed else weights
