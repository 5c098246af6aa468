"""TRL's reference in a peft model: the same model, with other values in place of those that train.

TRL copies an adapter that it is given to a frozen one, and switches to that for the reference pass. It disables an
adapter that it has made itself, which brings back the originals of the `modules_to_save`.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ds_tp.errors import UserError
from ds_tp.models.lora.adapter import disabled
from ds_tp.models.lora.peft_model import describe, originals_of, parameters_of
from ds_tp.models.lora.record import from_peft
from ds_tp.models.lora.sources import adapter_files
from ds_tp.models.patching import override_attrs
from ds_tp.models.state import Weights
from ds_tp.sharding.placement import placement_of

_NAME = "ref"  # TRL's


class ReferenceAdapter:
    """Takes the reference's values out of a `PeftModel` that is about to be sharded."""

    def __init__(self, peft_model: Any) -> None:
        self._peft_model, self._trained = peft_model, peft_model.active_adapter
        self._config = peft_model.peft_config.get(_NAME) if self._trained != _NAME else None
        self._in_use, self.is_in_use = ExitStack(), False
        if self._config is None:
            self._full: Mapping[str, Tensor] = originals_of(peft_model)
            return
        if self._config != peft_model.active_peft_config:
            raise UserError(f"The adapter {_NAME!r} has other settings than the one that trains. Pass it as ref_model.")
        values = parameters_of(peft_model, _NAME)
        peft_model.delete_adapter(_NAME)
        self._lora = describe(peft_model)
        self._full = self._from_peft(values)

    def install(self, device: torch.device) -> None:
        """Once the model is sharded, replace the peft method that TRL calls to switch to the reference."""
        self._model = self._peft_model.get_base_model()
        self._weights, self._full = _local_weights(self._model, self._full, device), {}
        if self._config is None:
            self._peft_model.disable_adapter = self.in_use
        else:
            self._peft_model.peft_config[_NAME], self._peft_model.set_adapter = self._config, self._set_adapter

    def resume(self, checkpoint: Path, skeleton: Any, device: torch.device) -> None:
        """Go on with the checkpoint's reference, as peft does, whichever adapter the script has loaded.

        `skeleton` is the `PeftModel` from which the next checkpoint will get it.
        """
        if self._config is None or not (folder := checkpoint / _NAME).is_dir():
            return
        files, saved = adapter_files(folder), parameters_of(skeleton, _NAME)
        stored = {name: files.mapped(self._lora.peft_key(name)).clone() for name in self._lora.shapes}
        for name, values in stored.items():
            saved[name].detach().copy_(values)
        self._weights = _local_weights(self._model, self._from_peft(stored), device)

    def _from_peft(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: from_peft(name, tensors[name].detach(), shape) for name, shape in self._lora.shapes.items()}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """In this block, the model is its reference."""
        was_in_use, self.is_in_use = self.is_in_use, True
        try:
            with disabled(self._model) if self._config is None else nullcontext(), override_attrs(self._weights):
                yield
        finally:
            self.is_in_use = was_in_use

    def _set_adapter(self, adapter_name: str) -> None:
        if adapter_name not in (self._trained, _NAME):
            raise UserError(f"The model has the adapters {self._trained!r} and {_NAME!r}, and no {adapter_name!r}.")
        self._in_use.close()
        if adapter_name == _NAME:
            self._in_use.enter_context(self.in_use())
        self._peft_model.active_adapter = adapter_name


def _local_weights(model: nn.Module, full: Mapping[str, Tensor], device: torch.device) -> Weights:
    """Shard each tensor like the parameter that it replaces. ZeRO does not partition these tensors."""
    shards = {}
    for name, parameter in model.named_parameters():
        if name in full:
            placement, values = placement_of(parameter), full[name].detach()
            shards[parameter] = (placement.take(values) if placement else values).to(device, parameter.dtype)
    return {
        (module, name): shards[parameter].contiguous()
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter in shards
    }
