"""Ending a run before its last step, in the same step on all ranks."""

import threading
from contextlib import AbstractContextManager

from ds_tp.comm.control import on_every_rank
from ds_tp.errors import RunError
from ds_tp.launch.rank import catching_stop_signals


class StopController:
    """Collects each rank's reasons to stop, and makes the ranks agree on them.

    Attributes:
        is_interrupted: some rank got a stop signal, or cannot read its data. The step is saved, but not evaluated.
        is_requested: a callback called `Trainer.stop`. The step is evaluated and saved, as a last step is.
        data_problem: why this rank cannot read its next samples, if it cannot.
    """

    def __init__(self) -> None:
        self.is_interrupted = self.is_requested = False
        self.data_problem: str | None = None
        self._signalled = threading.Event()

    def watching(self) -> AbstractContextManager[None]:
        """Forget any earlier stop, and catch the stop signals inside a `with` block. All ranks must enter it."""
        self.is_interrupted = self.is_requested = False
        self._signalled.clear()
        return catching_stop_signals(self._signalled)

    @property
    def should_stop(self) -> bool:
        return self.is_interrupted or self.is_requested

    @property
    def vote(self) -> bool:
        """Whether this rank must be interrupted. A step gathers the votes with its metrics, to save a collective."""
        return self._signalled.is_set() or bool(self.data_problem)

    def poll(self) -> bool:
        """Look for a signal on any rank between steps, and return `is_interrupted`. All ranks must call it."""
        self.is_interrupted |= any(on_every_rank("Looking for a signal", self._signalled.is_set))
        return self.is_interrupted

    def share_request(self) -> None:
        """Tell all ranks if a callback on any of them has asked to stop. All ranks must call it."""
        self.is_requested = any(on_every_rank("Running the callbacks", lambda: self.is_requested))

    def raise_data_problem(self, saved_step: int | None) -> None:
        """Raise on all ranks if unreadable data is what interrupted the run. All ranks must call it."""
        if not self.is_interrupted:
            return
        if problem := next(filter(None, on_every_rank("Checking the data", lambda: self.data_problem)), None):
            raise RunError(problem if saved_step is None else f"{problem} Step {saved_step} is saved.")
