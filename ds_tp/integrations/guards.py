"""Refusing what a script does to a sharded model that would not have the effect that it has on a whole one."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ds_tp.errors import UserError
from ds_tp.integrations.forward import read_beside_the_model
from ds_tp.integrations.models import bypassed_modules, transformers_model
from ds_tp.models import hooks
from ds_tp.sharding.placement import placement_of

_EARLIER = "Do that before the trainer first trains, evaluates or saves, since that shards the model."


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
