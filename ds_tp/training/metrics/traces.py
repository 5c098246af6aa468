"""Profiler traces of the steps in `train.profile_steps`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from ds_tp.comm.control import on_every_rank
from ds_tp.comm.topology import Topology

_MOST_RANKS = 4


def traced_ranks(world_size: int, slowest: int) -> set[int]:
    """Choose a few ranks, evenly spaced, and the one that was slowest in the previous step."""
    return {*np.linspace(0, world_size - 1, _MOST_RANKS).round().astype(int).tolist(), slowest}


@contextmanager
def tracing(output_dir: Path, step: int, topology: Topology, slowest: int, notices: list[str]) -> Iterator[None]:
    """Profile a block. All ranks must enter it: they start and leave together, so that no step waits for a profiler."""
    folder, is_traced = output_dir / "profile", topology.rank in traced_ranks(topology.world_size, slowest)
    profiler = torch.profiler.profile(record_shapes=True)

    def write() -> bool:
        path = folder / f"step-{step}-rank-{topology.rank}.json"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            profiler.export_chrome_trace(str(path))
        except (OSError, RuntimeError):  # a full disk is no reason to lose the step
            return False
        return path.is_file()

    if is_traced:
        profiler.start()
    try:
        on_every_rank("Starting the profiler", lambda: None)
        yield
    finally:
        if is_traced:
            profiler.stop()
    if all(on_every_rank("Writing the traces", lambda: not is_traced or write())):
        notices.append(f"The traces of step {step} are in {folder}. Perfetto opens them.")
    else:
        notices.append(f"WARNING: not all traces of step {step} could be written to {folder}.")
