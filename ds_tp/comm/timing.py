"""Timing a transfer without holding up the compute that runs beside it."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ds_tp.comm.threads import give_way


class Work(Protocol):
    def wait(self) -> object: ...


Launch = Callable[[], Sequence[Work]]
Wait = Callable[[], None]
_Outcome = queue.SimpleQueue[float | Exception]  # far cheaper to hand over than a Future


@dataclass
class Span:
    """The marks of one transfer: from launch to arrival, and the stretch for which compute waited."""

    launched: Any
    arrived: Any = None
    waited: tuple[Any, Any] | None = None


class Clock(Protocol):
    def time(self, launch: Launch, overlap: bool) -> tuple[Span, Wait]:
        """Launch a transfer. Its span is whole once the returned function has been called."""

    def seconds(self, mark: Any) -> float:
        """A mark's time, from any fixed origin."""

    def close(self) -> None: ...


def wait_for(works: Sequence[Work]) -> None:
    for work in works:
        work.wait()


class HostClock:
    """For gloo, whose sends cannot be polled: a thread waits on them, so that the end of a hidden one is seen."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Sequence[Work], _Outcome] | None] = queue.SimpleQueue()
        threading.Thread(target=self._watch, name="ds_tp meter", daemon=True).start()

    def time(self, launch: Launch, overlap: bool) -> tuple[Span, Wait]:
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

    def seconds(self, mark: float) -> float:
        return mark

    def close(self) -> None:
        self._queue.put(None)

    @staticmethod
    def _arrival(works: Sequence[Work]) -> float:
        wait_for(works)
        return time.perf_counter()

    def _watch(self) -> None:
        give_way(threading.get_native_id())  # its wake-ups would otherwise be most of the meter's cost
        while transfer := self._queue.get():
            try:
                transfer[1].put(self._arrival(transfer[0]))
            except Exception as error:
                transfer[1].put(error)
            del transfer  # it holds the transfer's buffers


class CudaClock:
    """Records events and reads them when the step is over, so the host never waits for the device."""

    def __init__(self) -> None:
        self._origin = self._mark()
        self._observer = torch.cuda.Stream()

    def time(self, launch: Launch, overlap: bool) -> tuple[Span, Wait]:
        span = Span(self._mark())
        works = launch()

        def wait() -> None:
            start = self._mark() if overlap else span.launched
            wait_for(works)
            span.waited = (start, self._mark())
            span.arrived = span.waited[1]
            if overlap:
                # An idle stream passes the transfer's end at once, while the compute stream may be far behind.
                # It waits second, because the first wait hands the buffers back to the allocator.
                with torch.cuda.stream(self._observer):
                    wait_for(works)
                    span.arrived = self._mark()

        return span, wait

    def seconds(self, mark: torch.cuda.Event) -> float:
        mark.synchronize()
        return self._origin.elapsed_time(mark) / 1000

    def close(self) -> None:
        pass

    @staticmethod
    def _mark() -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
