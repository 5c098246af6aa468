"""Large floating-point tensors on the host that hold no values, so that a real model's offloaded state costs nothing.

Memory that is never written is never allocated. This replaces CPU kernels, and is not a dispatch mode, under which
autograd would allocate differently.
"""

import math
import mmap
from contextlib import contextmanager
from functools import partial

import torch

_SMALL, _HUGE = 2**20, 2**30  # bytes
_MAP_NORESERVE = 0x4000  # or Linux refuses a mapping that is larger than the machine's memory


@contextmanager
def without_host_values():
    replacements = {
        **dict.fromkeys(("empty.memory_format", "empty_strided"), _empty),
        **dict.fromkeys(("zero_", "fill_.Scalar"), _in_place),
        **dict.fromkeys(("copy_", "add_.Tensor", "mul_.Tensor", "div_.Tensor"), _in_place_with_operand),
        **dict.fromkeys(("_fused_adam_", "_fused_adamw_", "_fused_sgd_"), _optimizer_step),
    }
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, replacement in replacements.items():
            original = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, partial(replacement, original), "CPU", with_keyset=True, allow_override=True)
        yield


def _is_large(tensor):
    return tensor.is_floating_point() and tensor.untyped_storage().nbytes() > _SMALL


def _in_place(original, keys, tensor, *args, **kwargs):
    return tensor if _is_large(tensor) else original.call_boxed(keys, tensor, *args, **kwargs)


def _in_place_with_operand(original, keys, tensor, operand, *args, **kwargs):
    """torch hands a Python kernel a number where the original takes a tensor."""
    if not isinstance(operand, torch.Tensor):
        operand = torch.tensor(operand, dtype=torch.float64 if isinstance(operand, float) else None)
    return _in_place(original, keys, tensor, operand, *args, **kwargs)


def _optimizer_step(*_, **__):
    pass


def _empty(original, keys, size, *strides, dtype=None, pin_memory=None, **options):
    dtype = dtype or torch.get_default_dtype()
    if pin_memory or (nbytes := math.prod(size) * dtype.itemsize) < _HUGE:  # the stub driver maps pinned memory
        return original.call_boxed(keys, size, *strides, dtype=dtype, pin_memory=pin_memory, **options)
    memory = torch.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE), dtype=dtype)
    return memory.resize_(size).as_strided_(size, *strides) if strides else memory.resize_(size)
