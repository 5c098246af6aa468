"""Writing a checkpoint from a copy in host memory, on a thread, while training goes on."""

import socket
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future

import torch

from ds_tp.checkpoint.saving import SAVING, Draft
from ds_tp.comm import host
from ds_tp.comm.control import on_every_rank

_USABLE_MEMORY = 0.8  # of what a node has left


class BackgroundWriter:
    """Writes one checkpoint at a time.

    It keeps its buffer between saves, because touching fresh pages takes several times as long as the copy.
    """

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.float32, device="cpu")

    def has_room_for(self, draft: Draft, planned_bytes: int = 0) -> bool:
        """Whether every node can hold a copy of its ranks' state. All ranks must call it, after a step.

        A node must also keep what its steps take only while they run, such as offloaded activations, and the
        `planned_bytes` that each rank's next step will take for the first time.
        """

        def measure() -> tuple[str, int, int, int]:
            growth = draft.state_bytes if draft.state_bytes > self._buffer.nbytes else 0
            return (
                socket.gethostname(),
                growth,
                host.transient_host_bytes() + planned_bytes,
                host.available_host_bytes(),
            )

        ranks = on_every_rank(SAVING, measure)
        if not any(growth for _, growth, _, _ in ranks):
            return True
        needed = Counter[str]()
        for node, growth, for_steps, _ in ranks:
            needed[node] += growth + for_steps
        return all(needed[node] <= _USABLE_MEMORY * available for node, _, _, available in ranks)

    def start(self, draft: Draft, afterwards: Callable[[], list[str]]) -> Future[list[str]]:
        """Copy the state, and start writing it. All ranks must call it, once the previous write is done.

        The thread calls `afterwards` when the checkpoint is complete, and the future gives its result.
        """
        if draft.state_bytes > self._buffer.nbytes:
            self._buffer = self._buffer.new_empty(draft.state_bytes // self._buffer.itemsize)
        draft.move_state_to(self._buffer)
        future: Future[list[str]] = Future()

        def write() -> None:
            try:
                draft.write_without_collectives()
                future.set_result(afterwards())
            except Exception as error:
                future.set_exception(error)

        # An executor's thread would keep the process from ending while it waits for a rank that has died.
        threading.Thread(target=write, name="ds_tp save", daemon=True).start()
        return future
