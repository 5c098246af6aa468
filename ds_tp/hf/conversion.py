"""Between a model's tensors and those in its files, which may be renamed, stacked, fused or split.

transformers' own conversion mapping says how. It converts whole state dicts, so here it is given one group of tensors
at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from ds_tp.errors import UserError
from ds_tp.hf.quantized_weights import Packing, QuantizedFiles, packings_of, stacked_packing
from ds_tp.sharding.placement import Box
from ds_tp.sharding.source import FileSource, check_stored, read_full

Shapes = Mapping[str, tuple[int, ...]]
Keys = tuple[tuple[str, str], ...]
"""Stored tensors, each as the converter's pattern that it matches, and its key."""
_ROWS = 4096  # read at a time, for their mean
_BY_EXPERT = [(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]
_BY_ROWS = [(Concatenate, 0)]


@dataclass(eq=False)
class _Group:
    """Stored tensors that a converter turns into the model's tensor `name`, and perhaps into its siblings."""

    name: str
    converter: Any
    keys: Keys
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of the results

    @property
    def steps(self) -> list[tuple[type, int | None]]:
        """The kind of each of the converter's operations, and its dimension."""
        return [(type(step), getattr(step, "dim", None)) for step in self.converter.operations]


class _Conversion:
    """How stored tensors of these shapes make up a model, which may be on the meta device."""

    def __init__(self, model: Any, stored: Shapes, origin: str) -> None:
        self.model, self._stored = model, stored
        self.renamed: dict[str, str] = {}  # the key of each tensor that is stored as it is
        self.unused_keys: list[str] = []
        transforms, names = get_model_conversion_mapping(model), model.state_dict()
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        matches = defaultdict(list)
        for key in sorted(stored, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
            if name not in names and key in names:
                name, pattern = key, None
            if name in names and pattern is None:
                self.renamed.setdefault(name, key)
            elif name in names and pattern is not None:
                matches[name].append((pattern, key))
            else:
                self.unused_keys.append(key)
        groups = {name: _Group(name, by_pattern[keys[0][0]], tuple(keys)) for name, keys in matches.items()}
        for group in groups.values():
            try:
                results = self.convert(group, group.keys, lambda key: torch.empty(stored[key], device="meta"))
            except Exception as error:  # each operation fails in its own way
                raise UserError(f"{origin} lacks part of the tensor {group.name}: {error}") from error
            group.shapes = {name: tuple(result.shape) for name, result in results.items()}
        self.converted = {name: group for group in groups.values() for name in group.shapes}
        self.used = [transform for transform in transforms if transform.was_used()]

    def convert(self, group: _Group, keys: Keys, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        for pattern, key in keys:
            group.converter.collected_tensors[pattern].append(read(key))
        results = group.converter.convert(group.name, model=self.model, config=self.model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

    def row_blocks(self, name: str) -> Iterable[tuple[range, Keys]]:
        """Ranges of a converted tensor's rows, each with the stored tensors that are enough to compute it."""
        group = self.converted[name]
        if group.steps in _BY_EXPERT:  # a row per expert
            lists = defaultdict(list)
            for pattern, key in group.keys:
                lists[pattern].append((pattern, key))
            return ((range(row, row + 1), keys) for row, keys in enumerate(zip(*lists.values(), strict=True)))
        if group.steps == _BY_ROWS:
            keys = sorted(group.keys, key=lambda pair: group.converter.source_patterns.index(pair[0]))
            ends = list(accumulate((self._stored[key][0] for _, key in keys), initial=0))
            return ((range(ends[at], ends[at + 1]), (pair,)) for at, pair in enumerate(keys))
        return [(Box.full(group.shapes[name]).rows, group.keys)]

    def packings(self, stored: Mapping[str, Packing]) -> dict[str, Packing]:
        """The tensors that can be made without decoding: those whose rows are whole rows of packed ones."""
        packings = {name: stored[key] for name, key in self.renamed.items() if key in stored}
        for name, group in self.converted.items():
            if group.steps in (*_BY_EXPERT, _BY_ROWS) and all(key in stored for _, key in group.keys):
                packing = stacked_packing([stored[key] for _, key in group.keys], group.shapes[name])
                packings |= {name: packing} if packing else {}
        return packings


class ConvertedSource:
    """A model's files, read by the model's parameter names. A box reads only the stored tensors that it needs."""

    def __init__(self, files: FileSource | QuantizedFiles, model: Any) -> None:
        self.files, self._conversion = files, _Conversion(model, files.shapes, files.origin)
        self.shapes = {name: files.shapes[key] for name, key in self._conversion.renamed.items()}
        self.shapes |= {name: group.shapes[name] for name, group in self._conversion.converted.items()}
        self.packings = self._conversion.packings(packings_of(files))
        self._aliases: dict[str, str] = {}
        self._convert = lru_cache(maxsize=1)(self._read_converted)  # a rank reads one tensor in several boxes

    @property
    def transforms(self) -> list[Any]:
        """The conversions of transformers that these files need."""
        return self._conversion.used

    @property
    def keys(self) -> Mapping[str, str]:
        """The stored key of each tensor that needs no conversion, by its name in the model."""
        return self._conversion.renamed

    @property
    def unused_keys(self) -> list[str]:
        """The keys of the stored tensors that are not part of the model."""
        return self._conversion.unused_keys

    def alias(self, name: str, stored_name: str) -> None:
        self.shapes[name], self._aliases[name] = self.shapes[stored_name], stored_name

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        check_stored(name, shape, self.shapes.get(name), self.files.origin)

    def is_packed(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether this shape asks for the tensor's packed form."""
        return name in self.packings and shape == self.packings[name].packed_shape

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        if not (is_packed := self.is_packed(name, shape)):
            self.check(name, shape)
        name = self._aliases.get(name, name)
        if name in self._conversion.renamed:
            return self.files.read(self._conversion.renamed[name], shape, box)
        parts = []
        for rows, keys in self._conversion.row_blocks(name):
            block = Box(rows, Box.full(shape).columns)
            if (shared := block.intersect(box)).size:
                values = self._convert(self._conversion.converted[name], keys, is_packed)[name]
                parts.append(values.reshape(block.shape)[shared.within(block)].clone())
        return torch.cat(parts)

    def _read_converted(self, group: _Group, keys: Keys, is_packed: bool) -> dict[str, Tensor]:
        return self._conversion.convert(group, keys, self._read_packed if is_packed else self.files.mapped)

    def _read_packed(self, key: str) -> Tensor:
        return read_full(self.files, key, packings_of(self.files)[key].packed_shape)


class StoredForm:
    """A model's tensors as `save_pretrained` would write them, made a group at a time.

    `transforms` are those with which the model was loaded. None stands for transformers' usual form.
    """

    def __init__(
        self, model: Any, tensors: Mapping[str, Tensor], read: Callable[[str], Tensor], transforms: list[Any] | None
    ) -> None:
        """`tensors` gives the shapes and dtypes, on the meta device, of what `read` returns."""
        model._weight_conversions = transforms
        # Of a tied weight's names, transformers writes the one to which the others are tied.
        given = {model.all_tied_weights_keys.get(name, name): name for name in tensors}
        added = sorted(given.keys() - model.state_dict().keys())  # buffers that a custom loop added keep their names
        named = {name: tensors[given[name]] for name in given if name not in added}
        stored = revert_weight_conversion(model, named)
        self._model, self._read = model, lambda name: read(given[name])
        self._revert = lru_cache(maxsize=1)(self._read_reverted)
        shapes = {key: tuple(tensor.shape) for key, tensor in stored.items()}
        loading = _Conversion(model, shapes, "The export")
        if lost := named.keys() - {*loading.renamed, *loading.converted}:
            raise UserError(f"transformers would not find {min(lost)} again in the form in which it saves this model.")
        # By key, the name of each tensor that is stored as it is.
        self.names = {key: name for name, key in loading.renamed.items()} | {name: name for name in added}
        self._groups = {key: group for group in loading.converted.values() for _, key in group.keys}
        stored = stored | {name: tensors[name] for name in added}
        # Read in this order, each group is converted once.
        self.tensors: dict[str, Tensor] = {key: stored[key] for key in (*self.names, *self._groups)}

    def read(self, key: str) -> Tensor:
        return self._read(self.names[key]) if key in self.names else self._revert(self._groups[key])[key]

    def _read_reverted(self, group: _Group) -> dict[str, Tensor]:
        return revert_weight_conversion(self._model, {name: self._read(name) for name in group.shapes})


def grown_tensors(model: Any, stored: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """The model's shapes of the tensors that have a row for each token, and more rows than are `stored`."""
    tokens = model.config.get_text_config(decoder=True).vocab_size
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if name in stored}
    return {
        name: shape
        for name, shape in shapes.items()
        if shape[:1] == (tokens,) and shape[1:] == stored[name][1:] and stored[name][0] < tokens
    }


class GrownWeights:
    """Adds rows for new tokens to an embedding and a head.

    A new row is the mean of the old ones, so the model starts out predicting the old tokens as before.
    """

    def __init__(self, source: ConvertedSource, grown: dict[str, tuple[int, ...]]) -> None:
        self._source, self.grown, self.packings = source, grown, source.packings
        self._mean_row = cache(self._mean)

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        if name not in self.grown:
            return self._source.read(name, shape, box)
        stored = self._source.shapes[name]
        old = box.intersect(Box.full(stored))
        parts = [self._source.read(name, stored, old).float()] if old.size else []
        if added := len(box.rows) - len(old.rows):
            parts.append(self._mean_row(name)[box.columns.start : box.columns.stop].expand(added, -1))
        return torch.cat(parts)

    def _mean(self, name: str) -> Tensor:
        stored = self._source.shapes[name]
        rows, columns = Box.full(stored)
        blocks = (self._source.read(name, stored, Box(rows[top : top + _ROWS], columns)) for top in rows[::_ROWS])
        return (torch.stack([block.sum(0, dtype=torch.float64) for block in blocks]).sum(0) / len(rows)).float()
