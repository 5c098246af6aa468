"""Reading a `PeftModel`, and taking its wrappers out. They would hide the model's own modules from its spec."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ds_tp.errors import UserError
from ds_tp.models.in_place.splits import is_transposed
from ds_tp.models.lora.adapter import Adapter
from ds_tp.models.lora.peft_config import check_options, import_peft
from ds_tp.models.lora.record import Lora, Target, factor_name, from_peft

_WRAPPING = re.compile(r"\.base_layer(?![^.])|\.modules_to_save\.[^.]+")
_NOT_THE_MODEL_S = re.compile(r"\.(original_module|lora_[AB])\.")


def is_peft_model(model: object) -> bool:
    return "peft" in sys.modules and isinstance(model, import_peft().PeftModel)


def describe(peft_model: Any) -> Lora:
    """Refuses what cannot be trained exactly, or could not be exported."""
    if len(peft_model.peft_config) > 1:
        raise UserError(
            f"The model has the adapters {list(peft_model.peft_config)}. ds_tp trains one: delete the rest."
        )
    options = json.loads(json.dumps(peft_model.active_peft_config.to_dict(), default=_plain))
    check_options(options, "The model's peft config")
    model, adapter = peft_model.get_base_model(), peft_model.active_adapter
    targets = {name: _target(model, path, wrapper, adapter) for name, path, wrapper in _wrappers(model)}
    saved = {}
    for name, parameter in model.named_parameters():
        if ".modules_to_save." in name:
            saved[_WRAPPING.sub("", name)] = list(parameter.shape)
        elif parameter.requires_grad and ".lora_" not in name:
            raise UserError(f"{name} trains, but would not be in the adapter. List its module in modules_to_save.")
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    unties = bool(model.all_tied_weights_keys) and any(hasattr(end, "original_module") for end in ends)
    if unties and options.get("ensure_weight_tying"):
        raise UserError(
            "The adapter has ensure_weight_tying=True and trains a tied embedding, which ds_tp does not honour. "
            "Set it to false, to train the embedding and the head apart."
        )
    return Lora(options, targets, saved, unties)


def parameters_of(peft_model: Any) -> dict[str, nn.Parameter]:
    """By the names that they have in a parallelized model. The adapters' are still in peft's form."""
    model, adapter = peft_model.get_base_model(), peft_model.active_adapter
    names: dict[nn.Parameter, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not _NOT_THE_MODEL_S.search(name):
            names.setdefault(parameter, _WRAPPING.sub("", name))
    for name, _, wrapper in _wrappers(model):
        names |= {getattr(wrapper, f"lora_{each}")[adapter].weight: factor_name(name, each) for each in "AB"}
    return {name: parameter for parameter, name in names.items()}


def unwrap(peft_model: Any) -> tuple[Lora, dict[str, Adapter]]:
    """Leaves the plain model inside, with the trained copies of `modules_to_save`. Returns the adapters by weight."""
    lora, parameters, model = describe(peft_model), parameters_of(peft_model), peft_model.get_base_model()
    shapes = lora.shapes

    def factors(weight: str) -> Iterator[Tensor]:
        for name in (factor_name(weight, each) for each in "AB"):
            yield from_peft(name, parameters[name].detach(), shapes[name]).requires_grad_(
                parameters[name].requires_grad
            )

    adapters = {weight: Adapter(target, *factors(weight)) for weight, target in lora.targets.items()}
    _unwrap_children(model, peft_model.active_adapter)
    return lora, adapters


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else repr(value)


def _wrappers(model: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """Each adapted weight's name, with its wrapper's path and its wrapper."""
    for path, module in model.named_modules():
        if isinstance(module, import_peft().tuners.lora.LoraLayer):
            yield f"{_WRAPPING.sub('', path)}.{getattr(module, 'parameter_name', 'weight')}", path, module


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
        if hasattr(child, "get_base_layer"):
            setattr(module, name, child.get_base_layer())
        elif hasattr(child, "original_module"):
            setattr(module, name, child.modules_to_save[adapter])
        _unwrap_children(getattr(module, name), adapter)
