"""Saving a sharded model as the `save_pretrained` of the original model would."""

from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import SAFE_WEIGHTS_NAME

from ds_tp import outputs
from ds_tp.checkpoint.buffers import persistent_buffers
from ds_tp.checkpoint.gathering import gather_on_demand, gather_weights
from ds_tp.checkpoint.lora import lora_of
from ds_tp.comm.control import on_every_rank
from ds_tp.engine.backend import Backend
from ds_tp.engine.optimizers import Fragment
from ds_tp.export.weights import write_weights
from ds_tp.hf.conversion import StoredForm
from ds_tp.integrations.guards import guard_methods
from ds_tp.integrations.lazy import values_of
from ds_tp.integrations.models import parameters_by_name, transformers_model
from ds_tp.models.lora.peft_model import is_peft_model
from ds_tp.models.lora.record import Lora, from_peft, parse_factor, to_peft
from ds_tp.models.patching import override_attrs
from ds_tp.sharding.placement import Box

_ABSENT = object()
_FILE_BYTES = 50 * 10**9  # as in `save_pretrained`


class Skeleton:
    """A copy of the original, unsharded model, with its parameters on the meta device.

    On the first rank it keeps the values that peft saves but a parallel model lacks: the originals of
    `modules_to_save`, and DPO's reference adapter.
    """

    def __init__(self, model: Any, dtype: torch.dtype, *, is_first_rank: bool, is_lazy: bool) -> None:
        """With `is_lazy`, the optimizer will read the trained weights from their source, unrounded."""
        inner, parameters = transformers_model(model), parameters_by_name(model)
        self._source, self._given_config = model, inner.config
        sharded = set(parameters.values())
        memo: dict[int, Any] = {id(each): each for each in (inner.config, getattr(inner, "generation_config", None))}
        for each in model.parameters():
            is_kept = is_first_rank and each not in sharded
            values = values_of(each) if is_kept else torch.empty(each.shape, dtype=each.dtype, device="meta")
            memo[id(each)] = nn.Parameter(values, each.requires_grad)
        self.model = deepcopy(model, memo)
        self._copies = dict(zip(model.modules(), self.model.modules(), strict=True))
        self._saved = {name: memo[id(parameters[name])] for name in _saved_names(model, parameters)}
        needed = [name for name in self._saved if not is_lazy or (is_first_rank and not parameters[name].requires_grad)]
        self._original_weights = OriginalWeights({name: parameters[name] for name in needed}, dtype)

    def follow(self, backend: Backend) -> None:
        """Finish setting up, once the model is sharded and has its engine. All ranks must call it."""
        self._original_weights.hand_over(backend)
        self._sharded_config = deepcopy(transformers_model(self._source).config)
        guard_methods(self._source, self._copies)
        del self._copies  # it holds peft's layers

    def take_configs(self) -> None:
        """Copy the model's current configs, which the script may have edited or replaced."""
        live, original = transformers_model(self._source), transformers_model(self.model)
        original.config = _edited_config(self._given_config, self._sharded_config, live.config)
        if live.can_generate():
            original.generation_config = live.generation_config
        if is_peft_model(self.model):
            self.model.peft_config = self._source.peft_config

    def state_dict(self, backend: Backend) -> dict[str, Tensor]:
        """Gather the full tensors for `save_pretrained`, in their original dtypes. Only the first rank gets weights."""
        like = {name: _like(name, each, lora_of(backend)) for name, each in self._saved.items()}
        gathered, held = gather_weights(backend, like), self.model.state_dict(keep_vars=True)
        full = {
            self._saved[name]: to_peft(name, self._original_weights.unrounded(name, each))
            for name, each in gathered.items()
        }
        tensors = {name: full.get(each, each).detach() for name, each in held.items()}
        tensors |= {} if is_peft_model(self.model) else self._buffers(backend)
        return {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}

    def stream(self, backend: Backend, folder: Path, save_rest: Callable[[], None]) -> None:
        """Write the weight files of a model without adapters, gathering one tensor at a time. All ranks must call it.

        The first rank also calls `save_rest`, a `save_pretrained` with no tensors, which removes older shard files.
        """
        buffers = self._buffers(backend)

        def write(gather: Callable[[str], Tensor]) -> None:
            def read(name: str) -> Tensor:
                return buffers[name] if name in buffers else self._original_weights.unrounded(name, gather(name))

            form = self._stored_form(self._saved | buffers, read)
            draft = outputs.begin_folder(folder / "weights")  # an earlier save stays until this one is complete
            try:
                write_weights(form.tensors, form.read, draft, _FILE_BYTES)
                save_rest()
                if not (draft / SAFE_WEIGHTS_NAME).exists():  # readers would prefer it to the new shards
                    (folder / SAFE_WEIGHTS_NAME).unlink(missing_ok=True)
                for file in sorted(draft.iterdir()):
                    file.replace(folder / file.name)
            finally:
                outputs.discard_draft(folder / "weights")

        gather_on_demand(backend, self._saved, write)

    def _stored_form(self, tensors: Mapping[str, Tensor], read: Callable[[str], Tensor]) -> StoredForm:
        model, held = self.model, self.model.state_dict(keep_vars=True)
        unsaved = model._keys_to_ignore_on_save or ()
        empty = {name: tensor.detach().to("meta") for name, tensor in tensors.items() if name not in unsaved}
        # A script may have untied weights without telling the model.
        ties = {name: to for name, to in model.all_tied_weights_keys.items() if held.get(name) is held.get(to)}
        with override_attrs({(model, "all_tied_weights_keys"): ties}):
            return StoredForm(model, empty, read, getattr(model, "_weight_conversions", None))

    def _buffers(self, backend: Backend) -> dict[str, Tensor]:
        held, buffers = self.model.state_dict(), {}
        for name, buffer in persistent_buffers(backend).items():
            given = held.get(name, buffer).cpu()
            buffers[name] = self._original_weights.unless_changed(given, buffer.to(given))
        return buffers


