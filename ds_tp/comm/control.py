"""Bookkeeping among all ranks. It is not part of training, so the meter leaves it out."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ds_tp.comm.meter import naming_failures
from ds_tp.errors import RunError, UserError

Result = TypeVar("Result")


def on_every_rank(task: str, action: Callable[[], Result]) -> list[Result]:
    """Run `action` on every rank and gather the results. If it raises a known error on one rank, all raise it."""
    outcome: tuple[Any, Exception | None]
    try:
        outcome = action(), None
    except (UserError, RunError) as error:
        outcome = None, error
    except OSError as error:
        outcome = None, RunError(f"{task} failed on rank {dist.get_rank()}: {error}")
    outcomes: list[Any] = [None] * dist.get_world_size()
    with naming_failures(f"{task}, which all ranks must call,"):
        dist.all_gather_object(outcomes, outcome)
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]


def on_first_rank(task: str, action: Callable[[], Result]) -> Result:
    """Run `action` on rank 0, and give all ranks its result or its error."""
    return on_every_rank(task, action if dist.get_rank() == 0 else lambda: None)[0]  # type: ignore[return-value]


def all_equal(value: Any, ranks: Sequence[int], timeout: timedelta) -> bool:
    """Whether these ranks, which must all call it, hold the same value. It uses the job's store, not a device."""
    if len(ranks) == 1:
        return True
    assert dist.group.WORLD is not None
    store = dist.PrefixStore(f"ds_tp/{ranks[0]}-{ranks[-1]}/{len(ranks)}", dist.group.WORLD.get_group_store())
    with naming_failures("Comparing the ranks' inputs"):
        turn, place = divmod(store.add("arrivals", 1) - 1, len(ranks))
        keys, verdict = [f"{turn}/{each}" for each in range(len(ranks))], f"{turn}/verdict"
        store.set(keys[place], str(_checksum(value)))
        if place == len(ranks) - 1:  # the last rank to arrive compares the values, and deletes old keys
            store.set(verdict, str(len(set(store.multi_get(keys)))))
            for key in (*keys, f"{turn - 1}/verdict"):
                store.delete_key(key)
        store.wait([verdict], timeout)
        return store.get(verdict) == b"1"


def _checksum(value: Any) -> int:
    """A checksum of a tensor, or of a mapping or list of them. Any other value is hashed by its `repr`."""
    if isinstance(value, Tensor):
        value = value.shape, zlib.crc32(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    elif isinstance(value, Mapping | list | tuple):
        value = list(map(_checksum, sorted(value.items()) if isinstance(value, Mapping) else value))
    return zlib.crc32(repr(value).encode())
