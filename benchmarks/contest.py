"""Our trainer against the peers on two ranks: the same weights, tokens, optimizer and threads, taking turns."""

import argparse
import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import torch

from benchmarks.peers import DENSE_PEERS, EXPERT_PEERS
from benchmarks.workloads import WORKLOADS
from tests.support.namespaces import two_hosts
from tests.support.ranks import free_port

OURS = {
    "ds_tp reduce_scatter": {"tp": 2, "tp_mode": "reduce_scatter"},
    "ds_tp reduce_scatter, one gather": {"tp": 2, "tp_mode": "reduce_scatter", "tp_recompute_allgather": False},
    "ds_tp recomputed": {"tp": 2, "tp_mode": "reduce_scatter", "recompute_layer": True},
    "ds_tp all_reduce": {"tp": 2},
    "ds_tp ring": {"cp": 2},
    "ds_tp ulysses": {"cp": 2, "cp_mode": "ulysses"},
    "ds_tp on one rank": {"dp": 1},
    "ds_tp ep over tp": {"tp": 2, "ep": 2, "tp_mode": "reduce_scatter"},
    "ds_tp ep over dp": {"dp": 2, "ep": 2},
}
_TP = ("ds_tp reduce_scatter", "ds_tp reduce_scatter, one gather", "ds_tp all_reduce")
TUNED = " + tuning"  # a peer with the allocator and thread settings that our trainer makes for itself on a CPU
LINK_BITS = 400e6
WARM_UP_STEPS = 2


class Event(NamedTuple):
    workload: str
    rounds: int
    ours: str = "ds_tp reduce_scatter"  # the entry that the ratios are for
    slow_link: bool = False
    peers: tuple[str, ...] = tuple(DENSE_PEERS)  # that can train this model
    others: tuple[str, ...] = _TP
    in_heats: bool = False  # one peer at a time, where all together would not fit in memory


EVENTS = {
    "wide": Event("wide", 11),
    "long": Event("long", 9, others=(*_TP, "ds_tp ring")),
    "32k": Event("32k", 3, "ds_tp recomputed", peers=("DeepSpeed Ulysses, tiled",), others=()),
    "slow-link": Event("wide", 11, slow_link=True),
    "phi3": Event("phi3", 11, peers=("DTensor TP", "DeepSpeed Ulysses")),
    "gemma2": Event("gemma2", 11, peers=("DTensor TP", "DeepSpeed AutoTP")),
    "qwen3.5": Event(
        "qwen3_5_text",
        9,
        peers=("DeepSpeed AutoTP", "DeepSpeed ZeRO-3"),
        others=("ds_tp ring", "ds_tp ulysses", "ds_tp on one rank"),
    ),
    "experts": Event(
        "qwen3_moe", 11, "ds_tp ep over tp", peers=tuple(EXPERT_PEERS), others=("ds_tp ep over dp",), in_heats=True
    ),
}


