"""Running a script's code on the first rank alone, while the other ranks join it in each call of a sharded model."""

import pickle
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ds_tp.comm.meter import naming_failures
from ds_tp.errors import RunError, UserError
from ds_tp.integrations.models import transformers_model
from ds_tp.integrations.outputs import HeadCall
from ds_tp.integrations.random_states import RandomStates
from ds_tp.integrations.reference_adapter import ReferenceAdapter
from ds_tp.models.lora.adapter import disabled, is_disabled
from ds_tp.models.patching import mapped, override_attrs

Result = TypeVar("Result")


class _Message(NamedTuple):
    """A call for all ranks to make, or the end. It carries the state that the first rank may have changed."""

    method: int | None  # None at the end
    content: Any  # the call's arguments; or the result and the error
    random_states: RandomStates
    are_training: list[bool]
    uses_reference: bool
    has_adapters_off: bool


class Leader:
    """The first of the `models` is the one that trains.

    `other_methods` are those that all ranks must call besides the models', each as its object and its name.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        other_methods: Sequence[tuple[Any, str]],
        reference_adapter: ReferenceAdapter | None,
        device: torch.device,
    ) -> None:
        self._models, self._reference_adapter, self._device = models, reference_adapter, device
        inner = list(map(transformers_model, models))
        # Unlike `forward`, `_call_impl` comes before ZeRO-3's hooks.
        methods = [(each, "_call_impl") for each in inner] + [(each, "generate") for each in (*models, *inner)]
        methods = [(owner, name) for owner, name in methods if hasattr(owner, name)]  # a classifier does not generate
        self._methods = {(owner, name): getattr(owner, name) for owner, name in (*methods, *other_methods)}
        # The parts through which a script could reach a collective without one of those methods.
        ends = [end for each in inner for end in (each.get_input_embeddings(), each.get_output_embeddings()) if end]
        self._parts = [(end, "_call_impl") for end in ends] + [(each.forward, "local_rows") for each in inner]
        self._lock, self._is_in_call = threading.RLock(), False  # async code has a thread of its own

    def run(self, task: str, action: Callable[[], Result]) -> Result:
        """Return the result of the first rank's `action`, or raise, on every rank. The calls have no gradients."""
        self._task = task
        return self._lead(action) if dist.get_rank() == 0 else self._follow()

    def _lead(self, action: Callable[[], Result]) -> Result:
        shared = {
            key: partial(self._call, number, method) for number, (key, method) in enumerate(self._methods.items())
        }
        shared |= {(part, name): partial(self._call_part, getattr(part, name)) for part, name in self._parts}
        try:
            with override_attrs(shared):
                result = action()
            self._send(None, (result, None))
        except Exception as error:
            if not self._is_in_call:  # or the others have the same error, or are in the middle of that call
                kind = UserError if isinstance(error, UserError) else RunError
                self._send(None, (None, kind(f"{self._task} failed on rank 0: {type(error).__name__}: {error}")))
            raise
        return result

    def _call(self, number: int, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            if self._is_in_call:
                return method(*args, **kwargs)
            if args and isinstance(args[0], HeadCall):
                raise UserError("Here the logits cannot be built after the call. Call the model without labels.")
            try:
                self._send(number, (args, kwargs))
            except (pickle.PicklingError, AttributeError) as error:
                raise UserError(
                    f"The other ranks join this call of the model, so its arguments must be picklable: {error}. "
                    "Define that function or class at the top level of your script."
                ) from None
            self._is_in_call = True
            with torch.inference_mode(False), torch.no_grad():  # collectives write from threads that are not in it
                result = method(*args, **kwargs)
            self._is_in_call = False
            return result

    def _call_part(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_in_call:
            raise UserError(
                "This code runs on the first rank alone, and the other ranks join it only in model(...) and "
                "model.generate(...). Call one of those, not model.forward or a part of the model."
            )
        return method(*args, **kwargs)

    def _follow(self) -> Any:
        methods, adapter = list(self._methods.values()), self._reference_adapter
        while (message := self._receive()).method is not None:
            args, kwargs = message.content
            with (
                torch.no_grad(),
                adapter.in_use() if adapter and message.uses_reference else nullcontext(),
                disabled(self._models[0]) if message.has_adapters_off else nullcontext(),
            ):
                methods[message.method](*args, **kwargs)
        result, error = message.content
        if error:
            raise error
        return result

    def _send(self, method: int | None, content: Any) -> None:
        states = RandomStates.now(self._device)
        uses_reference = bool(self._reference_adapter and self._reference_adapter.is_in_use)
        on_host = mapped(content, Tensor, lambda tensor: tensor.detach().cpu())
        modes = [each.training for each in self._models]
        self._broadcast(_Message(method, on_host, states, modes, uses_reference, is_disabled(self._models[0])))

    def _receive(self) -> _Message:
        message = self._broadcast(None)
        message.random_states.restore(self._device)
        for model, is_training in zip(self._models, message.are_training, strict=True):
            if model.training != is_training:
                model.train(is_training)
        return message._replace(content=mapped(message.content, Tensor, lambda tensor: tensor.to(self._device)))

    def _broadcast(self, message: _Message | None) -> Any:
        shared = [message]
        with naming_failures(f"{self._task}, which all ranks must do,"):
            dist.broadcast_object_list(shared)
        return shared[0]
