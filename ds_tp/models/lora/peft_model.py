"""Reading a `PeftModel` and its options, and removing its wrappers, which would hide the model's modules."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ds_tp.errors import UserError
from ds_tp.models.blocks.split import is_transposed
from ds_tp.models.lora.adapter import Adapter
from ds_tp.models.lora.record import ROWS, Lora, Target, factor_name, from_peft

CONFIG_FILE = "adapter_config.json"
# These options act only through the layers that peft builds, which we read.
_HONOURED = {"r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"}
_HONOURED |= {"target_modules", "target_parameters", "exclude_modules", "modules_to_save"}
_HONOURED |= {"layers_to_transform", "layers_pattern", "ensure_weight_tying", "trainable_token_indices"}
_INERT = {"auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version"}
_INERT |= {"megatron_core", "qalora_group_size", "eva_config"}
# The other initialisations change the base model.
_CHOICES: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM", "SEQ_CLS"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}
STORED_ENDS = "ds_tp_stored_ends"  # an attribute of a PeftModel; see `Lora.stored_ends`
_WRAPPING = re.compile(r"\.(base_layer|token_adapter|original_module)(?![^.])|\.modules_to_save\.[^.]+")
_OF_AN_ADAPTER = re.compile(r"\.(modules_to_save|trainable_tokens_delta)\.([^.]+)")
_NOT_THE_MODEL_S = re.compile(r"\.(original_module|lora_[AB])\.")


def import_peft() -> ModuleType:
    try:
        import peft
    except ImportError as error:
        raise UserError("LoRA needs peft. In a clone of ds_tp, run: pip install '.[lora]'") from error
    return peft


def check_options(options: Mapping[str, Any], origin: str) -> None:
    unknown = {name: value for name, value in options.items() if value and name not in _HONOURED | _INERT}
    if refused := [f"{name}={value!r}" for name, value in unknown.items() if value not in _CHOICES.get(name, ())]:
        raise UserError(f"{origin} has {', '.join(refused)}, which ds_tp does not honour. Only plain LoRA trains.")


def stored_options(folder: Path) -> dict[str, Any]:
    """Read the options of a stored adapter that decide which layers peft builds."""
    try:
        options = dict(json.loads((folder / CONFIG_FILE).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"model.adapter: {folder / CONFIG_FILE} cannot be read: {error}") from error
    options.pop("task_type", None)  # it only chooses the class of peft's outermost wrapper
    check_options(options, f"model.adapter: {folder / CONFIG_FILE}")
    return {name: value for name, value in options.items() if name in _HONOURED}


def is_peft_model(model: object) -> bool:
    return "peft" in sys.modules and isinstance(model, import_peft().PeftModel)


def describe(peft_model: Any) -> Lora:
    """Describe the model's adapters. Refuses those that cannot be trained exactly, or could not be exported."""
    if len(peft_model.peft_config) > 1:
        raise UserError(
            f"The model has the adapters {list(peft_model.peft_config)}. ds_tp trains one: delete the rest."
        )
    options = json.loads(json.dumps(peft_model.active_peft_config.to_dict(), default=_plain))
    check_options(options, "The model's peft config")
    model, adapter = peft_model.get_base_model(), peft_model.active_adapter
    targets = {name: _target(model, path, wrapper, adapter) for name, path, wrapper in _wrappers(model)}
    tokens = {_plain_name(path): _tokens(model, path, each, adapter) for path, each in _token_wrappers(model)}
    first_names: dict[nn.Parameter, str] = {}
    saved, rows, ties = dict[str, list[int]](), dict[str, list[int]](), dict[str, str]()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if owned := _OF_AN_ADAPTER.search(name):
            plain = _plain_name(name)
            if (first := first_names.setdefault(parameter, plain)) == plain:
                (saved if owned[1] == "modules_to_save" else rows)[plain] = list(parameter.shape)
            elif first in saved:
                ties[plain] = first
        elif parameter.requires_grad and ".lora_" not in name:
            raise UserError(f"{name} trains, but would not be in the adapter. List its module in modules_to_save.")
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    unties = bool(model.all_tied_weights_keys and head) and _matrices(embedding) != _matrices(head)
    return Lora(options, targets, saved, unties, tokens, rows, ties, vars(peft_model).get(STORED_ENDS, []))


