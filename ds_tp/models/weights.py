"""The source from which each rank reads its shards of a model's initial weights."""

import hashlib
from collections import defaultdict
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ds_tp import hub
from ds_tp.config import ModelConfig
from ds_tp.errors import UserError
from ds_tp.hf.config import meta_model, read_hf_config, read_quantization
from ds_tp.hf.conversion import ConvertedSource, GrownWeights, grown_tensors
from ds_tp.hf.empty import empty_model
from ds_tp.hf.fields import HfConfig
from ds_tp.hf.file_hashes import file_hashes
from ds_tp.hf.initialization import RandomWeights
from ds_tp.hf.quantization import NF4_ON_LOADING, Quantization
from ds_tp.hf.quantized_weights import QuantizedFiles, RoundedWeights
from ds_tp.models.blocks.split import is_transposed
from ds_tp.models.lora.peft_model import describe
from ds_tp.models.lora.sources import FreshAdapters, PeftAdapters, adapter_files
from ds_tp.models.lora.text_names import text_names
from ds_tp.models.packing import packable_weights, packings_for
from ds_tp.models.spec import pattern_of
from ds_tp.models.trainable import select_trained
from ds_tp.sharding.placement import Box
from ds_tp.sharding.source import FileSource, SafetensorsSource, StateDictSource, TensorSource

_COMPARED_ROWS = 4096  # at a time


def open_model(model: ModelConfig | str, seed: int = 0) -> tuple[nn.Module, TensorSource]:
    """The transformers model on the meta device, for `parallelize`, and its weights, for `initialize`.

    With LoRA, the model is a `PeftModel`.
    """
    model = ModelConfig(name_or_path=model) if isinstance(model, str) else model
    hf_config = read_hf_config(model)
    hf_config.name_or_path = hub.absolute_name(model.name_or_path or "")  # an export finds the tokenizer by it
    return select_trained(empty_model(hf_config), model), initial_weights(model, hf_config, seed)


def initial_weights(model: ModelConfig, hf_config: HfConfig, seed: int, *, check: bool = False) -> TensorSource:
    """The weights that training starts from. With `check`, a missing tensor is an error now, not when it is read."""
    base = base_weights(model, hf_config, seed, check=check)
    if model.adapter is not None:
        names = text_names(empty := meta_model(hf_config))
        return PeftAdapters(base, Path(model.adapter), select_trained(empty, model), names)
    return FreshAdapters(base, seed) if model.has_lora else base


def base_weights(model: ModelConfig, hf_config: HfConfig, seed: int, *, check: bool = False) -> TensorSource:
    """The initial weights without any adapter."""
    weights = unrounded_weights(model, hf_config, seed, check=check)
    stays_packed = model.has_lora and (model.quantize or read_quantization(model))
    return rounded_weights(weights, model, hf_config) if stays_packed else weights


def rounded_weights(
    weights: TensorSource, model: ModelConfig, hf_config: HfConfig, only: Container[str] | None = None
) -> TensorSource:
    """Quantise weights that are not stored so: random ones as the model's config says, and any others to NF4."""
    if (quantization := read_quantization(model)) and model.init == "pretrained":
        return weights
    packings = packings_for(meta_model(hf_config), quantization or NF4_ON_LOADING)
    if model.quantize and not packings:
        raise UserError(
            f"model.quantize: a {hf_config.model_type} model has no plain linear layers or experts to round. Remove it."
        )
    return RoundedWeights(weights, {name: packings[name] for name in packings if only is None or name in only})


def unrounded_weights(model: ModelConfig, hf_config: HfConfig, seed: int, *, check: bool = False) -> TensorSource:
    """The base model's weights as they are stored or drawn."""
    if (files := _weight_files(model)) is None:
        return RandomWeights(hf_config, seed)
    weights = PretrainedWeights(files, empty := meta_model(hf_config), read_quantization(model))
    grown = grown_tensors(empty, weights.shapes) if model.sets_vocabulary else {}
    if grown and model.has_lora:
        _check_new_rows_are_saved(model, hf_config, grown)
    if check:
        weights.check_complete(skipped=grown)
    return GrownWeights(weights, grown) if grown else weights


