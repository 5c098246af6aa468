"""Measure the machines at hand for the planner. Run it on every rank, under any launcher, on one node or several."""

import argparse
import socket
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives
from ds_tp.comm.collectives import P2PBuffer
from ds_tp.comm.control import on_every_rank, on_first_rank
from ds_tp.comm.host import tune_for_cpu
from ds_tp.comm.meter import Meter
from ds_tp.comm.timing import Wait
from ds_tp.context_parallel.attention import context_parallel_attention
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.engine.devices import prefer_cpu_without_gpu
from ds_tp.errors import UserError
from ds_tp.launch.rank import run_rank
from ds_tp.planner.cluster import Cluster, Flops, Link
from ds_tp.planner.job import DTYPE_BYTES, Dtype

_ROUNDS = 15
_CHAIN = 100  # operations or messages in a row, where one is too short to time


class _Benchmark:
    """Times work on all ranks at once, since in training they also share the memory bus and the links."""

    def __init__(self, device: torch.device, dtype: Dtype, scale: float) -> None:
        self.device, self.dtype = device, torch.bfloat16 if dtype == "bf16" else torch.float32
        self.side = max(64, int(scale * (1024 if device.type == "cpu" else 8192)))  # of a square matrix
        self.square = self.random(self.side, self.side)

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def seconds(self, work: Callable[[], object]) -> float:
        return self.in_turn(work)[0]

    def in_turn(self, *works: Callable[[], object]) -> list[float]:
        """Each work's median time on the slowest rank. The works alternate, so drift in speed affects all equally."""
        rounds: list[list[float]] = [[] for _ in works]
        for _ in range(1 + _ROUNDS):  # the first warms up
            for work, times in zip(works, rounds, strict=True):
                dist.barrier()
                start = time.perf_counter()
                work()
                torch.get_device_module(self.device).synchronize()
                times.append(time.perf_counter() - start)
        ranks = on_every_rank("Calibrating", lambda: [statistics.median(times[1:]) for times in rounds])
        return [max(medians) for medians in zip(*ranks, strict=True)]

    def piece(self) -> None:
        """A matmul about as long as those between a layer's collectives."""
        torch.mm(self.square[: self.side // 4], self.square)

    def matmul(self) -> float:
        square = self.square
        return 6 * self.side**3 / self.seconds(lambda: (square @ square.T, square @ square, square.T @ square))

    def attention(self, alone: ProcessGroup) -> float:
        heads, head_dim = (4, 64) if self.device.type == "cpu" else (32, 128)
        q, k, v = (self.random(1, self.side, heads, head_dim).requires_grad_() for _ in range(3))
        split = SequenceSplit(torch.arange(self.side).unsqueeze(0), alone)
        seconds = self.seconds(lambda: torch.autograd.grad(context_parallel_attention(q, k, v, split), (q, k, v), q))
        return 3 * 2 * heads * head_dim * self.side**2 / seconds

    def memory_bandwidth(self) -> float:
        # Several tensors in turn, as in a layer: one alone would stay in a CPU's cache.
        pairs = [(self.random(self.side, self.side), self.random(self.side, self.side)) for _ in range(8)]
        return 3 * len(pairs) * self.square.nbytes / self.seconds(lambda: [a * b for a, b in pairs])

    def host_bandwidth(self) -> float:
        on_host = torch.empty_like(self.square, device="cpu", pin_memory=self.square.is_cuda)
        return on_host.nbytes / self.seconds(lambda: on_host.copy_(self.square, non_blocking=True))

    def op_seconds(self) -> float:
        def chain() -> None:
            value = leaf = self.random(1).requires_grad_()
            for _ in range(_CHAIN):
                value = value * leaf
            value.backward()

        return self.seconds(chain) / (2 * _CHAIN)

    def waiting(self, exchange: Callable[[], object], between: Callable[[], None] = lambda: None) -> float:
        """The seconds that a small message takes. With work `between` them, this includes waits for late ranks."""
        with Meter(self.device) as meter:
            for _ in range(_CHAIN):
                between()
                exchange()
        waited = sum(cost.exposed_seconds for cost in meter.costs.values())
        return statistics.mean(on_every_rank("Calibrating", lambda: waited)) / _CHAIN

    def link(self, pg: ProcessGroup) -> Link:
        def shift(tensor: torch.Tensor, overlap: bool = True) -> Wait:
            outgoing = P2PBuffer(tensor, (pg.rank() + 1) % pg.size())
            incoming = P2PBuffer(torch.empty_like(tensor), (pg.rank() - 1) % pg.size())
            return collectives.send_recv([outgoing], [incoming], pg, overlap=overlap)

        small, large = self.random(1), self.square.new_zeros(2, *self.square.shape)
        # About as much compute as the transfer takes, so that the difference stands out of the noise.
        repeats = max(1, round(self.seconds(lambda: shift(large)()) / self.seconds(self.piece)))

        def compute(wait: Wait = lambda: None) -> None:
            for _ in range(repeats):
                self.piece()
            wait()

        sending, summing, computing, both = self.in_turn(
            lambda: shift(large)(), lambda: collectives.all_reduce(large, pg)(), compute, lambda: compute(shift(large))
        )
        hidden = (sending + computing - both) / min(sending, computing)
        signal = partial(shift, small, overlap=False)
        latency = self.waiting(signal)
        return Link(
            bandwidth=large.nbytes / sending,
            latency=latency,
            skew=max(0, self.waiting(signal, self.piece) - latency),
            all_reduce_efficiency=2 * (pg.size() - 1) / pg.size() * sending / summing,
            overlap=min(1, max(0, hidden)),
        )


def calibrate(dtype: Dtype | None = None, scale: float = 1) -> Cluster:
    """Measure the cluster. All ranks must call it, and all get the same result. `scale` shrinks the tensors."""
    from ds_tp.engine.mpu import ParallelContext, world_size

    if world_size() < 2:
        raise UserError("Calibration needs two ranks or more, to have a link to measure.")
    device = ParallelContext(1, 1, world_size()).device
    hosts = on_every_rank("Calibrating", socket.gethostname)
    node = hosts.count(hosts[0])
    if hosts != [host for host in dict.fromkeys(hosts) for _ in range(node)]:
        raise UserError("Calibration needs as many ranks on each node, numbered node by node.")
    grid = ParallelContext(node, 1, len(hosts) // node)
    if device.type == "cpu":
        tune_for_cpu()
        memory = psutil.virtual_memory().total // node
    else:
        memory = torch.cuda.get_device_properties(device).total_memory
    dtype = dtype or ("fp32" if device.type == "cpu" else "bf16")
    benchmark = _Benchmark(device, dtype, scale)
    links = [benchmark.link(pg) for pg in (grid.tp_pg, grid.dp_pg) if pg.size() > 1]
    return Cluster(
        name="the calibrated " + ("CPU" if device.type == "cpu" else torch.cuda.get_device_name(device)),
        device="cpu" if device.type == "cpu" else "cuda",
        gpus_per_node=node,
        memory=min(on_every_rank("Calibrating", lambda: memory)),
        memory_bandwidth=benchmark.memory_bandwidth(),
        op_seconds=benchmark.op_seconds(),
        flops={dtype: Flops(matmul=benchmark.matmul(), attention=benchmark.attention(grid.cp_pg))},
        inside=links[0],
        between=links[-1] if len(hosts) > node else None,
        host_memory=min(on_every_rank("Calibrating", lambda: psutil.virtual_memory().total)),
        host_bandwidth=benchmark.host_bandwidth(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m ds_tp.planner.calibrate", description=__doc__)
    parser.add_argument("out", type=Path, metavar="FILE", help="the cluster file that rank 0 writes")
    parser.add_argument("--dtype", choices=DTYPE_BYTES, help="default: bf16 on GPUs, fp32 on the CPU")
    parser.add_argument("--force", action="store_true", help="overwrite FILE")
    parser.add_argument("--local_rank", "--local-rank", help="set by the launcher")
    args = parser.parse_args()
    if args.out.exists() and not args.force:
        raise UserError(f"{args.out} exists. Name another file, or give --force.")
    prefer_cpu_without_gpu()
    cluster = calibrate(args.dtype)
    on_first_rank("Writing the cluster file", lambda: cluster.write(args.out))


if __name__ == "__main__":
    run_rank(main)
