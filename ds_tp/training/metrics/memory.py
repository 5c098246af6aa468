"""Measuring a rank's memory: its peak, and the activations that it holds from forward to backward."""

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from ds_tp.comm.host import peak_host_bytes
from ds_tp.comm.meter import in_autograd
from ds_tp.kernels.packed import PackedWeight


def peak_memory(device: torch.device) -> int:
    """Return the peak bytes that this process has held on its device."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_host_bytes()


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. The CPU's allocator raises a plain `RuntimeError`, so its text is checked."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


@dataclass(eq=False)
class _Saved:
    tensor: Tensor


class ActivationMeter:
    """Measures the peak bytes that autograd saves inside a `with` block. Each storage counts once; weights do not."""

    def __init__(self) -> None:
        self.peak_bytes = 0
        self._bytes = 0
        self._holders: Counter[torch.UntypedStorage] = Counter()
        self._hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, lambda saved: saved.tensor)

    def __enter__(self) -> Self:
        self._hooks.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._hooks.__exit__(*error)

    def _pack(self, tensor: Tensor) -> _Saved:
        if isinstance(tensor, nn.Parameter | PackedWeight) or isinstance(tensor._base, nn.Parameter):
            return _Saved(tensor)  # not detached: ZeRO-3 swaps a parameter's data before backward
        if in_autograd():  # a recomputation, which is freed again at once
            return _Saved(tensor.detach())
        saved, storage = _Saved(tensor.detach()), tensor.untyped_storage()
        self._holders[storage] += 1
        if self._holders[storage] == 1:
            self._bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self._bytes)
        weakref.finalize(saved, self._release, storage)
        return saved

    def _release(self, storage: torch.UntypedStorage) -> None:
        self._holders[storage] -= 1
        if not self._holders[storage]:
            del self._holders[storage]
            self._bytes -= storage.nbytes()
