"""Keeping the tensors that checkpointed layers save in pinned host memory, between forward and backward.

The copies run on a stream of their own. The computing stream allocates and frees all device memory, and waits for a
tensor's copy before it frees it. So the host may run far ahead of the device, and the allocator still reuses memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

_PIECE_BYTES = 2**26  # torch rounds each pinned allocation up to a power of two


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


class _HostCopy:
    """A tensor's copy on the host. Sending it there starts at once."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._device, self._copied = tensor.shape, tensor.device, None
        self._on_device: Tensor | None = tensor.detach().reshape(-1)
        pieces = self._pieces(self._on_device)
        self._on_host = [torch.empty(len(each), dtype=each.dtype, pin_memory=each.is_cuda) for each in pieces]
        self._copy(self._on_host, pieces)

    def release(self) -> Tensor | None:
        """Stop holding the tensor on the device, and return it. Whatever the device does next comes after its copy."""
        if self._copied is not None:
            torch.get_device_module(self._device).current_stream(self._device).wait_event(self._copied)
        tensor, self._on_device, self._copied = self._on_device, None, None
        return None if tensor is None else tensor.view(self._shape)

    def prefetch(self) -> None:
        if self._on_device is None:
            self._on_device = torch.empty(self._shape.numel(), dtype=self._on_host[0].dtype, device=self._device)
            self._copy(self._pieces(self._on_device), self._on_host)

    def __del__(self) -> None:
        self.release()  # a backward pass may stop before it needs what was prefetched

    @staticmethod
    def _pieces(flat: Tensor) -> list[Tensor]:
        return [*flat.split(_PIECE_BYTES // flat.itemsize)]

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        accelerator, stream = torch.get_device_module(self._device), _copy_stream(self._device)
        stream.wait_stream(accelerator.current_stream(self._device))
        with accelerator.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._copied = stream.record_event()


class Offloader:
    """Offloads what the layers of one forward pass save. A layer's backward fetches the input of the layer before."""

    def __init__(self) -> None:
        self._previous: list[_HostCopy] = []

    @contextmanager
    def layer(self) -> Iterator[None]:
        """The first tensor that is saved inside must be the layer's input."""
        previous, copies = self._previous, list[_HostCopy]()
        ahead = previous[:1]

        def pack(tensor: Tensor) -> _HostCopy | Tensor:
            if not tensor.numel():  # some versions of torch's checkpoint save such a placeholder first
                return tensor
            copies.append(_HostCopy(tensor))
            return copies[-1]

        def unpack(copy: _HostCopy | Tensor) -> Any:
            if isinstance(copy, Tensor):
                return copy
            for each in [*copies, *ahead] if copy is copies[0] else [copy]:
                each.prefetch()
            return copy.release()

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
        for copy in (*previous[1:], *copies[:1]):  # each has had a layer's time to travel
            copy.release()
        self._previous = copies
