"""Random weights that are the same in every layout, drawn without making the full tensor."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ds_tp.sharding.placement import Box, placement_of

_TILE = 256


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on every part, and not on the process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def draw_seed() -> int:
    """Draw a seed from torch's CPU generator, so `torch.manual_seed` decides it and recomputation replays it."""
    return int(torch.randint(2**62, (), device="cpu"))


def draw_seed_for(device: torch.device) -> int:
    """Draw a seed from the device's generator. That of a GPU lives on the host, so this launches nothing."""
    if device.type != "cuda":
        return draw_seed()
    generator = torch.cuda.default_generators[device.index]
    generator.set_offset((offset := generator.get_offset()) + 4)  # the least step that it takes
    return derive_seed(generator.initial_seed(), offset)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator inside the block, and restore its state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def normal_box(seed: int, shape: tuple[int, ...], box: Box) -> Tensor:
    """Draw one box of a standard normal tensor. Each tile of the tensor has a separate seed."""
    full = Box.full(shape)
    values = np.empty(box.shape, dtype=np.float32)
    for top in range(box.rows.start // _TILE * _TILE, box.rows.stop, _TILE):
        for left in range(box.columns.start // _TILE * _TILE, box.columns.stop, _TILE):
            tile = Box(full.rows[top : top + _TILE], full.columns[left : left + _TILE])
            drawn = np.random.default_rng([seed, top, left]).standard_normal(tile.shape, dtype=np.float32)
            shared = tile.intersect(box)
            values[shared.within(box)] = drawn[shared.within(tile)]
    return torch.from_numpy(values)


@torch.no_grad()
def init_normal(parameter: Tensor, std: float) -> None:
    """Fill a sharded parameter with its shard of one full random tensor."""
    shard = placement_of(parameter)
    assert shard is not None
    if not parameter.is_meta:
        parameter.copy_(normal_box(draw_seed(), shard.shape, shard.sections[0].full).mul_(std).view(parameter.shape))