def weights_fingerprint(model: ModelConfig) -> str:
    """A hash of every byte of the pretrained weights and of a stored adapter, wherever their files lie."""
    adapter = adapter_files(Path(model.adapter)) if model.adapter else None
    if not (sources := list(filter(None, [_weight_files(model), adapter]))):
        return "random"
    hashes = file_hashes([path for files in sources for path in files.paths])
    return hashlib.sha256("".join(hashes).encode()).hexdigest()


def open_files(files: list[Path], origin: str) -> FileSource:
    return (SafetensorsSource if files[0].suffix == ".safetensors" else StateDictSource)(files, origin)


class PretrainedWeights(ConvertedSource):
    """A tied weight may be stored under any of its names. Tables that transformers never saves are computed."""

    def __init__(self, files: FileSource, model: Any, quantization: Quantization | None = None) -> None:
        has_conv1d = any(map(is_transposed, model.modules()))
        super().__init__(QuantizedFiles(files, quantization, has_conv1d=has_conv1d) if quantization else files, model)
        packable = {name: weight.shape for name, _, weight in packable_weights(model)} if quantization else {}
        self.packings = {name: each for name, each in self.packings.items() if packable.get(name) == each.shape}
        self._needed = model.state_dict()
        self._computed = RandomWeights(model.config, seed=0)
        self._unsaved = set(model._keys_to_ignore_on_save or ()) - self.shapes.keys()
        names = defaultdict(list)
        for name, tensor in model.state_dict(keep_vars=True).items():
            names[tensor].append(name)
        for tied in names.values():
            self._tie(tied)

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        values = self._computed.read(name, shape, box) if name in self._unsaved else super().read(name, shape, box)
        if values.itemsize == 1 and self._needed[name].is_floating_point() and not self.is_packed(name, shape):
            raise UserError(
                f"{name} is {values.dtype} in {self.files.origin}, with no scales that the model's quantization_config "
                "describes. Start from unquantised weights, or leave that block as the model ships it."
            )
        return values

    def check_complete(self, skipped: Container[str] = ()) -> None:
        read = set()
        for name, tensor in self._needed.items():
            if name not in self._unsaved and name not in skipped:
                self.check(name, shape := tuple(tensor.shape))
                if tensor.ndim > 1 and tensor.numel() and (kind := pattern_of(name)) not in read:
                    read.add(kind)  # one of each kind shows whether the files are quantised
                    self.read(name, shape, Box(range(1), range(1)))

    def _tie(self, names: list[str]) -> None:
        if not (stored := [name for name in names if name in self.shapes]):
            return
        first, shape = stored[0], self.shapes[stored[0]]
        rows, columns = Box.full(shape)
        boxes = [Box(rows[top : top + _COMPARED_ROWS], columns) for top in rows[::_COMPARED_ROWS]]
        for name in stored[1:]:
            if not all(torch.equal(self.read(first, shape, box), self.read(name, shape, box)) for box in boxes):
                raise UserError(
                    f"{self.files.origin} ties its embeddings but stores a different {name}. "
                    "Set model.overrides.tie_word_embeddings=false."
                )
        for name in set(names) - set(stored):
            self.alias(name, first)


def _check_new_rows_are_saved(model: ModelConfig, hf_config: HfConfig, grown: Iterable[str]) -> None:
    """Refuse new tokens that the adapter would not save: they would never train, and would be lost with the run."""
    saved = describe(select_trained(meta_model(hf_config), model)).saved
    if left_out := [name for name in grown if name not in saved]:
        raise UserError(
            f"model.overrides.vocab_size adds tokens, but the adapter would not hold {left_out[0]}. "
            "List the embedding and the head in model.lora.modules_to_save."
        )


def _weight_files(model: ModelConfig) -> FileSource | None:
    """The files of the pretrained weights, or None for random weights."""
    if model.init == "random" or model.name_or_path is None:
        return None
    if not (files := hub.weight_files(model.name_or_path)):
        raise UserError(
            f"{model.name_or_path!r} has no model.safetensors or pytorch_model.bin. "
            "Save it again with transformers, or set model.init=random."
        )
    return open_files(files, model.name_or_path)
