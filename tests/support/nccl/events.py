"""Stand-ins for CUDA's streams and events, on a clock that a test sets."""

import time
from contextlib import contextmanager
from unittest import mock

import torch

from ds_tp.comm import timing


class Stream:
    """`now` is when all that it was given will be done."""

    def __init__(self, device=None):
        self.now = 0.0


class Device:
    """A device far behind its host: nothing has happened until somebody synchronises."""

    def __init__(self):
        self.compute = self.current = Stream()
        self.streams = self.events = self.waits_of_the_host = 0

    def make_stream(self, device=None):
        self.streams += 1
        return Stream()

    def make_event(self, enable_timing):
        self.events += 1
        return Event(self)

    def time_on(self, stream):
        return stream.now

    @contextmanager
    def on_stream(self, stream):
        outer, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = outer

    @contextmanager
    def as_cuda(self):
        timing._observer_stream.cache_clear()
        parts = {"Stream": self.make_stream, "Event": self.make_event, "stream": self.on_stream}
        with mock.patch.multiple(torch.cuda, current_stream=lambda device=None: self.current, **parts):
            yield self
        timing._observer_stream.cache_clear()


class HostDevice(Device):
    """One that does everything as it is told, as a CPU does."""

    def time_on(self, stream):
        return time.perf_counter()


class Event:
    def __init__(self, device):
        self._device = device

    def record(self, stream):
        self.time = self._device.time_on(stream)

    def query(self):
        return self._device.waits_of_the_host > 0

    def synchronize(self):
        self._device.waits_of_the_host += 1

    def elapsed_time(self, other):
        assert self.query()
        return 1000 * (other.time - self.time)
