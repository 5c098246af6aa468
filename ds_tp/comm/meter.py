"""The one door that every collective passes, and the meter that listens at it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple, Self

import torch

from ds_tp.comm.timing import Clock, CudaClock, HostClock, Launch, Span, Wait, wait_for
from ds_tp.errors import CollectiveError

OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv", "broadcast", "reduce")
PHASES = ("forward", "backward", "optimizer")


class Key(NamedTuple):
    axis: str
    operation: str
    phase: str


@dataclass
class Cost:
    calls: float = 0
    bytes: float = 0
    seconds: float = 0
    exposed_seconds: float = 0


class Meter:
    """Books this rank's communication, ours and DeepSpeed's, inside a `with` block; `costs` is whole after it."""

    active: ClassVar["Meter | None"] = None

    def __init__(self, device: torch.device) -> None:
        self.costs: defaultdict[Key, Cost] = defaultdict(Cost)
        self._device = device
        self._phase = "forward"

    def __enter__(self) -> Self:
        if Meter.active is not None:
            raise RuntimeError("Another Meter is already recording.")
        self._clock: Clock = CudaClock() if self._device.type == "cuda" else HostClock()
        self._spans: list[tuple[Key, Span]] = []
        Meter.active = self
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        Meter.active = None
        self._clock.close()
        if error is None:
            self._book_times()

    def _count(self, axis: str, operation: str, calls: int, sent: float) -> Key:
        key = Key(axis, operation, "backward" if in_autograd() else self._phase)
        self.costs[key].calls += calls
        self.costs[key].bytes += sent
        return key

    def _time(self, key: Key, launch: Launch, overlap: bool) -> Wait:
        span, wait = self._clock.time(launch, overlap)
        self._spans.append((key, span))
        return wait

    def _book_times(self) -> None:
        seconds = self._clock.seconds
        busy_until: dict[str, float] = {}
        for key, span in self._spans:
            if span.waited is None:  # a prefetch that outlives the block
                continue
            # Transfers that queue behind each other on one axis share that time, and do not each count it.
            start = max(seconds(span.launched), busy_until.get(key.axis, 0.0))
            busy_until[key.axis] = max(start, seconds(span.arrived))
            self.costs[key].seconds += busy_until[key.axis] - start
            self.costs[key].exposed_seconds += seconds(span.waited[1]) - seconds(span.waited[0])


def in_autograd() -> bool:
    return torch._C._current_graph_task_id() != -1


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Book traffic to this phase. Whatever autograd runs is `backward` in any case."""
    meter = Meter.active
    if meter is None:
        yield
        return
    outer, meter._phase = meter._phase, name
    try:
        yield
    finally:
        meter._phase = outer


class Call:
    """One collective, in which this rank sends `sent` bytes, in one transfer or in several."""

    def __init__(self, axis: str, operation: str, sent: float, *, calls: int = 1) -> None:
        self.name = f"{operation} on the {axis} axis"
        meter = Meter.active
        self._time = meter and partial(meter._time, meter._count(axis, operation, calls, sent))

    def transfer(self, launch: Launch, *, overlap: bool) -> Wait:
        """Launch a transfer and return the function that waits for it. Without overlap it is over on return."""
        with naming_failures(self.name):
            waits = [self._time(launch, overlap) if self._time else partial(wait_for, launch())]

        def wait() -> None:
            if waits:  # a second wait on a gloo send would block for ever
                with naming_failures(self.name):
                    waits.pop()()

        if not overlap:
            wait()
        return wait


@contextmanager
def naming_failures(what: str) -> Iterator[None]:
    """Turn the backend's error into one that says which communication failed."""
    try:
        yield
    except CollectiveError:
        raise
    except RuntimeError as error:
        text = str(error).lower()
        if not isinstance(error, torch.distributed.DistError) and not re.search("gloo|pair closure", text):
            raise
        outcome = "timed out: a rank is stuck, or its link is down" if re.search("timed? ?out", text) else "lost a peer"
        raise CollectiveError(f"{what} {outcome}.") from error


def ring_bytes(operation: str, whole: int, ranks: int) -> float:
    """What one rank sends, by the ring formulas, when the whole tensor has `whole` bytes."""
    return (2 if operation == "all_reduce" else 1) * whole * (ranks - 1) / ranks
