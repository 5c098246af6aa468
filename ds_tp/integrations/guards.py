"""Guards that stop a script from treating a sharded model as if it were the full one.

Each thing that a script does to the model either has the effect that it has on the full model, or raises an error.
Nothing is gathered to answer it, because a script may ask on one rank alone, which would wait for the others forever.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ds_tp.errors import UserError
from ds_tp.integrations.forward import read_beside_the_model
from ds_tp.integrations.models import bypassed_modules, transformers_model
from ds_tp.models import hooks
from ds_tp.models.lora.peft_model import is_peft_model
from ds_tp.sharding.placement import placement_of

_EARLIER = "Do that before the trainer first trains, evaluates or saves, since that shards the model."
_COUNTS = ("num_parameters", "get_memory_footprint", "get_nb_trainable_parameters", "print_trainable_parameters")
_READS = ("save_pretrained", "push_to_hub", "merge_and_unload", "unload", "get_adapter_state_dict")
_CHANGES = (
    *("resize_token_embeddings", "resize_position_embeddings", "set_input_embeddings", "set_output_embeddings"),
    *("tie_weights", "init_weights", "initialize_weights", "merge_adapter", "unmerge_adapter"),
    *("add_adapter", "add_weighted_adapter", "load_adapter", "delete_adapter", "set_requires_grad"),
    *("set_adapter", "disable_adapter_layers", "enable_adapter_layers"),
)


class ModelGuard:
    """Watches a model, which may be a `PeftModel`, from the moment that its engine is built."""

    def __init__(self, model: nn.Module) -> None:
        self.model, inner = model, transformers_model(model)
        self._bypassed = bypassed_modules(model)
        self._modules, self._parameters = [("", inner), *self._bypassed], list(inner.named_parameters())
        self._structures = [_structure(module) for _, module in self._modules]
        self._is_trained = [parameter.requires_grad for _, parameter in self._parameters]
        self.accept_weights()
        inner.register_forward_pre_hook(self._check_call)

    def accept_weights(self) -> None:
        """The engine has set the weights, and until the next update they must stay as they are."""
        self._norms = self._weight_norms()

    def check_weights(self) -> None:
        is_same = self._weight_norms().isclose(self._norms, rtol=0, atol=0, equal_nan=True).tolist()
        if not all(is_same):
            raise UserError(f"{self._parameters[is_same.index(False)][0]} was changed in place. {_EARLIER}")

    def check_structure(self) -> None:
        for (name, module), before in zip(self._modules, self._structures, strict=True):
            if _structure(module) != before:
                raise UserError(
                    f"The forward, a submodule or a parameter of {name or 'the model'} was replaced. {_EARLIER}"
                )

    def check_loss(self, loss: Tensor) -> None:
        for weight in read_beside_the_model(loss):
            placement = placement_of(weight)
            if hasattr(weight, "ds_tensor") or (placement and placement.shape != weight.shape):
                name = next(name for name, parameter in self._parameters if parameter is weight)
                raise UserError(
                    f"The loss reads {name} directly, and this rank holds only a shard of it. Compute the loss from "
                    "the model's outputs. For a penalty on the weights, use weight_decay."
                )

    def hide_gradients(self, is_hidden: bool) -> None:
        """Between backward and the update, `grad` is empty or a term of a shard. The engine has the gradient."""
        before, after = (nn.Parameter, _WithoutGradient) if is_hidden else (_WithoutGradient, nn.Parameter)
        for _, parameter in self._parameters:
            if type(parameter) is before:
                parameter.__class__ = after

    def _check_call(self, model: nn.Module, _args: object) -> None:
        hooks.refuse_attached(
            hooks.global_hooks(), hooks.module_hooks(self._bypassed), hooks.parameter_hooks(self._parameters)
        )
        self.check_structure()
        for (name, parameter), was_trained in zip(self._parameters, self._is_trained, strict=True):
            if parameter.requires_grad != was_trained:
                raise UserError(f"{name} was {'frozen' if was_trained else 'unfrozen'}. {_EARLIER}")
        if not model.training:  # in training, once before each update is enough
            self.check_weights()

    @torch.no_grad()
    def _weight_norms(self) -> Tensor:
        held = [getattr(parameter, "ds_tensor", parameter) for _, parameter in self._parameters]  # ZeRO-3's partition
        norms = torch._foreach_norm(held, dtype=torch.float32)
        return torch.stack([norm.to(norms[0].device) for norm in norms])


def _structure(module: nn.Module) -> list[int]:
    return list(map(id, (vars(module).get("forward"), *module._modules.values(), *module._parameters.values())))


def _refuse_gradient(*_: Any) -> NoReturn:
    raise UserError(
        "The script uses a parameter's `grad`, but the engine holds the gradients, in shards. To clip them, set "
        "max_grad_norm. The log has their norm."
    )


class PendingNorm(Tensor):
    """What clipping returns. The engine takes the gradient's norm only in the update, which then calls `settle`."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise UserError("The script reads the gradient's norm, which is not known before the update. The log has it.")

    def settle(self, norm: Tensor) -> None:
        self.__class__ = Tensor  # type: ignore[assignment]
        self.copy_(norm)


class _WithoutGradient(nn.Parameter):
    grad = property(_refuse_gradient, _refuse_gradient)


def guard(model: nn.Module, twins: Mapping[nn.Module, nn.Module]) -> None:
    """`twins` has each module's copy from before it was sharded, which knows the full sizes."""
    refusals = {name: partial(_refuse_read, name) for name in (*_COUNTS, *_READS)}
    refusals |= {name: partial(_refuse_change, name) for name in _CHANGES}
    has_adapter = is_peft_model(model)  # then even the names differ from peft's
    for module in model.modules():
        for name in [name for name in refusals if name in vars(module) or hasattr(type(module), name)]:
            is_answered = name in _COUNTS and module in twins
            vars(module)[name] = getattr(twins[module], name) if is_answered else refusals[name]
        # pickle and deepcopy look this up on the object.
        vars(module)["__reduce_ex__"] = partial(_refuse_read, "Pickling or copying a module")
        module.register_load_state_dict_pre_hook(lambda *_: _refuse_change("load_state_dict"))
        if has_adapter or any(map(_is_shard, module.parameters(recurse=False))):
            module.register_state_dict_pre_hook(lambda *_: _refuse_read("state_dict"))


def _is_shard(parameter: nn.Parameter) -> bool:
    placement = placement_of(parameter)
    return hasattr(parameter, "ds_id") or (placement is not None and placement.local_shape != placement.shape)


def _refuse_read(what: str, *_: object, **__: object) -> NoReturn:
    raise UserError(
        f"{what} needs the model as it was given, and the trainer has sharded it. "
        "Call trainer.save_model() on all ranks, and load that."
    )


def _refuse_change(what: str, *_: object, **__: object) -> NoReturn:
    raise UserError(
        f"{what} cannot change a model that the trainer has sharded. Call it before the trainer first trains, "
        "evaluates or saves, or on the model that trainer.save_model() writes."
    )
