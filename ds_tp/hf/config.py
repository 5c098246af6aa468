"""Reading a model's transformers config, and what follows from it: the model's class, and whether it is tested."""

import importlib
import json
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any

from ds_tp import hub
from ds_tp.config import ModelConfig
from ds_tp.config.suggestions import misspelt
from ds_tp.errors import UserError
from ds_tp.hf.config_checks import absurd_values, build_problems, ropes_of, size_problems, unsupported_settings
from ds_tp.hf.fields import TESTED_TYPES, HfConfig
from ds_tp.hf.hub_kernels import without_hub_kernels
from ds_tp.hf.overrides import block_class, declared_fields, merged, with_overrides
from ds_tp.hf.quantization import Quantization, quantization_in, without_quantization

# Left out are `dynamic` and `longrope`, whose frequencies depend on what else is in the micro-batch.
_TESTED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_INERT_FIELDS = frozenset({"use_cache", "initializer_range", "bos_token_id", "eos_token_id", "pretraining_tp"})
# A config.json may name a hub kernel for these. We choose them ourselves.
_NO_KERNEL_NAMED = {"attn_implementation": None, "experts_implementation": None}


def read_hf_config(model: ModelConfig) -> HfConfig:
    """The transformers config that a run's `model` section describes, checked."""
    import_plugins(model.plugins)
    if not (stored := _stored_fields(model)) and model.name_or_path is not None:
        raise UserError(f"model.name_or_path: {model.name_or_path!r} has no config.json.")
    read_quantization(model)  # for its refusals
    if stored.get("model_type") == "mistral" and "layer_types" in stored:
        stored["model_type"] = "ministral"  # as transformers' AutoConfig reads it
    fields = with_overrides(_config_class(stored | model.overrides), stored, model.overrides)
    return hf_config_from(without_quantization(fields))


def read_quantization(model: ModelConfig) -> Quantization | None:
    """How the source's weights are quantised, if they are. The config from `read_hf_config` does not say."""
    quantization = quantization_in(merged(_stored_fields(model), model.overrides))
    if model.quantize and quantization and quantization.scheme != model.quantize:
        raise UserError(
            f"model.quantize is {model.quantize}, but the model is quantised already, as {quantization.scheme}. "
            "Remove model.quantize: with LoRA, its weights stay packed as they are."
        )
    return quantization


def _stored_fields(model: ModelConfig) -> dict[str, Any]:
    from transformers import PreTrainedConfig

    if model.name_or_path is None:
        return {}
    try:
        return PreTrainedConfig.get_config_dict(hub.config_folder(model.name_or_path))[0]
    except UserError as error:
        raise UserError(f"model.name_or_path: {error}") from error
    except (OSError, ValueError) as error:
        raise UserError(f"model.name_or_path: {model.name_or_path!r} cannot be read: {error}") from error


def hf_config_from(fields: Mapping[str, Any]) -> HfConfig:
    config_class = _config_class(fields)
    invalid = f"The model's config is not a valid {fields['model_type']} config"
    if problems := list(_size_problems(config_class, fields)):  # first, since transformers divides by them
        raise UserError("\n  ".join([f"{invalid}. model.overrides can set these:", *problems]))
    try:
        hf_config = config_class.from_dict(deepcopy(dict(fields)), **_NO_KERNEL_NAMED)
    except Exception as error:  # transformers' validators raise many kinds
        raise UserError(f"{invalid}: {_by_key(error)}") from error
    check_hf_config(hf_config)
    return hf_config


def read_generation_settings(model: ModelConfig) -> dict[str, Any] | None:
    """The model's generation_config.json, if it has one."""
    file = hub.generation_config(model.name_or_path) if model.name_or_path else None
    return json.loads(file.read_bytes()) if file else None


def import_plugins(modules: Iterable[str]) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UserError(f"model.plugins: {module!r} cannot be imported: {error}") from error


def check_hf_config(hf_config: HfConfig) -> None:
    """Refuse what cannot be trained at any tier."""
    model_class_of(hf_config)
    if getattr(hf_config, "quantization_config", None):
        raise UserError(
            "This model was built with a quantization_config, and a quantiser's layers cannot be sharded. Open it "
            "with ds_tp.open_model, or for a trainer with ds_tp.from_pretrained. They read fp8, mxfp4 and nf4."
        )
    if problems := list(_problems(hf_config)):
        raise UserError("The model's config cannot be honoured:\n" + "\n".join(f"  {line}" for line in problems))


