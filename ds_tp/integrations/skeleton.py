"""Saving a sharded model through the `save_pretrained` of the original model."""

from collections.abc import Mapping
from copy import copy, deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ds_tp.checkpoint.buffers import persistent_buffers
from ds_tp.checkpoint.gathering import gather_weights
from ds_tp.checkpoint.lora import lora_of
from ds_tp.comm.control import on_every_rank
from ds_tp.engine.backend import Backend
from ds_tp.engine.optimizers import Fragment
from ds_tp.integrations.guards import guard_methods
from ds_tp.integrations.models import parameters_by_name, transformers_model
from ds_tp.models.lora.peft_model import is_peft_model
from ds_tp.models.lora.record import Lora, from_peft, parse_factor, to_peft
from ds_tp.sharding.placement import Box

_ABSENT = object()


class Skeleton:
    """A copy of the original, unsharded model, with its parameters on the meta device.

    On the first rank it keeps the values that peft saves but a parallel model lacks: the originals of
    `modules_to_save`, and DPO's reference adapter.
    """

    def __init__(self, model: Any, dtype: torch.dtype, *, is_first_rank: bool) -> None:
        inner, parameters = transformers_model(model), parameters_by_name(model)
        self._source, self._given_config = model, inner.config
        sharded = set(parameters.values())
        memo: dict[int, Any] = {id(each): each for each in (inner.config, inner.generation_config)}
        for each in model.parameters():
            device = "cpu" if is_first_rank and each not in sharded else "meta"
            memo[id(each)] = nn.Parameter(each.detach().to(device), each.requires_grad)
        self.model = deepcopy(model, memo)
        self._copies = dict(zip(model.modules(), self.model.modules(), strict=True))
        self._saved = {name: memo[id(parameters[name])] for name in _saved_names(model, parameters)}
        self._original_weights = OriginalWeights({name: parameters[name] for name in self._saved}, dtype)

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
        for name, buffer in () if is_peft_model(self.model) else persistent_buffers(backend).items():
            given = held.get(name, buffer).cpu()
            tensors[name] = self._original_weights.unless_changed(given, buffer.to(given))
        return {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}


def _saved_names(model: Any, parameters: dict[str, nn.Parameter]) -> list[str]:
    """List the parameters to gather. For peft they include the embedding and the head, which it saves if resized."""
    if not is_peft_model(model):
        return list(parameters)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    saved = {parameter for end in ends for parameter in end.parameters()}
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
        given = {name: each.detach() for name, each in parameters.items() if each.dtype != dtype}
        self._tensors = {name: each.cpu() for name, each in given.items() if not self._is_rounded(each, each)}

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
