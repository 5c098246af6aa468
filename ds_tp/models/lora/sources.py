"""Sources of weights for a model with adapters."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_tp.errors import UserError
from ds_tp.hf.quantized_weights import Packing, packings_of
from ds_tp.models.lora.peft_model import describe
from ds_tp.models.lora.record import Lora, Target, factor_name, from_peft, parse_factor, to_peft
from ds_tp.models.lora.text_names import TextNames, renamed_key
from ds_tp.sharding.placement import Box
from ds_tp.sharding.random import derive_seed, normal_box
from ds_tp.sharding.source import FileSource, SafetensorsSource, StateDictSource, TensorSource, check_stored, read_full

WEIGHTS_FILE = "adapter_model.safetensors"
_COPIES = re.compile(r"\.(original_module|modules_to_save)\.")  # stored with the embeddings, beside the trained one


class FreshAdapters:
    """New adapters as peft starts them: A uniform within 1/sqrt(in), and B zero unless `random_B` is set."""

    def __init__(self, base: TensorSource, seed: int, *, random_B: bool = False) -> None:
        self._base, self._seed, self._random_B = base, seed, random_B
        self.packings = packings_of(base)

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        if not parse_factor(name):
            return self._base.read(name, shape, box)
        bound = shape[-1] ** -0.5 if name.endswith("A") else 0.02 if self._random_B else 0.0
        return bound * torch.erf(normal_box(derive_seed(self._seed, name), shape, box) * 0.5**0.5) + 0.0


class PeftAdapters:
    """The tensors of an adapter that peft saved, and the base model's for the rest."""

    def __init__(self, base: TensorSource, folder: Path, peft_model: Any, names: TextNames | None) -> None:
        """`peft_model` has the adapter's config, and `names` are of its base model."""
        self._base, self._lora = base, describe(peft_model)
        self._shapes, self.packings = self._lora.shapes, packings_of(base)
        shapes = {self._lora.peft_key(name): _peft_shape(name, shape) for name, shape in self._shapes.items()}
        self._tensors = _stored_tensors(adapter_files(folder), names)
        for second_name in self._lora.ties:  # peft stores a tied weight twice
            self._tensors.pop(self._lora.peft_key(second_name), None)
        if self._tensors.keys() != shapes.keys():
            self._tensors = _converted(self._tensors, peft_model, folder)
        if unused := self._tensors.keys() - shapes.keys():
            raise UserError(
                f"model.adapter: {folder} holds {min(unused)}, which its config does not train in this model. "
                "Check that it was made for model.name_or_path."
            )
        for key, shape in shapes.items():
            check_stored(key, shape, tuple(self._tensors[key].shape) if key in self._tensors else None, str(folder))

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        if name not in self._shapes:
            return self._base.read(name, shape, box)
        stored = from_peft(name, self._tensors[self._lora.peft_key(name)].contiguous(), shape)
        return box.of(stored.contiguous()).clone()


class TrainedWeights:
    """A checkpoint's tensors where it has them, and the base model's for the rest."""

    def __init__(self, base: TensorSource, stored: TensorSource, lora: Lora, buffers: Iterable[str] = ()) -> None:
        """`buffers` names the buffers to read from the checkpoint: the base model's fingerprint does not cover them."""
        self._base, self._stored, self._names = base, stored, {*lora.shapes, *buffers}
        self.packings = packings_of(base)

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        return (self._stored if name in self._names else self._base).read(name, shape, box)


class MergedWeights:
    """The plain model's weights, each with its adapter added, in fp32."""

    def __init__(self, weights: TensorSource, lora: Lora) -> None:
        self.packings: dict[str, Packing] = {}
        self._weights, self._lora = weights, lora

    def except_packed(self) -> tuple["MergedWeights", dict[str, Target]]:
        """These weights without the adapters that a packed weight cannot take in, and those adapters' targets."""
        lora = self._lora
        apart = {name: target for name, target in lora.targets.items() if name in lora.packed}
        merged = {name: target for name, target in lora.targets.items() if name not in apart}
        weights = MergedWeights(self._weights, replace(lora, targets=merged))
        weights.packings = {name: each for name, each in packings_of(self._weights).items() if name in lora.packed}
        return weights, apart

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        values = self._weights.read(name, shape, box)
        module, _, attribute = name.rpartition(".")
        if attribute == "weight" and module in self._lora.tokens:
            return self._with_rows(values, module, box)
        if (target := self._lora.targets.get(name)) is None:
            return values
        A, B = (read_full(self._weights, factor_name(name, each), target.factor_shape(each)).float() for each in "AB")
        return values.float() + box.of(target.delta(A, B).contiguous())

    def _with_rows(self, values: Tensor, module: str, box: Box) -> Tensor:
        name, values = self._lora.rows_name(module), values.to(torch.float32, copy=True)
        rows = read_full(self._weights, name, tuple(self._lora.rows[name]))
        for token, row in zip(self._lora.tokens[module], rows, strict=True):
            if token in box.rows:
                values[token - box.rows.start] = row[box.columns.start : box.columns.stop]
        return values


def adapter_files(folder: Path) -> FileSource:
    older = folder / "adapter_model.bin"
    if older.is_file() and not (folder / WEIGHTS_FILE).is_file():
        return StateDictSource([older], str(folder))
    return SafetensorsSource([folder / WEIGHTS_FILE], str(folder))


def _peft_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(to_peft(name, torch.empty(shape, device="meta")).shape)


def _stored_tensors(files: FileSource, names: TextNames | None) -> dict[str, Tensor]:
    """The adapter's tensors, by their keys in any multimodal model, without the copies that peft does not load."""
    keys = {key: key for key in files.shapes if not _COPIES.search(key)}
    if names and names.are_used_by(keys):
        keys = {renamed_key(key, names.to_full) or key: key for key in keys}
    elif names:  # an export has both sets of names
        twins = {twin for key in keys if (twin := renamed_key(key, names.to_text)) != key}
        keys = {key: key for key in keys if key not in twins}
    # The factors are small, and may be more than a process can keep mapped.
    return {new: files.mapped(key).clone() if ".lora_" in key else files.mapped(key) for new, key in keys.items()}


def _converted(tensors: dict[str, Tensor], peft_model: Any, folder: Path) -> dict[str, Tensor]:
    """Convert, as peft does, an adapter from transformers 4, which had other names and a layer for each expert."""
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers as convert

    try:
        return convert(peft_model, peft_model.active_peft_config, tensors)
    except Exception as error:  # each operation fails in its own way
        raise UserError(
            f"model.adapter: peft cannot convert the tensors of {folder} for this model: {error}"
        ) from error
