"""A run's checkpoints: when the clock asks for one, writing it, and removing old ones."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ds_tp.checkpoint import rotation
from ds_tp.checkpoint.saving import save_checkpoint
from ds_tp.comm.control import on_first_rank
from ds_tp.engine.backend import Backend
from ds_tp.errors import CollectiveError, RunError, UserError
from ds_tp.export.tokenizer_files import keep_tokenizer
from ds_tp.training.folder import RunFolder

_DEFAULT_MINUTES = 30
_MAX_SAVE_FRACTION = 0.02  # of a run's time, which the default clock may spend on saving


class SaveClock:
    """Says when enough time has passed since the last save. `minutes` is `train.save_minutes`."""

    def __init__(self, minutes: float | None) -> None:
        self._minutes = minutes
        self.restart()

    def restart(self, save_seconds: float = 0) -> None:
        """Start waiting again. By default, the wait grows with `save_seconds`, the duration of the last save."""
        if self._minutes is None:
            wait = max(60 * _DEFAULT_MINUTES, save_seconds / _MAX_SAVE_FRACTION)
        else:
            wait = 60 * self._minutes or math.inf
        self._deadline = time.monotonic() + wait

    def is_due(self) -> bool:
        return time.monotonic() >= self._deadline


class Checkpointer:
    """Writes the checkpoints of one run. All ranks must call each of its methods.

    `metadata` returns what a checkpoint of the current step records. `resumed_from` is the checkpoint that the backend
    was restored from, if any.
    """

    def __init__(
        self, backend: Backend, folder: RunFolder, metadata: Callable[[], dict[str, Any]], resumed_from: Path | None
    ) -> None:
        self._backend, self._folder, self._metadata = backend, folder, metadata
        self._directories = {backend.step: resumed_from} if resumed_from else {}  # of those known to be complete
        self.clock = SaveClock(0)  # off until the training loop replaces it

    def save(self, on_saved: Callable[[Path, float], None]) -> list[str]:
        """Save the current step, and then remove old checkpoints. Return a warning for each that cannot be removed.

        `on_saved` is called in between, with the complete checkpoint and the seconds that saving took.
        """
        start = time.monotonic()
        directory = self._write()
        seconds = time.monotonic() - start
        self.clock.restart(seconds)
        on_saved(directory, seconds)
        return on_first_rank("Removing old checkpoints", self._folder.prune)

    def save_last_good_state(self) -> str:
        """Save the state before a non-finite step, and return a sentence that says where it is.

        No older checkpoint is removed, because the model may have begun to diverge earlier.
        """
        if (step := self._backend.step) == 0:
            return "No step was done before it, so there is nothing to save."
        try:
            directory = self._directories.get(step) or self._write()
        except CollectiveError:
            raise
        except (RunError, UserError) as error:
            return f"The state after step {step} could not be saved: {error}"
        return f"The state after step {step} is saved in {directory}."

    def _write(self) -> Path:
        step, metadata = self._backend.step, self._metadata()
        directory = rotation.checkpoint_path(self._folder.path, step)
        save_checkpoint(self._backend.engine, directory, metadata)
        self._directories[step] = directory
        on_first_rank("Keeping the tokenizer", lambda: keep_tokenizer(self._folder.path, metadata))
        return directory
