"""A run's output folder: who may write there, and where the run goes on from."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from ds_tp import outputs
from ds_tp.checkpoint import rotation
from ds_tp.checkpoint.manifest import read_manifest
from ds_tp.config import Config
from ds_tp.errors import UserError
from ds_tp.locks import acquire_lock
from ds_tp.report.files import CONFIG_FILE, METRICS_FILE

_LOCK_FILE = ".lock"
_LOCK_WAIT_SECONDS = 3  # for the ranks of a job that has just been killed


def resumed_metadata(config: Config) -> dict[str, Any]:
    """What the checkpoint that the run would go on from records of it. Empty if there is none."""
    resume = config.train.resume
    with suppress(UserError):  # Resuming says what is wrong with the checkpoints.
        if resume != "never":
            checkpoints = rotation.candidates(Path(config.train.output_dir if resume == "auto" else resume))
            return rotation.newest_whole(checkpoints, read_manifest).manifest.metadata
    return {}


class RunFolder:
    def __init__(self, config: Config) -> None:
        self.path = Path(config.train.output_dir)
        self._resume, self._keep_last = config.train.resume, config.train.keep_last
        self._lock, self._is_claimed = ExitStack(), False

    def claim(self) -> None:
        """Lock the folder for this process. The lock goes when the process does, however it ends."""
        if self._is_claimed:
            return
        is_a_run = any(self.path.glob(f"{METRICS_FILE}*")) or rotation.list_checkpoints(self.path)
        if (self.path / CONFIG_FILE).exists() and not is_a_run:
            raise UserError(f"train.output_dir: {self.path} holds a {CONFIG_FILE} that is not a run's. Name another.")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.enter_context(acquire_lock(self.path / _LOCK_FILE, _LOCK_WAIT_SECONDS))
            self._is_claimed = True
        except Timeout:
            raise UserError(f"train.output_dir: another run is using {self.path}. Stop it, or name another.") from None
        except OSError as error:
            raise UserError(f"train.output_dir: {self.path} cannot be written: {error}") from error

    def release(self) -> None:
        self._lock.close()
        self._is_claimed = False

    def resumes(self) -> bool:
        """Whether the weights are to come from a checkpoint. It needs no lock, and refuses nothing."""
        return bool(rotation.list_checkpoints(self.path)) if self._resume == "auto" else self._resume != "never"

    def resume_candidates(self) -> list[Path]:
        """The checkpoints that `train.resume` allows, oldest first; none for a fresh start."""
        own = rotation.list_checkpoints(self.path)
        if self._resume == "auto":
            return own
        if self._resume == "never":
            if own or self._has_metrics():
                raise UserError(
                    f"train.resume is never, but {self.path} holds a run. "
                    "Set train.resume=auto to go on with it, or name another train.output_dir."
                )
            return []
        named = rotation.candidates(Path(self._resume))
        if own and own[-1].resolve() != named[-1].resolve():
            raise UserError(
                f"train.resume names {named[-1]}, but {self.path} has gone on to {own[-1].name}. "
                "Set train.resume=auto to continue from there, or name another train.output_dir."
            )
        return named

    def holds(self, checkpoint: Path) -> bool:
        return checkpoint.resolve() == rotation.checkpoint_path(self.path, 0).with_name(checkpoint.name).resolve()

    def tidy(self, found: rotation.Found | None) -> list[str]:
        """Move aside whatever this run would otherwise write over, and say so."""
        moved = [outputs.set_aside(path, "damaged") for path in (found.damaged if found else ()) if self.holds(path)]
        if not (found and self.holds(found.directory)) and self._has_metrics():
            moved.append(outputs.set_aside(self.path / METRICS_FILE, "old"))
        return [f"Kept aside: {path}" for path in moved]

    def prune(self) -> list[str]:
        """Remove all but the newest checkpoints. A failure to is no reason to end the run, so it gives a notice."""
        return [
            f"WARNING: an old checkpoint was not removed: {error}"
            for error in rotation.prune(self.path, self._keep_last)
        ]

    def _has_metrics(self) -> bool:
        return (self.path / METRICS_FILE).exists() and (self.path / METRICS_FILE).stat().st_size > 0