def is_tested(hf_config: HfConfig) -> bool:
    """Whether the test suite covers the model's type and everything in its config."""
    if (coverage := TESTED_TYPES.get(hf_config.model_type)) is None or hf_config.is_heterogeneous:
        return False
    ropes = ropes_of(hf_config)
    return (
        not coverage.exceeded_by(vars(hf_config))
        and declared_fields(type(hf_config)) <= {*coverage.fields, *coverage.fixed}
        and set(getattr(hf_config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        and bool(ropes)
        and all(rope["rope_type"] in _TESTED_ROPE_TYPES and rope.get("partial_rotary_factor", 1) == 1 for rope in ropes)
    )


def model_class_of(hf_config: HfConfig) -> Any:
    """The model's class. For a multimodal config it includes the towers, so that an export can include them."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    kind = type(hf_config)
    if kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not hf_config.is_encoder_decoder:
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]
    if kind in MODEL_FOR_CAUSAL_LM_MAPPING:
        return MODEL_FOR_CAUSAL_LM_MAPPING[kind]
    what = "an encoder-decoder" if hf_config.is_encoder_decoder else "not a causal language model"
    raise UserError(f"The model type {hf_config.model_type!r} is {what}. ds_tp trains causal language models only.")


def build_model(hf_config: HfConfig, **options: Any) -> Any:
    """Build the model as `from_config` does, in fp32 and on the current device, with a copy of the config."""
    with without_hub_kernels():
        return model_class_of(hf_config)._from_config(deepcopy(hf_config), **{"dtype": "float32", **options})


def meta_model(hf_config: HfConfig, **options: Any) -> Any:
    """The model with names and shapes, but no values."""
    import torch

    with torch.device("meta"):
        return build_model(hf_config, attn_implementation="eager", **options)


def computed_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a config that decide what the model computes."""
    if (coverage := TESTED_TYPES.get(fields["model_type"])) is None:
        return _declared_values(_config_class(fields), fields)
    names = {"model_type", *coverage.fields, *coverage.exceeded_by(fields)}
    return {name: fields.get(name) for name in sorted(names - _INERT_FIELDS)}


def _declared_values(config_class: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    names = {"model_type", "head_dim", *declared_fields(config_class), *config_class.attribute_map.values()}
    values = {name: fields[name] for name in sorted(names - _INERT_FIELDS) if name in fields}
    return values | {name: _declared_values(kind, block) for name, kind, block in _blocks(config_class, fields)}


def _blocks(config_class: Any, fields: Mapping[str, Any]) -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
    for name in config_class.sub_configs_defaults:
        if isinstance(block := fields.get(name), Mapping) and (kind := block_class(config_class, name, block)):
            yield name, kind, block


def _config_class(fields: Mapping[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    model_type = fields.get("model_type")
    if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
        return CONFIG_MAPPING[model_type]
    if model_type is None:
        raise UserError("The model's config has no model_type. Set model.overrides.model_type.")
    if "auto_map" in fields:
        why = "Its config points to code on the hub (auto_map), which ds_tp never runs. "
    else:
        why = f"Did you mean {meant}? " if (meant := misspelt(str(model_type), list(CONFIG_MAPPING.keys()))) else ""
    raise UserError(
        f"transformers has no model type {model_type!r}. {why}"
        "To add one, register it with AutoConfig and AutoModelForCausalLM in a module that model.plugins lists."
    )


def _size_problems(config_class: Any, fields: Mapping[str, Any]) -> Iterator[str]:
    yield from size_problems(fields, config_class.attribute_map)
    for name, kind, block in _blocks(config_class, fields):
        yield from (f"{name}.{problem}" for problem in _size_problems(kind, block))


def _problems(hf_config: HfConfig) -> Iterator[str]:
    blocks = {f"{name}.": getattr(hf_config, name) for name in hf_config.sub_configs}
    text = hf_config.get_text_config(decoder=True)
    parts = {"": hf_config} | {prefix: block for prefix, block in blocks.items() if block is text}
    for prefix, part in parts.items():
        for name, why, value in unsupported_settings(part):
            yield f"{prefix}{name}: {why}. Set model.overrides.{prefix}{name}={value}."
    prefix = list(parts)[-1]
    yield from (prefix + problem for problem in absurd_values(text))
    if hf_config.model_type in TESTED_TYPES:
        yield from build_problems(text)
        yield from _head_problems(hf_config)
    if not is_tested(hf_config):
        try:
            meta_model(hf_config)
        except Exception as error:  # a model's constructor may raise anything
            known = [prefix + problem for problem in build_problems(text)]
            yield from known or [f"transformers cannot build it: {type(error).__name__}: {_by_key(error)}"]


def _head_problems(hf_config: HfConfig) -> Iterator[str]:
    hidden, heads = hf_config.hidden_size, hf_config.num_attention_heads
    if not (head_dim := getattr(hf_config, "head_dim", None) or hidden // heads):
        yield f"hidden_size ({hidden}) is less than num_attention_heads ({heads})."
    if head_dim % 2:
        yield f"head_dim is {head_dim}; rotary positions need an even one."


def _by_key(error: Exception) -> str:
    reason = str(error).replace("The hidden size", "hidden_size")
    return reason.replace("the number of attention heads", "num_attention_heads")