def _saved_names(model: Any, parameters: dict[str, nn.Parameter]) -> list[str]:
    """List the parameters to gather. For peft they include the embedding and the head, which it saves if resized."""
    if not is_peft_model(model):
        return list(parameters)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    saved = {parameter for end in ends if end is not None for parameter in end.parameters()}
    saved |= {parameter for name, parameter in model.named_parameters() if ".modules_to_save." in name}
    return [name for name, parameter in parameters.items() if parameter in saved or parse_factor(name)]


def _like(name: str, parameter: nn.Parameter, lora: Lora | None) -> Tensor:
    """Return a tensor of the shape to gather. Unlike ds_tp, peft folds stacked experts' factors into matrices."""
    if not (lora and (factor := parse_factor(name))):
        return parameter
    return parameter.new_empty(lora.targets[factor[0]].factor_shape(factor[1]))


def _edited_config(given: PreTrainedConfig, sharded: PreTrainedConfig, now: PreTrainedConfig) -> PreTrainedConfig:
    """Return the config `now`, with the script's edits but without the changes that sharding made.

    A sharded model works on a copy of the config that it was `given`. The script may have edited either since.
    """
    edited = copy(now)
    for name in vars(given).keys() | vars(now).keys():
        values: list[Any] = [vars(each).get(name, _ABSENT) for each in (given, sharded, now)]
        if all(isinstance(value, PreTrainedConfig) for value in values):
            vars(edited)[name] = _edited_config(*values)
        elif values[2] == values[1]:
            vars(edited)[name] = values[0]
    edited.__dict__ = {name: value for name, value in vars(edited).items() if value is not _ABSENT}
    return edited


class OriginalWeights:
    """The model's original weights, where the run's precision would round them.

    The optimizer starts from those that are trained. The first rank keeps the frozen ones, to save them unchanged.
    """

    def __init__(self, parameters: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        """`parameters` must not be sharded or rounded yet. They are referenced, not copied."""
        self._dtype = dtype
        given = ((name, values_of(each)) for name, each in parameters.items() if each.dtype != dtype)
        self._tensors = {name: each for name, each in given if not self._is_rounded(each, each)}

    def hand_over(self, backend: Backend) -> None:
        """Fill the optimizer's fp32 weights, which the engine has made from rounded ones. All ranks must call it."""
        trained = {name for name, parameter in backend.model.named_parameters() if parameter.requires_grad}
        fragments = [each for each in backend.fragments() if each.trained and each.name in self._tensors]
        matches = on_every_rank("Building the engine", lambda: {each.name: self._fits(each) for each in fragments})
        if any(matches):
            # Where the ranks drew different values, the engine has chosen one rank's, and that choice must stand.
            differing = {name for match in matches for name, fits in match.items() if not fits}
            backend.load_weights(self, only={each.name for each in fragments} - differing)
        frozen = self._tensors.keys() - trained if backend.context.rank == 0 else ()
        self._tensors = {name: self._tensors[name] for name in frozen}

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        return box.of(from_peft(name, self._tensors[name], shape).contiguous())

    def unrounded(self, name: str, current: Tensor) -> Tensor:
        return self.unless_changed(self._tensors[name], current) if name in self._tensors else current

    def unless_changed(self, given: Tensor, current: Tensor) -> Tensor:
        """Return `given` if the run has only rounded it, and otherwise `current`."""
        return given if self._is_rounded(given, current) else current

    def _fits(self, fragment: Fragment) -> bool:
        pieces = fragment.pieces(fragment.master_buffer, fragment.elements)
        return all(self._is_rounded(self.read(fragment.name, fragment.shape, box), piece) for box, piece in pieces)

    def _is_rounded(self, given: Tensor, current: Tensor) -> bool:
        return given.is_floating_point() and torch.equal(given.to(self._dtype).to(current), current)