def parameters_of(peft_model: Any, adapter: str | None = None) -> dict[str, nn.Parameter]:
    """The parameters of the base model and of one adapter, by default the active one.

    They have their names in a parallelized model, but the adapter's tensors are still in peft's form.
    """
    model, adapter = peft_model.get_base_model(), adapter or peft_model.active_adapter
    names: dict[nn.Parameter, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owned = _OF_AN_ADAPTER.search(name)
        if not _NOT_THE_MODEL_S.search(name) and (not owned or owned[2] == adapter):
            names.setdefault(parameter, _plain_name(name))
    for name, _, wrapper in _wrappers(model):
        if adapter in wrapper.lora_A:  # an embedding's factors lie elsewhere, and `describe` refuses them
            names |= {getattr(wrapper, f"lora_{each}")[adapter].weight: factor_name(name, each) for each in "AB"}
    return {name: parameter for parameter, name in names.items()}


def originals_of(peft_model: Any) -> dict[str, Tensor]:
    """The base model's parameters that `modules_to_save` replaces, by the names of their replacements."""
    named = peft_model.get_base_model().named_parameters(remove_duplicate=False)
    return {_plain_name(name): parameter.detach() for name, parameter in named if ".original_module." in name}


def unwrap(peft_model: Any) -> tuple[Lora, dict[str, Adapter]]:
    """Remove peft's wrappers, keeping the trained copies of `modules_to_save`. Returns the adapters by weight."""
    lora, parameters, model = describe(peft_model), parameters_of(peft_model), peft_model.get_base_model()
    shapes = lora.shapes

    def factors(weight: str) -> Iterator[Tensor]:
        for name in (factor_name(weight, each) for each in "AB"):
            yield from_peft(name, parameters[name].detach(), shapes[name]).requires_grad_(
                parameters[name].requires_grad
            )

    adapters = {weight: Adapter(target, *factors(weight)) for weight, target in lora.targets.items()}
    _unwrap_children(model, peft_model.active_adapter)
    if lora.ties and isinstance(head := model.get_output_embeddings(), nn.Linear):
        head.out_features, head.in_features = head.weight.shape  # peft builds a tied head with these two swapped
    return lora, adapters


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else repr(value)


def _plain_name(name: str) -> str:
    """A name without the parts that peft's wrappers add."""
    return re.sub(r"trainable_tokens_delta\.[^.]+$", ROWS, _WRAPPING.sub("", name))


def _matrices(end: nn.Module) -> set[nn.Parameter]:
    """The matrices that an embedding or a head computes with."""
    named = end.named_parameters(remove_duplicate=False)
    return {each for name, each in named if each.ndim == 2 and "original_module." not in name}


def _token_wrappers(model: nn.Module) -> list[tuple[str, Any]]:
    return [
        (path, module) for path, module in model.named_modules() if "token_adapter" in dict(module.named_children())
    ]


def _tokens(model: Any, path: str, wrapper: Any, adapter: str) -> list[int]:
    if wrapper not in (model.get_input_embeddings(), model.get_output_embeddings()):
        raise UserError(f"trainable_token_indices names {path}. It can name only the token embedding and the head.")
    if wrapper.token_adapter.merged or wrapper.token_adapter.disable_adapters:
        raise UserError(f"The adapter of {path} is merged or disabled. Call unmerge_adapter, and enable it.")
    return [int(token) for token in wrapper.token_adapter.token_indices[adapter]]


def _wrappers(model: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """Each adapted weight's name, with its wrapper's path and its wrapper."""
    for path, module in model.named_modules():
        if isinstance(module, import_peft().tuners.lora.LoraLayer):
            yield f"{_plain_name(path)}.{getattr(module, 'parameter_name', 'weight')}", path, module


def _target(model: Any, path: str, wrapper: Any, adapter: str) -> Target:
    host, name = wrapper.get_base_layer(), getattr(wrapper, "parameter_name", "weight")
    weight = getattr(host, name)
    if isinstance(host, nn.Embedding) or wrapper is model.get_output_embeddings():
        raise UserError(f"LoRA on {path} is not supported. To train an embedding or the head, use modules_to_save.")
    is_expert_stack = weight.ndim == 3 and name != "weight"
    if not (is_expert_stack or (weight.ndim == 2 and name == "weight")) or not weight.is_floating_point():
        raise UserError(f"LoRA on {path}.{name} is not supported: it is not an unquantised linear layer's weight.")
    if wrapper.merged or wrapper.disable_adapters:
        raise UserError(f"The adapter of {path} is merged or disabled. Call unmerge_adapter, and enable it.")
    transposed = getattr(host, "is_transposed", False) if is_expert_stack else is_transposed(host)
    dropout = getattr(wrapper.lora_dropout[adapter], "p", 0.0)
    return Target(path, list(weight.shape), transposed, wrapper.r[adapter], wrapper.scaling[adapter], dropout)


def _unwrap_children(module: nn.Module, adapter: str) -> None:
    child: Any
    for name, child in list(module.named_children()):
        child = getattr(child, "token_adapter", child)
        if hasattr(child, "get_base_layer"):
            child = child.get_base_layer()
        if hasattr(child, "original_module"):
            child = child.modules_to_save[adapter]
        setattr(module, name, child)
        _unwrap_children(child, adapter)
