"""The meter on CUDA, against a stand-in device whose every transfer takes a known time."""

from itertools import count

import pytest
import torch

import ds_tp
from ds_tp.comm import timing
from ds_tp.comm.meter import Call, phase
from tests.support.nccl.events import Device, Stream


class Link:
    """A communicator: its transfers run in turn on a stream of its own, each after the compute before it."""

    def __init__(self, device, axis="tp"):
        self._device, self._axis, self._stream = device, axis, Stream()

    def launch(self, seconds, operation="all_gather", overlap=True):
        def launch():
            self._stream.now = max(self._stream.now, self._device.current.now) + seconds
            return [Work(self._device, self._stream.now)]

        return Call(self._axis, operation, 100).transfer(launch, overlap=overlap)


class Work:
    def __init__(self, device, end):
        self._device, self._end = device, end

    def wait(self):
        self._device.current.now = max(self._device.current.now, self._end)


@pytest.fixture
def device():
    with Device().as_cuda() as device:
        yield device


def metered():
    return ds_tp.Meter(torch.device("cuda", 0))


def figures(meter, operation="all_gather", axis="tp"):
    return pytest.approx(tuple(vars(meter.costs[axis, operation, "forward"]).values()))


@pytest.mark.parametrize(("compute", "overlap", "exposed"), [(5, True, 0), (1, True, 2), (1, False, 3)])
def test_a_sample_of_the_calls_gives_the_time_of_all(device, compute, overlap, exposed):
    link, calls = Link(device), 2000
    with metered() as meter:
        for _ in range(calls):
            wait = link.launch(3, overlap=overlap)
            device.compute.now += compute
            wait()
    assert device.events < 0.1 * calls
    assert device.waits_of_the_host == 0
    assert figures(meter) == (calls, 100 * calls, 3 * calls, exposed * calls)


def test_the_wait_for_a_late_rank_at_the_start_of_a_step_counts_once(device):
    link = Link(device)
    with metered() as meter:
        for seconds in [1000] + [1] * 500:
            link.launch(seconds, overlap=False)
    assert figures(meter) == (501, 50100, 1500, 1500)


def test_queued_transfers_share_their_time_whether_or_not_the_one_ahead_is_timed(device):
    link = Link(device)
    with metered() as meter:
        for _ in range(500):
            waits = link.launch(3), link.launch(2, "reduce_scatter")
            device.compute.now += 9
            for wait in waits:
                wait()
    assert (figures(meter), figures(meter, "reduce_scatter")) == ((500, 50000, 1500, 0), (500, 50000, 1000, 0))


def test_every_wait_of_the_pipeline_is_timed(device):
    link = Link(device, "pp")
    with metered() as meter:
        for seconds in range(100):
            link.launch(seconds, "send_recv", overlap=False)
    assert figures(meter, "send_recv", "pp") == (100, 10000, 4950, 4950)


@pytest.mark.parametrize(("compute", "exposed"), [(5, 0), (1, 2)])
def test_a_gather_on_zero_s_own_stream_is_exposed_only_while_compute_is_idle(device, compute, exposed):
    link, side = Link(device, "dp"), Stream()
    with metered() as meter:
        with device.on_stream(side):
            wait = link.launch(3)
        device.compute.now += compute
        with device.on_stream(side):
            wait()
    assert figures(meter, axis="dp") == (1, 100, 3, exposed)


def test_all_steps_share_one_observing_stream(device):
    for _ in range(3):
        with metered():
            Link(device).launch(1)()
    assert device.streams == 1


def test_ranks_time_the_same_calls_of_an_axis_whatever_they_send_on_another(device, monkeypatch):
    def timed_by_a_rank(kinds_on_ep):
        monkeypatch.setattr(timing, "_clocks", count())
        timed = []
        for clock in (timing.CudaClock(None) for _ in range(2)):
            for call in range(300):
                clock.sample("ep", call % kinds_on_ep)
                timed.append(clock.sample("tp", "one kind") is not None)
        return timed

    timed = timed_by_a_rank(1)
    assert timed == timed_by_a_rank(3)
    assert timed[:300] != timed[300:]


def test_the_timeline_has_the_phases_less_what_the_compute_stream_waited_for(device):
    link, reducing = Link(device, "dp"), Stream()
    with metered() as meter:
        device.compute.now += 1
        link.launch(2, overlap=False)
        with phase("backward"):
            with device.on_stream(reducing):
                link.launch(3, "reduce_scatter", overlap=False)
            device.compute.now += 4
    assert device.waits_of_the_host == 0
    assert (meter.timeline.compute_seconds, meter.timeline.waits) == ({"forward": 1, "backward": 4}, {"dp": [2]})
