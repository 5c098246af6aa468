"""A transformers model without its weights, its buffers, and the dtypes that its tensors take."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ds_tp.errors import UserError
from ds_tp.hf.config import build_model, meta_model
from ds_tp.hf.fields import HfConfig
from ds_tp.hf.moe import ROUTING_BIASES
from ds_tp.sharding.random import seeded
from ds_tp.sharding.source import TensorSource, read_full


def empty_model(hf_config: HfConfig) -> nn.Module:
    """Build a model whose stored tensors are on the meta device. Computed ones, such as rotary tables, are real."""
    model = partial_model(hf_config, seed=0, is_kept=lambda _: False)
    stored = model.state_dict().keys()
    _replace_buffers(model, lambda name, buffer: buffer.to("meta") if name in stored else buffer)
    return model


def partial_model(hf_config: HfConfig, seed: int, is_kept: Callable[[nn.Parameter], bool]) -> Any:
    """Build the model on the CPU, moving each parameter that is not kept to the meta device as soon as it is made."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        if parameter.device.type == "meta" or is_kept(parameter):
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), seeded(seed), torch.device("cpu"):
        return build_model(hf_config)


def load_buffers(model: nn.Module, weights: TensorSource) -> None:
    """Fill the buffers that are on the meta device."""

    def loaded(name: str, buffer: Tensor) -> Tensor:
        return read_full(weights, name, tuple(buffer.shape)).to(buffer.dtype) if buffer.is_meta else buffer

    _replace_buffers(model, loaded)


def cast_buffers(model: Any, dtype: torch.dtype) -> None:
    """Cast buffers to the weights' dtype as `from_pretrained` does, except those that the model wants in fp32."""
    if dtype == torch.float32:
        return
    twin = meta_model(model.config, dtype=dtype)
    buffers = twin.named_buffers(remove_duplicate=False)
    dtypes = {name: dtype for name, buffer in buffers if buffer.dtype == dtype}
    dtypes |= dict.fromkeys(_named_for_fp32(twin, dtype), torch.float32)
    _replace_buffers(model, lambda name, buffer: buffer.to(dtypes.get(name, buffer.dtype)))


def parameter_dtypes(model: nn.Module, dtype: torch.dtype) -> dict[nn.Parameter, torch.dtype]:
    """The dtype of each parameter in a run in `dtype`. `model` is a transformers model, or may hold some."""
    dtypes = dict.fromkeys(model.parameters(), dtype)
    for inner in _transformers_models(model):
        kept = kept_in_fp32(inner, dtype)
        dtypes |= {parameter: torch.float32 for name, parameter in inner.named_parameters() if name in kept}
    return dtypes


def kept_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """The tensors that `from_pretrained` loads in fp32 when it is asked for `dtype`, and all routing biases."""
    if dtype == torch.float32:
        return set()
    try:
        twin = meta_model(model.config, dtype=dtype)
    except UserError:  # it is a part of the user's module, and not a language model
        return _named_for_fp32(model, dtype)
    built_in_fp32 = {name for name, tensor in twin.state_dict().items() if tensor.dtype == torch.float32}
    return built_in_fp32 | _named_for_fp32(twin, dtype)


def _named_for_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    from transformers.core_model_loading import build_glob_alternation

    # Tokens are routed by the small differences between routing biases. Laguna, for one, does not ask fp32 for its own.
    pattern = build_glob_alternation([*model._get_dtype_plan(dtype), *ROUTING_BIASES])[0]
    return {name for name, tensor in model.state_dict().items() if tensor.is_floating_point() and pattern.search(name)}


def _transformers_models(module: nn.Module) -> list[Any]:
    """The outermost transformers models in a module."""
    if hasattr(type(module), "_get_dtype_plan"):
        return [module]
    return [inner for child in module.children() for inner in _transformers_models(child)]


def _replace_buffers(model: nn.Module, replacement: Callable[[str, Tensor], Tensor]) -> None:
    replaced = {buffer: replacement(name, buffer) for name, buffer in model.named_buffers()}  # a shared one stays so
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, replaced[buffer])
