"""The wrapper that every collective goes through, and the meter that records their bytes and time."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Self

import torch

from ds_tp.comm.timing import Clock, CudaClock, HostClock, Launch, Sample, Span, Wait, wait_for
from ds_tp.errors import CollectiveError

OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv", "broadcast", "reduce")
TRAINING_PHASES = ("forward", "backward", "optimizer")
ROLLOUT = "rollout"  # generating completions and scoring them; its time includes its waits
PHASES = (*TRAINING_PHASES, ROLLOUT)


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


@dataclass
class Timeline:
    """How a rank spent its time, and on how much work."""

    compute_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by phase
    waits: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by axis, in order
    forward_flops: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # of `count_work`


class _Timed(NamedTuple):
    key: Key
    sample: Sample
    span: Span


class _Record(NamedTuple):
    clock: Clock
    transfers: list[_Timed]
    phase_starts: list[tuple[str, Any]]  # the last one is the end


class Meter:
    """Records this rank's communication, ours and DeepSpeed's, inside a `with` block; `costs` is complete after it.

    Calls and bytes are counted. On CUDA, seconds are estimated from a sample of the calls.
    """

    active: ClassVar["Meter | None"] = None

    def __init__(self, device: torch.device) -> None:
        self._costs: defaultdict[Key, Cost] = defaultdict(Cost)
        self._timeline = Timeline()
        self._unread: list[_Record] = []
        self._device = device
        self._phase = "forward"

    def __enter__(self) -> Self:
        if Meter.active is not None:
            raise RuntimeError("Another Meter is already recording.")
        self._clock: Clock = CudaClock(self._device) if self._device.type == "cuda" else HostClock()
        self._timed: list[_Timed] = []
        self._phase_starts = [(self._phase, self._clock.mark())]
        Meter.active = self
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        Meter.active = None
        self._clock.close()
        if error is None:
            ended = [timed for timed in self._timed if timed.span.waited]  # not a prefetch that outlives the block
            self._unread.append(_Record(self._clock, ended, [*self._phase_starts, ("", self._clock.mark())]))

    @property
    def costs(self) -> defaultdict[Key, Cost]:
        self._read_times()
        return self._costs

    @property
    def timeline(self) -> Timeline:
        self._read_times()
        return self._timeline

    def _read_times(self) -> None:
        """Read the recorded times. This waits for the device, so it is put off until they are needed."""
        while self._unread:
            self._add_times(*self._unread.pop(0))

    def _change_phase(self, name: str) -> None:
        if name != self._phase:
            self._phase = name
            self._phase_starts.append((name, self._clock.mark()))

    def _count(self, axis: str, operation: str, calls: int, sent: float) -> Callable[[Launch, bool], Wait]:
        """Count a call, and return the function that launches its transfers."""
        key = Key(axis, operation, "backward" if in_autograd() else self._phase)
        cost = self._costs[key]
        cost.calls += calls
        cost.bytes += sent
        size = 0 if axis == "ep" else int(sent).bit_length()  # ep's ranks differ in size, and must sample alike
        launcher = partial(self._launch, key, self._clock.sample(axis, (key, size)))
        return partial(_named_in_trace, "/".join(key), launcher) if torch.autograd._profiler_enabled() else launcher

    def _launch(self, key: Key, sample: Sample | None, launch: Launch, overlap: bool) -> Wait:
        if sample is None:
            return self._clock.skip(key.axis, launch)
        span, wait = self._clock.time(key.axis, launch, overlap)
        self._timed.append(_Timed(key, sample, span))
        return wait

    def _add_times(self, clock: Clock, transfers: list[_Timed], phase_starts: list[tuple[str, Any]]) -> None:
        for (name, began), (_, ended) in pairwise(phase_starts):
            self._timeline.compute_seconds[name] += clock.seconds(ended) - clock.seconds(began)
        busy_until: dict[str, float] = {}
        for key, sample, span in transfers:
            assert span.waited is not None
            # Transfers that queue behind each other on one axis share that time, and do not each count it.
            marks = [span.launched] if span.cleared is None else [span.launched, span.cleared]
            start = max(*map(clock.seconds, marks), busy_until.get(key.axis, 0.0))
            busy_until[key.axis] = max(start, clock.seconds(span.arrived))
            waited_from, waited_until = map(clock.seconds, span.waited)
            self._costs[key].seconds += sample.weight * (busy_until[key.axis] - start)
            exposed = sample.weight * max(0, waited_until - waited_from)
            self._costs[key].exposed_seconds += exposed
            if not span.is_beside_compute and key.phase != ROLLOUT:
                self._timeline.compute_seconds[key.phase] -= exposed
                self._timeline.waits[key.axis].append(exposed)


def _named_in_trace(name: str, launcher: Callable[[Launch, bool], Wait], launch: Launch, overlap: bool) -> Wait:
    with torch.profiler.record_function(f"comm/{name}"):
        return torch.profiler.record_function(f"comm/{name} wait")(launcher(launch, overlap))


def count_work(kind: str, forward_flops: Callable[[], float]) -> None:
    """Record work that depends on the data, which tells a busy rank from a slow one. Recomputation is left out."""
    if Meter.active and Meter.active._phase != ROLLOUT and not in_autograd():
        Meter.active._timeline.forward_flops[kind] += forward_flops()


def in_autograd() -> bool:
    return torch._C._current_graph_task_id() != -1


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Count time and traffic under this phase. Whatever autograd sends is `backward` in any case."""
    meter = Meter.active
    if meter is None:
        yield
        return
    outer = meter._phase
    meter._change_phase(name)
    try:
        yield
    finally:
        meter._change_phase(outer)


class Call:
    """One collective, in which this rank sends `sent` bytes, in one transfer or in several."""

    def __init__(self, axis: str, operation: str, sent: float, *, calls: int = 1) -> None:
        self.name = f"{operation} on the {axis} axis"
        meter = Meter.active
        self._launch = meter._count(axis, operation, calls, sent) if meter else None

    def transfer(self, launch: Launch, *, overlap: bool) -> Wait:
        """Launch a transfer and return the function that waits for it. Without overlap it has already ended."""
        with naming_failures(self.name):
            waits = [self._launch(launch, overlap) if self._launch else partial(wait_for, launch())]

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


def ring_bytes(operation: str, full_bytes: int, ranks: int) -> float:
    """The bytes that one rank sends, by the ring formulas, when the full tensor has `full_bytes`."""
    return (2 if operation == "all_reduce" else 1) * full_bytes * (ranks - 1) / ranks
