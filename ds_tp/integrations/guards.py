"""Guards that stop a script from treating a sharded model as if it were the full one.

Each thing that a script does to the model either has the effect that it has on the full model, or raises an error.
Nothing is gathered to answer it, because a script may ask on one rank alone, which would wait for the others forever.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ds_tp.errors import UserError
from ds_tp.integrations.models import bypassed_modules, transformers_model
from ds_tp.integrations.outputs import weights_read_directly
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
    """Refuses changes to a model, which may be a `PeftModel`, after its engine has been built."""

    def __init__(self, model: nn.Module) -> None:
        self.model, inner = model, transformers_model(model)
        self._bypassed = bypassed_modules(model)
        self._modules, self._parameters = [("", inner), *self._bypassed], list(inner.named_parameters())
        self._structures = [_structure(module) for _, module in self._modules]
        self._is_trained = [parameter.requires_grad for _, parameter in self._parameters]
        self._is_evaluating = self._has_checked_weights = False
        self.updates = 0  # of the weights, by the engine
        self.accept_weights()
        inner.register_forward_pre_hook(self._check_call)

    def accept_weights(self) -> None:
        """Record the weights that the engine has just set. They must stay unchanged until the next update."""
        self._norms, self.updates = self._weight_norms(), self.updates + 1

    def check_weights(self) -> None:
        """Refuse an edit of the weights. It compares norms, because an edit of `.data` changes no version counter."""
        is_same = self._weight_norms().isclose(self._norms, rtol=0, atol=0, equal_nan=True).tolist()
        if not all(is_same):
            raise UserError(f"{self._parameters[is_same.index(False)][0]} was changed in place. {_EARLIER}")

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Check the weights only at the first call of the model in this block, and at the block's end.

        A check reads all weights and waits for the device, which is too slow for every batch of an evaluation.
        """
        self._is_evaluating = True
        try:
            yield
        finally:
            self._is_evaluating = self._has_checked_weights = False
        self.check_weights()

    def check_structure(self) -> None:
        for (name, module), before in zip(self._modules, self._structures, strict=True):
            if _structure(module) != before:
                raise UserError(
                    f"The forward, a submodule or a parameter of {name or 'the model'} was replaced. {_EARLIER}"
                )

    def check_loss(self, loss: Tensor) -> None:
        """Refuse a loss that reads a sharded weight directly."""
        for weight in weights_read_directly(loss):
            placement = placement_of(weight)
            if hasattr(weight, "ds_tensor") or (placement and placement.shape != weight.shape):
                name = next(name for name, parameter in self._parameters if parameter is weight)
                raise UserError(
                    f"The loss reads {name} directly, and this rank holds only a shard of it. Compute the loss from "
                    "the model's outputs. For a penalty on the weights, use weight_decay."
                )

    def hide_gradients(self, is_hidden: bool) -> None:
        """Make `grad` raise between backward and the update, when it is empty or only a partial sum of a shard."""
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
        if not (model.training or self._has_checked_weights):  # in training, once before each update is enough
            self.check_weights()
            self._has_checked_weights = self._is_evaluating

    @torch.no_grad()
    def _weight_norms(self) -> Tensor:
        held = [getattr(parameter, "ds_tensor", parameter) for _, parameter in self._parameters]  # ZeRO-3's partition
        held = [each if each.is_floating_point() else each.new_zeros(1).float() for each in held]  # packed, so frozen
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
    """The placeholder that clipping returns. It raises on use, until the update has computed the norm."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise UserError("The script reads the gradient's norm, which is not known before the update. The log has it.")

    def settle(self, norm: Tensor) -> None:
        self.__class__ = Tensor  # type: ignore[assignment]
        self.copy_(norm)


class _WithoutGradient(nn.Parameter):
    grad = property(_refuse_gradient, _refuse_gradient)


def guard_methods(model: nn.Module, originals: Mapping[nn.Module, nn.Module]) -> None:
    """Make a sharded model's methods answer as the full model would, or raise.

    `originals` maps each module to its copy from before sharding, which knows the full sizes.
    """
    refusals = {name: partial(_refuse_read, name) for name in (*_COUNTS, *_READS)}
    refusals |= {name: partial(_refuse_change, name) for name in _CHANGES}
    has_adapter = is_peft_model(model)  # then even the names differ from peft's
    for module in model.modules():
        for name in [name for name in refusals if name in vars(module) or hasattr(type(module), name)]:
            is_answered = name in _COUNTS and module in originals
            vars(module)[name] = getattr(originals[module], name) if is_answered else refusals[name]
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
