"""Clocks that time a transfer without holding up the compute beside it, on the host and on CUDA."""

import queue
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from typing import Any, Protocol

import torch

from ds_tp.comm.host import set_sched_batch

_LONGEST_GAP = 127
_clocks = count()


class Work(Protocol):
    def wait(self) -> object: ...


Launch = Callable[[], Sequence[Work]]
Wait = Callable[[], None]
_Outcome = queue.SimpleQueue[float | Exception]  # far cheaper to hand over than a Future


@dataclass
class Span:
    """The timestamps of one transfer: its launch, its arrival, and the interval for which compute waited."""

    launched: Any
    arrived: Any = None
    waited: tuple[Any, Any] | None = None
    cleared: Any = None  # when the untimed transfer ahead of it arrived
    is_beside_compute: bool = False  # another stream waited, and compute may have gone on


@dataclass
class Sample:
    """A timed call. It represents `weight` calls, itself included."""

    weight: int = 1


class Clock(Protocol):
    def sample(self, axis: str, kind: Hashable) -> Sample | None:
        """Return a sample if the next call of this kind is to be timed, and None otherwise."""

    def time(self, axis: str, launch: Launch, overlap: bool) -> tuple[Span, Wait]:
        """Launch a transfer. Its span is complete once the returned function has been called."""

    def skip(self, axis: str, launch: Launch) -> Wait:
        """Launch a transfer that is not timed."""

    def mark(self) -> Any:
        """Mark the moment at which compute reaches this point."""

    def seconds(self, mark: Any) -> float:
        """A mark's time, from any fixed origin."""

    def close(self) -> None: ...


def wait_for(works: Sequence[Work]) -> None:
    for work in works:
        work.wait()


class HostClock:
    """The clock for gloo. Its sends cannot be polled, so a thread waits on them to see when they end."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Sequence[Work], _Outcome] | None] = queue.SimpleQueue()
        threading.Thread(target=self._watch, name="ds_tp meter", daemon=True).start()

    def sample(self, axis: str, kind: Hashable) -> Sample:
        return Sample()

    def skip(self, axis: str, launch: Launch) -> Wait:
        return partial(wait_for, launch())

    def time(self, axis: str, launch: Launch, overlap: bool) -> tuple[Span, Wait]:
        span = Span(time.perf_counter())
        works = launch()
        launch_seconds = time.perf_counter() - span.launched
        outcome: _Outcome = queue.SimpleQueue()
        if overlap:
            self._queue.put((works, outcome))

        def wait() -> None:
            start = time.perf_counter()
            span.arrived = outcome.get() if overlap else self._arrival(works)
            if isinstance(span.arrived, Exception):
                raise span.arrived
            span.waited = (start - launch_seconds, max(start, span.arrived))

        return span, wait

    def mark(self) -> float:
        return time.perf_counter()

    def seconds(self, mark: float) -> float:
        return mark

    def close(self) -> None:
        self._queue.put(None)

    @staticmethod
    def _arrival(works: Sequence[Work]) -> float:
        wait_for(works)
        return time.perf_counter()

    def _watch(self) -> None:
        set_sched_batch(threading.get_native_id())  # its wake-ups would otherwise be most of the meter's cost
        while transfer := self._queue.get():
            try:
                transfer[1].put(self._arrival(transfer[0]))
            except Exception as error:
                transfer[1].put(error)
            del transfer  # it holds the transfer's buffers


@dataclass
class _Kind:
    calls: int = 0
    next_timed: int = 1
    sample: Sample = field(default_factory=Sample)


class CudaClock:
    """Records events around a sample of the calls. Nothing waits for the device until they are read."""

    def __init__(self, device: torch.device) -> None:
        self._compute, self._observer = torch.cuda.current_stream(device), _observer_stream(device)
        self._origin = _mark(self._compute)
        self._kinds: defaultdict[Hashable, _Kind] = defaultdict(_Kind)
        # A fixed gap could fall on the same block of every layer. The ranks of a group must draw the same gaps, for
        # their waits to line up, although they may differ in their calls on another axis or in an earlier step.
        self._gaps: defaultdict[str, random.Random] = defaultdict(partial(random.Random, next(_clocks)))
        self._untimed: dict[str, Sequence[Work]] = {}  # each axis's latest transfer, while it is under way

    def sample(self, axis: str, kind: Hashable) -> Sample | None:
        """Time calls at growing random gaps. Each timed call also represents the untimed ones after it.

        The first call of a kind represents only itself, since it also waits for the ranks that started the step late.
        """
        if axis == "pp":  # its few waits are the bubble, and no two are alike
            return Sample()
        seen = self._kinds[kind]
        seen.calls += 1
        if seen.calls < seen.next_timed:
            seen.sample.weight += 1
            return None
        gap = self._gaps[axis].randint(1, min(seen.calls**3, _LONGEST_GAP))
        seen.sample, seen.next_timed = Sample(), seen.calls + gap
        return seen.sample

    def skip(self, axis: str, launch: Launch) -> Wait:
        works = self._untimed[axis] = launch()

        def wait() -> None:
            wait_for(works)
            if self._untimed.get(axis) is works:
                del self._untimed[axis]

        return wait

    def time(self, axis: str, launch: Launch, overlap: bool) -> tuple[Span, Wait]:
        ahead, stream = self._untimed.pop(axis, ()), torch.cuda.current_stream()
        span = Span(_mark(stream), is_beside_compute=not overlap and stream != self._compute)
        works = launch()

        def wait() -> None:
            # ZeRO-3 waits for its gathers on a stream of its own, which compute then waits for.
            start = _mark(self._compute) if overlap else span.launched
            wait_for([*ahead, *works])
            span.arrived = _mark(torch.cuda.current_stream())
            span.waited = (start, span.arrived)
            if overlap or ahead:
                # An idle stream passes the transfer's end at once, while the compute stream may be far behind.
                # It waits second, because the first wait hands the buffers back to the allocator.
                with torch.cuda.stream(self._observer):
                    wait_for(ahead)
                    span.cleared = _mark(self._observer) if ahead else None
                    wait_for(works)
                    span.arrived = _mark(self._observer) if overlap else span.arrived

        return span, wait

    def mark(self) -> torch.cuda.Event:
        return _mark(self._compute)

    def seconds(self, mark: torch.cuda.Event) -> float:
        if not mark.query():
            mark.synchronize()
        return self._origin.elapsed_time(mark) / 1000

    def close(self) -> None:
        self._untimed.clear()


@cache
def _observer_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream per device. torch reuses streams from a small pool, so a later one could be NCCL's or ZeRO's."""
    return torch.cuda.Stream(device)


def _mark(stream: torch.cuda.Stream) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event