class Team:
    """A contestant's ranks: two, unless its layout has one."""

    def __init__(self, stack, name, workload, folder, hosts):
        self._log = folder / f"{name}.log"
        arguments = json.dumps([name.removesuffix(TUNED), workload, str(folder), OURS.get(name), TUNED in name])
        world_size = 1 if OURS.get(name) == {"dp": 1} else 2
        shared = {"WORLD_SIZE": str(world_size), "MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}
        shared |= {"MASTER_ADDR": hosts[0].address if hosts else "127.0.0.1"}
        self._ranks = []
        for rank in range(world_size):
            command = [sys.executable, "-m", "benchmarks.contestant", arguments]
            process = subprocess.Popen(
                hosts[rank].command(*command) if hosts else command,
                env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(self._log.open("a")),
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            self._ranks.append(process)

    def ask(self, command):
        for process in self._ranks:
            print(command, file=process.stdin, flush=True)
        return [self._reply(process) for process in self._ranks]

    def _reply(self, process):
        while select.select([process.stdout], [], [], 900)[0] and (line := process.stdout.readline()):
            if line.startswith("{"):  # DeepSpeed prints while it is imported
                return json.loads(line)
        raise RuntimeError(f"A contestant failed:\n{self._log.read_text()[-3000:]}")


def hold(event, names, rounds):
    workload, usual_rounds, _, slow_link, *_ = EVENTS[event]
    with ExitStack() as stack:
        folder = WORKLOADS[workload].save(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        hosts = stack.enter_context(two_hosts(f"{LINK_BITS:.0f}bit")) if slow_link else None
        teams, steps = {}, {}
        for name in names:
            teams[name] = Team(stack, name, workload, folder, hosts)
            steps[name] = [teams[name].ask("step") for _ in range(WARM_UP_STEPS)]
        for turn in range(rounds or usual_rounds):
            for name in names if turn % 2 else reversed(names):
                steps[name].append(teams[name].ask("step"))
        memory = {name: teams[name].ask("memory") for name in names}
    report(event, steps, memory)


def report(event, steps, memory):
    workload, entry = WORKLOADS[EVENTS[event].workload], EVENTS[event].ours
    seconds = {
        name: [max(rank["seconds"] for rank in step) for step in run[WARM_UP_STEPS:]] for name, run in steps.items()
    }
    losses = {name: [mean(rank["loss"] for rank in step) for step in run] for name, run in steps.items()}
    gap = max(abs(loss / ours - 1) for run in losses.values() for loss, ours in zip(run, losses[entry], strict=True))
    held, peak = (
        {name: max(rank[key] for rank in ranks) for name, ranks in memory.items()} for key in ("held", "peak")
    )
    print(f"\n{event}: {len(seconds[entry])} rounds; the losses agree to {gap:.1e}\n")
    print("| contestant | step, s | tokens/s | our speed-up: median (range) | held, MiB | peak, MiB |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, times in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(times, seconds[entry], strict=True)]
        print(
            f"| {name} | {median(times):.2f} | {workload.rows * workload.length / median(times):.0f} "
            f"| {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
            f"| {held[name] / 2**20:.0f} | {peak[name] / 2**20:.0f} |"
        )
    if peers := [name for name in steps if name not in OURS]:
        ratios = [values[entry] / min(values[name] for name in peers) for values in (held, peak)]
        print("\nOver the best peer's: bytes held {:.2f}, peak memory {:.2f}".format(*ratios))
    for name in (name for name in OURS if name in steps and EVENTS[event].slow_link):
        rows = [step[0] for step in steps[name][WARM_UP_STEPS:]]
        wire = rows[0]["comm/tp/bytes"] * 8 / LINK_BITS
        exposed = median(row["comm/tp/exposed_seconds"] for row in rows)
        print(f"{name}: {wire:.2f} s on the wire, {exposed:.2f} s exposed, {1 - exposed / wire:.0%} hidden")
    if gap > 1e-4:
        raise SystemExit("The losses differ, so the contestants did not do the same work.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--event", action="append", choices=EVENTS)
    parser.add_argument("--only", action="append", default=[], help="a contestant to run beside ours")
    parser.add_argument("--rounds", type=int)
    args = parser.parse_args()
    on_gpus = torch.cuda.device_count() >= 2
    if not on_gpus:
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    print("On", f"two of {torch.cuda.get_device_name()}" if on_gpus else "the CPU, one thread a rank")
    for event in args.event or EVENTS:
        if EVENTS[event].slow_link and (on_gpus or os.geteuid() != 0 or not shutil.which("tc")):
            print("\nslow-link is left out: it needs CPU ranks, root and iproute2.")
            continue
        ours, peers = EVENTS[event].ours, EVENTS[event].peers
        heats = [EVENTS[event].others, *([peer] if on_gpus else [peer, peer + TUNED] for peer in peers)]
        for names in [args.only] if args.only else heats if EVENTS[event].in_heats else [chain(*heats)]:
            hold(event, list(dict.fromkeys([ours, *names])), args.rounds)


if __name__ == "__main__":
    main()
