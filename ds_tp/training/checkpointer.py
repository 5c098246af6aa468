"""A run's checkpoints: when the clock asks for one, writing it, and removing old ones."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ds_tp.checkpoint import rotation
from ds_tp.checkpoint.background import BackgroundWriter
from ds_tp.checkpoint.saving import SAVING, Draft
from ds_tp.comm.control import on_every_rank, on_first_rank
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
        """Start waiting again. By default, the wait grows with `save_seconds`, the pause for the last save."""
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
    was restored from, if any. Warnings are appended to `notices`.
    """

    def __init__(
        self,
        backend: Backend,
        folder: RunFolder,
        metadata: Callable[[], dict[str, Any]],
        resumed_from: Path | None,
        notices: list[str],
    ) -> None:
        self._backend, self._folder, self._metadata, self._notices = backend, folder, metadata, notices
        self._directories = {backend.step: resumed_from} if resumed_from else {}  # of those known to be complete
        self._writer = BackgroundWriter()
        self._pending: tuple[Path, futures.Future[list[str]]] | None = None  # the save in the background
        self.clock = SaveClock(0)  # off until the training loop replaces it

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Let a save in the background finish before the block is left, even if it is left by an error."""
        try:
            yield
            self.wait()
        except CollectiveError:  # a rank is lost, so the save may never finish
            self._pending = None
            raise
        finally:
            if self._pending:  # This rank may be alone with its error, so it starts no collective.
                futures.wait([self._pending[1]])
            self._pending, self._writer = None, BackgroundWriter()  # which frees the copy

    @property
    def is_writing(self) -> bool:
        """Whether this rank is still busy with a save in the background."""
        return self._pending is not None and not self._pending[1].done()

    def wait(self) -> None:
        """Wait for the save in the background, if there is one, and raise if it failed."""
        if self._pending:
            directory, future = self._pending
            warnings = on_every_rank(SAVING, future.result)[0]
            self._notices += warnings
            self._directories[rotation.step_of(directory)], self._pending = directory, None

    def save(self, on_saved: Callable[[Path], None], *, in_background: bool) -> float:
        """Save the current step, and then remove old checkpoints. Return the seconds for which saving paused the run.

        `in_background` takes effect only if host memory allows. A save that blocks calls `on_saved` with the complete
        checkpoint, before any is removed.
        """
        start = time.monotonic()
        self.wait()
        draft, metadata = self._begin()
        if in_background and self._writer.has_room_for(draft, self._backend.stage().planned_host_bytes):
            self._pending = draft.directory, self._writer.start(draft, partial(self._tidy_in_background, metadata))
        else:
            self._write(draft, metadata)
        seconds = time.monotonic() - start
        self.clock.restart(seconds)
        if not self._pending:
            on_saved(draft.directory)
            self._notices += on_first_rank("Removing old checkpoints", self._folder.prune)
        return seconds

    def save_last_good_state(self) -> str:
        """Save the state before a non-finite step, and return a sentence that says where it is.

        No older checkpoint is removed, because the model may have begun to diverge earlier.
        """
        if (step := self._backend.step) == 0:
            return "No step was done before it, so there is nothing to save."
        try:
            self.wait()
            if step not in self._directories:
                self._write(*self._begin())
        except CollectiveError:
            raise
        except (RunError, UserError) as error:
            return f"The state after step {step} could not be saved: {error}"
        return f"The state after step {step} is saved in {self._directories[step]}."

    def _begin(self) -> tuple[Draft, dict[str, Any]]:
        directory, metadata = rotation.checkpoint_path(self._folder.path, self._backend.step), self._metadata()
        return Draft(self._backend, directory, metadata), metadata

    def _write(self, draft: Draft, metadata: dict[str, Any]) -> None:
        draft.write()
        self._directories[self._backend.step] = draft.directory
        on_first_rank("Keeping the tokenizer", lambda: keep_tokenizer(self._folder.path, metadata))

    def _tidy_in_background(self, metadata: dict[str, Any]) -> list[str]:
        if self._backend.context.rank > 0:
            return []
        keep_tokenizer(self._folder.path, metadata)
        return self._folder.prune()
