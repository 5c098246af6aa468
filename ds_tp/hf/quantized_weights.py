"""Quantised weights, as they ship or rounded while they are read. Any box of one can be read alone.

A source gives such a weight in two forms, told apart by the shape that is asked for: decoded to fp32, or as the blocks
of `kernels/packed.py`. Its `packings` list the weights that it has in both.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ds_tp.errors import UserError
from ds_tp.hf.quantization import Quantization
from ds_tp.kernels.packed import BlockFormat, Scheme, scales_of_exponents
from ds_tp.sharding.placement import Box
from ds_tp.sharding.source import FileSource, TensorSource, check_stored, read_full
from ds_tp.sharding.splits import covering, scaled

MXFP4 = BlockFormat("mxfp4", 32)
_NF4 = BlockFormat("nf4", 64)
_FP8_WIDTH = 128  # of the blocks in which a matrix with a single scale is held
_NF4_STATE = ".quant_state.bitsandbytes__nf4"
_NF4_PARTS = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", _NF4_STATE)


@dataclass(frozen=True)
class Packing:
    """How a matrix, or a stack of them, is packed. With `is_transposed`, its blocks run down its columns."""

    format: BlockFormat
    shape: tuple[int, ...]
    is_transposed: bool = False

    @classmethod
    def of(
        cls, scheme: Scheme, shape: tuple[int, ...], is_transposed: bool, block: tuple[int, int] | None = None
    ) -> "Packing":
        """The usual packing of a scheme, with FP8's `block`.

        bitsandbytes' blocks run on from row to row. Where they do, smaller ones that end with each row replace them.
        """
        width = shape[-2 if is_transposed else -1]
        sizes = {"nf4": math.gcd(_NF4.size, width), "mxfp4": MXFP4.size, "fp8": block[1] if block else _FP8_WIDTH}
        return cls(BlockFormat(scheme, sizes[scheme]), shape, is_transposed)

    @property
    def matrix(self) -> tuple[int, int]:
        """The rows and the width of one matrix, with the blocks along its rows."""
        return (self.shape[-1], self.shape[-2]) if self.is_transposed else (self.shape[-2], self.shape[-1])

    @property
    def packed_shape(self) -> tuple[int, ...]:
        rows, width = self.matrix
        return *self.shape[:-2], rows, math.ceil(width / self.format.size), self.format.nbytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.packed_shape)

    @property
    def bytes_per_value(self) -> float:
        return self.nbytes / math.prod(self.shape)


def packings_of(source: object) -> Mapping[str, Packing]:
    """The tensors that a source can also give packed. Most sources have none."""
    return getattr(source, "packings", {})


class _Quantized(NamedTuple):
    packing: Packing
    blocks: Callable[[int, Box], Tensor]  # from a matrix's place in its stack, and a box of its rows and blocks

    def read(self, shape: tuple[int, ...], box: Box) -> Tensor:
        read = self._packed if shape == self.packing.packed_shape else self._decoded
        if len(self.packing.shape) == 2:
            return read(0, box)
        full, wanted = Box.full(shape[1:]), slice(box.columns.start, box.columns.stop)
        return torch.stack([read(matrix, full).flatten()[wanted] for matrix in box.rows])

    def _packed(self, matrix: int, box: Box) -> Tensor:
        blocks, within = covering(box.columns, self.packing.format.nbytes)
        return self.blocks(matrix, Box(box.rows, blocks)).flatten(1)[:, within.start : within.stop]

    def _decoded(self, matrix: int, box: Box) -> Tensor:
        format, is_transposed = self.packing.format, self.packing.is_transposed
        rows, columns = reversed(box) if is_transposed else box
        blocks, within = covering(columns, format.size)
        values = format.decode(self.blocks(matrix, Box(rows, blocks)), within, torch.float32, once=True)
        return values.T.contiguous() if is_transposed else values


class QuantizedFiles:
    """A quantised checkpoint's files, with the keys and shapes that they would have if they were not quantised."""

    def __init__(self, files: FileSource, quantization: Quantization, *, has_conv1d: bool = False) -> None:
        """`has_conv1d` is for GPT-2's layers, which bitsandbytes stores transposed."""
        self._files, self._block, self._has_conv1d = files, quantization.block, has_conv1d
        self.origin, self.shapes = files.origin, dict(files.shapes)
        self._quantized: dict[str, _Quantized] = {}
        add = {"fp8": self._add_fp8, "mxfp4": self._add_mxfp4, "nf4": self._add_nf4}[quantization.scheme]
        for key in files.shapes:
            add(key)
        self.packings = {key: tensor.packing for key, tensor in self._quantized.items()}

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        if (tensor := self._quantized.get(name)) is None:
            return self._files.read(name, shape, box)
        if shape != tensor.packing.packed_shape:
            check_stored(name, shape, self.shapes[name], self.origin)
        return tensor.read(shape, box)

    def mapped(self, name: str) -> Tensor:
        """A full tensor. It is memory-mapped unless it has to be decoded."""
        return read_full(self, name, self.shapes[name]) if name in self._quantized else self._files.mapped(name)

    def _add(self, key: str, tensor: _Quantized, *parts: str) -> None:
        for part in parts:
            self.shapes.pop(part, None)
        self._quantized[key], self.shapes[key] = tensor, tensor.packing.shape

    def _add_fp8(self, key: str) -> None:
        """The scales are a grid of blocks. DeepSeek-V4 keeps its experts among these as MXFP4, in int8."""
        module, shapes = key.removesuffix(".weight"), self._files.shapes
        names = f"{key}_scale_inv", f"{module}.scale", f"{module}.qscale_weight"
        if (scale_key := next(filter(shapes.__contains__, names), None)) is None or len(shapes[key]) not in (2, 3):
            return
        (*stack, rows, width), dtype = shapes[key], self._files.mapped(key).dtype
        if dtype == torch.int8 and self._files.mapped(scale_key).itemsize == 1:
            packing, height = Packing(MXFP4, (*stack, rows, 2 * width)), 1
        elif dtype == torch.float8_e4m3fn:
            packing, height = Packing.of("fp8", shapes[key], False, self._block), self._block[0] if self._block else 1
        else:
            return
        # The grid alone cannot give the size of a block, as the last one may be short.
        grid = (*stack, math.ceil(rows / height), packing.packed_shape[-2])
        if shapes[scale_key] != grid and math.prod(shapes[scale_key]) != math.prod(stack):
            raise UserError(
                f"{scale_key} has shape {shapes[scale_key]} in {self.origin}, but blocks of {height} x "
                f"{packing.format.size} need {grid}. Correct quantization_config.weight_block_size."
            )
        blocks = partial(self._blocks_of_grid, key, scale_key, packing, height)
        self._add(key, _Quantized(packing, blocks), scale_key, f"{module}.activation_scale")

    def _add_mxfp4(self, key: str) -> None:
        name, shapes = key.removesuffix("_blocks"), self._files.shapes
        if name != key and len(shapes[key]) == 4:
            (experts, rows, count, _), scale_key = shapes[key], f"{name}_scales"
            self._files.check(key, (experts, rows, count, MXFP4.code_bytes))
            self._files.check(scale_key, (experts, rows, count))
            packing = Packing(MXFP4, (experts, count * MXFP4.size, rows), is_transposed=True)
            self._add(
                name, _Quantized(packing, partial(self._blocks_of_grid, key, scale_key, packing, 1)), key, scale_key
            )

    def _blocks_of_grid(self, key: str, scale_key: str, packing: Packing, height: int, matrix: int, box: Box) -> Tensor:
        """Each row gets a copy of the scales that `height` rows share, so that rows can be cut anywhere."""
        format, (rows, count, _), matrices = packing.format, packing.packed_shape[-3:], math.prod(packing.shape[:-2])
        codes = self._files.mapped(key).view(torch.uint8).reshape(matrices, rows, -1)[matrix]
        grid = self._files.mapped(scale_key).reshape(matrices, -1)[matrix]
        grid = grid.view(torch.uint8) if grid.itemsize == 1 else grid.float()
        grid = grid.expand(math.ceil(rows / height) * count).reshape(-1, count)  # there may be one scale for all
        scales = grid[_indices(box.rows) // height, _slice(box.columns)]
        scales = scales_of_exponents(scales) if format.scheme == "fp8" and scales.itemsize == 1 else scales
        return format.join(codes[_slice(box.rows), _slice(scaled(box.columns, format.code_bytes))], scales)

    def _add_nf4(self, key: str) -> None:
        if key + _NF4_STATE not in self._files.shapes:
            return
        try:
            state = json.loads(self._files.mapped(key + _NF4_STATE).numpy().tobytes())
            (rows, width), size = state["shape"], state["blocksize"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{key}{_NF4_STATE} cannot be read in {self.origin}: {error!r}") from error
        if width % 2:
            raise UserError(f"{key} has an odd width in {self.origin}. Start from unquantised weights.")
        self._files.check(f"{key}.absmax", (math.ceil(rows * width / size),))
        shape = (width, rows) if self._has_conv1d else (rows, width)
        packing = Packing(BlockFormat("nf4", math.gcd(size, width)), shape, self._has_conv1d)

        def scales(indices: Tensor) -> Tensor:
            stored = self._files.mapped(f"{key}.absmax")[indices]
            if "nested_offset" not in state:
                return stored.float()
            # Double quantisation: the scales are themselves codes, in blocks with a scale each.
            table, outer = (self._files.mapped(f"{key}.nested_{part}").float() for part in ("quant_map", "absmax"))
            return table[stored.long()] * outer[indices // state["nested_blocksize"]] + state["nested_offset"]

        def blocks(_matrix: int, box: Box) -> Tensor:
            return _blocks_of_flat(packing, self._files.mapped(key), scales, size, box)

        self._add(key, _Quantized(packing, blocks), *(key + part for part in _NF4_PARTS))


class RoundedWeights:
    """Quantises some of a source's weights as they are read. The result does not depend on the boxes asked for."""

    def __init__(self, source: TensorSource, packings: Mapping[str, Packing], dtype: torch.dtype | None = None) -> None:
        """With a `dtype`, the weights are cast to it first, as those of a model that is loaded in it."""
        self._source, self.packings, self._dtype = source, packings, dtype

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        if name not in self.packings:
            return self._source.read(name, shape, box)
        return _Quantized(self.packings[name], partial(self._blocks, name)).read(shape, box)

    def _blocks(self, name: str, matrix: int, box: Box) -> Tensor:
        packing = self.packings[name]
        format, full = packing.format, Box.full(packing.matrix)
        if format.scheme == "nf4" and format != _NF4:  # its blocks cross the ends of rows, as in bitsandbytes
            codes, scales = _NF4.encode(self._values(name, matrix, full).reshape(1, -1))
            return _blocks_of_flat(packing, codes, scales[0].__getitem__, _NF4.size, box)
        wanted = full.intersect(Box(box.rows, scaled(box.columns, format.size)))
        return format.join(*format.encode(self._values(name, matrix, wanted)))

    def _values(self, name: str, matrix: int, box: Box) -> Tensor:
        shape, is_transposed = (packing := self.packings[name]).shape, packing.is_transposed
        box = Box(*reversed(box)) if is_transposed else box
        if len(shape) == 2:
            values = self._source.read(name, shape, box)
        else:
            expert = self._source.read(name, shape, Box.full(shape)._replace(rows=range(matrix, matrix + 1)))
            values = box.of(expert.view(shape[1:]))
        values = values.to(self._dtype or values.dtype)
        return values.T.contiguous() if is_transposed else values


def _blocks_of_flat(packing: Packing, codes: Tensor, scales: Callable[[Tensor], Tensor], size: int, box: Box) -> Tensor:
    """Cut a box out of bitsandbytes' form: the flattened matrix's codes, and a scale for every `size` of them."""
    format, (rows, width) = packing.format, packing.matrix
    codes = codes.flatten().view(torch.uint8)[: rows * width // 2].view(rows, -1)
    starts = _indices(box.rows)[:, None] * width + _indices(box.columns) * format.size
    return format.join(codes[_slice(box.rows), _slice(scaled(box.columns, format.code_bytes))], scales(starts // size))


def stacked_packing(parts: list[Packing], shape: tuple[int, ...]) -> Packing | None:
    """The packing of a tensor whose rows are those of these parts, if they are all packed alike."""
    first = replace(parts[0], shape=shape)
    return first if not first.is_transposed and all(replace(part, shape=shape) == first for part in parts) else None


def _slice(span: range) -> slice:
    return slice(span.start, span.stop)


def _indices(span: range) -> Tensor:
    return torch.arange(span.start, span.stop, device="cpu")
