"""Bookkeeping among all ranks. It is not part of training, so the meter leaves it out."""

import json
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


def gather_through_store(
    task: str, key: str, action: Callable[[], Result], conclude: Callable[[list[Result]], None], timeout: timedelta
) -> None:
    """Run `action` on every rank, and then `conclude` on rank 0 with their results. If either fails, all ranks raise.

    It uses a new connection to the job's store and no process group, so a thread may call it while training runs. The
    results must be plain JSON data, and `key` must not have been used before.
    """

    def post(name: str, work: Callable[[], Any]) -> None:
        outcome: tuple[Any, str | None]
        try:
            outcome = work(), None
        except RunError as error:
            outcome = None, str(error)
        except Exception as error:  # whatever it is, the other ranks must not be left waiting
            outcome = None, f"{task} failed on rank {rank}: {error}"
        store.set(name, json.dumps(outcome))

    def fetch(names: list[str]) -> list[Any]:
        store.wait(names, timeout)
        return [json.loads(value) for value in store.multi_get(names)]

    def results_of(outcomes: list[Any]) -> list[Any]:
        if failure := next((failure for _, failure in outcomes if failure), None):
            raise RunError(failure)
        return [result for result, _ in outcomes]

    assert dist.group.WORLD is not None
    rank, ranks = dist.get_rank(), [str(each) for each in range(dist.get_world_size())]
    with naming_failures(task):
        connection = dist.group.WORLD.get_group_store().clone()  # type: ignore[attr-defined]
        store = dist.PrefixStore(f"ds_tp/{key}", connection)
        post(ranks[rank], action)
        if rank == 0:
            outcomes = fetch(ranks)
            post("conclusion", lambda: conclude(results_of(outcomes)))
            for name in ranks:
                store.delete_key(name)
        results_of(fetch(["conclusion"]))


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
