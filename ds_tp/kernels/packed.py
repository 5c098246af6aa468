"""Frozen weights that stay quantised in memory, and are decoded for one operation at a time.

Every scheme is held in one form: each row of a matrix is a run of blocks, and a block's bytes are its codes followed by
its scale. A packed matrix is thus a uint8 tensor of `[rows, blocks, bytes]`, which can be cut, stacked and partitioned
like any other, and a value is `table[code] * scale`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ds_tp.kernels.forms import maybe_compiled

Scheme = Literal["fp8", "mxfp4", "nf4"]

_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign
_NF4 = (  # the quantiles of a normal distribution that QLoRA published
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_EXPONENT_BIAS = 127
_PLAIN_VALUES = 2**21  # converted at a time by plain torch code, whose temporaries are in 32 bits
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class BlockFormat:
    """Blocks of `size` values. MXFP4's scale is one byte, a power of two. The others' is an fp32 number."""

    scheme: Scheme
    size: int

    @property
    def code_bytes(self) -> int:
        return self.size if self.scheme == "fp8" else self.size // 2

    @property
    def nbytes(self) -> int:
        return self.code_bytes + (1 if self.scheme == "mxfp4" else 4)

    def join(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Make `[rows, blocks, bytes]` of each row's code bytes, whose last block may be short, and of its scales."""
        rows, blocks = scales.shape
        codes = F.pad(codes.view(torch.uint8), (0, blocks * self.code_bytes - codes.shape[1]))
        return torch.cat(
            [codes.view(rows, blocks, -1), scales.reshape(-1, 1).view(torch.uint8).view(rows, blocks, -1)], 2
        )

    def encode(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Round each row of values to the nearest codes. Returns what `join` takes."""
        parts = [self._encode_rows(rows) for rows in values.split(max(1, _PLAIN_VALUES // values.shape[1]))]
        codes, scales = map(torch.cat, zip(*parts, strict=True))
        return codes, scales

    def _encode_rows(self, values: Tensor) -> tuple[Tensor, Tensor]:
        blocks = F.pad(values.float(), (0, -values.shape[1] % self.size)).unflatten(1, (-1, self.size))
        by_code = _values_by_code(self.scheme)
        order = by_code.argsort()[: int(by_code.isfinite().sum())]
        levels = by_code[order]
        stored = scales = blocks.abs().amax(2) / levels[-1]
        if self.scheme == "mxfp4":
            stored = (scales.log2().ceil() + _EXPONENT_BIAS).clamp(min=1).to(torch.uint8)
            scales = scales_of_exponents(stored)
        scaled = (blocks * (1 / scales.clamp(min=1e-38))[..., None]).flatten(1)
        codes = order.to(torch.uint8)[torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2)]
        if self.scheme == "fp8":
            return codes, stored
        first, second = codes[:, ::2], codes[:, 1::2]
        return first << 4 | second if self.scheme == "nf4" else second << 4 | first, stored

    def decode(self, blocks: Tensor, columns: range, dtype: torch.dtype, *, once: bool = False) -> Tensor:
        """Decode these columns of `[rows, blocks, bytes]`. What runs only `once` is not worth compiling."""
        tables = _tables(self.scheme, blocks.device)
        return (_in_pieces if once else _decode)(blocks, *tables, self.code_bytes, columns.start, columns.stop, dtype)


def scales_of_exponents(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()


def _values_by_code(scheme: Scheme) -> Tensor:
    if scheme == "fp8":
        return torch.arange(256, dtype=torch.uint8, device=_CPU).view(torch.float8_e4m3fn).float()
    return torch.tensor(_NF4 if scheme == "nf4" else [*_FP4, *(-value for value in _FP4)], device=_CPU)


@cache
def _tables(scheme: Scheme, device: torch.device) -> tuple[Tensor, Tensor]:
    """By the value of a byte: the one or two numbers that it codes, and the scale that it means as an exponent.

    With tables, a GPU needs no instructions for these types.
    """
    with torch.inference_mode(False):  # training may follow
        values, byte = _values_by_code(scheme), torch.arange(256, device=_CPU)
        codes = {"fp8": [byte], "nf4": [byte >> 4, byte & 15], "mxfp4": [byte & 15, byte >> 4]}[scheme]
        return values[torch.stack(codes, 1)].to(device), scales_of_exponents(byte.to(torch.uint8))[:, None].to(device)


def _decoded(
    blocks: Tensor, table: Tensor, powers: Tensor, code_bytes: int, start: int, stop: int, dtype: torch.dtype
) -> Tensor:
    codes, scale = blocks[..., :code_bytes].int(), blocks[..., code_bytes:].int()
    if scale.shape[2] == 1:
        scales = F.embedding(scale[..., 0], powers)
    else:  # Shifts fuse into the kernel, which a view of bytes as a wider type does not.
        scales = reduce(or_, [scale[..., at : at + 1] << 8 * at for at in range(4)]).view(torch.float32)
    return (F.embedding(codes, table).flatten(2) * scales).flatten(1)[:, start:stop].to(dtype).contiguous()


def _in_pieces(
    blocks: Tensor, table: Tensor, powers: Tensor, code_bytes: int, start: int, stop: int, dtype: torch.dtype
) -> Tensor:
    matrix, height = blocks.new_empty(len(blocks), stop - start, dtype=dtype), max(1, _PLAIN_VALUES // (stop - start))
    for rows, piece in zip(matrix.split(height), blocks.split(height), strict=True):
        rows.copy_(_decoded(piece, table, powers, code_bytes, start, stop, dtype))
    return matrix


_decode = maybe_compiled(_decoded, _in_pieces)


class PackedWeight(Tensor):
    """A floating-point tensor to the code that uses it, with no memory but the packed `blocks`.

    It is a strided view of the matrix that `columns` of the blocks would decode to. A view or a cast of it is packed
    too, so autograd saves no decoded copy. Any other operation decodes the rows that the view covers, and drops them.
    """

    blocks: Tensor  # the parameter itself, since ZeRO-3 swaps its data
    format: BlockFormat
    columns: range

    @staticmethod
    def __new__(cls, blocks: Tensor, format: BlockFormat, columns: range, like: Tensor, device: torch.device) -> Any:
        """`like` is a meta tensor with the dtype, the shape and the strides."""
        weight = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        weight.blocks, weight.format, weight.columns = blocks, format, columns
        return weight

    def decode(self) -> Tensor:
        width, offset = len(self.columns), int(self.storage_offset())
        blocks = self.blocks.detach().flatten(0, -3)[offset // width : self._last_element() // width + 1]
        rows = self.format.decode(blocks, self.columns, self.dtype)
        return rows.as_strided(self.shape, self.stride(), offset % width)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.format.scheme}, shape={tuple(self.shape)}, dtype={self.dtype})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, cls) and func._schema.is_mutable:
            raise RuntimeError("A packed weight is frozen, and cannot be changed in place.")
        if isinstance(first, cls) and func.is_view and func is not torch.ops.aten.view.dtype:
            return tree_map_only(Tensor, first._viewed_as, func(first._on_meta(first.dtype), *args[1:], **kwargs))
        if func is torch.ops.aten._to_copy.default and first._is_only_cast(**kwargs):
            return first._viewed_as(first._on_meta(kwargs["dtype"]))
        args, kwargs = tree_map_only(cls, cls.decode, (args, kwargs))
        return func(*args, **kwargs)

    def _is_only_cast(self, dtype: Any = None, device: Any = None, memory_format: Any = None, **_: object) -> bool:
        is_in_place = device in (None, self.device) and memory_format in (None, torch.preserve_format)
        return is_in_place and dtype is not None and dtype.is_floating_point

    def _on_meta(self, dtype: torch.dtype) -> Tensor:
        elements = torch.empty(self._last_element() + 1, dtype=dtype, device="meta")
        return elements.as_strided(self.shape, self.stride(), self.storage_offset())

    def _last_element(self) -> int:
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        return int(self.storage_offset()) + reach

    def _viewed_as(self, like: Tensor) -> Tensor:
        with torch.inference_mode(self.is_inference()):  # a view shares its base's version counter
            return PackedWeight(self.blocks, self.format, self.columns, like, self.device)


def decoded(weight: Tensor) -> Tensor:
    """The weight's values, whether it is packed or not."""
    return weight.decode() if isinstance(weight, PackedWeight) else weight


def decoded_stack(weights: Sequence[Tensor]) -> Tensor:
    """Stack matrices of which some are packed. If all are packed alike, only their bytes are copied."""
    first = weights[0]
    if not isinstance(first, PackedWeight) or not all(_is_packed_like(first, weight) for weight in weights):
        return torch.cat(list(map(decoded, weights)))
    blocks = torch.cat([weight.blocks.detach() for weight in weights])  # type: ignore[attr-defined]
    return first.format.decode(blocks, first.columns, first.dtype)


def _is_packed_like(first: PackedWeight, weight: Tensor) -> bool:
    """Whether the weight is all of its blocks' matrix, and those have the same format and columns as `first`'s."""
    return (
        isinstance(weight, PackedWeight)
        and (weight.format, weight.columns, weight.dtype) == (first.format, first.columns, first.dtype)
        and weight.shape == (len(weight.blocks), len(weight.columns))
        and weight.is_contiguous()
    )
