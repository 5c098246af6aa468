"""A run's output folder: its lock, and the files of an earlier attempt that it may hold."""

import uuid
from contextlib import ExitStack
from pathlib import Path

from filelock import Timeout

from ds_tp import outputs
from ds_tp.checkpoint import rotation
from ds_tp.comm.control import on_every_rank, on_first_rank
from ds_tp.config import Config
from ds_tp.errors import UserError
from ds_tp.locks import acquire_lock
from ds_tp.report.files import CONFIG_FILE, METRICS_FILE

_LOCK_FILE = ".lock"
_LOCK_WAIT_SECONDS = 3  # for the ranks of a job that has just been killed


class RunFolder:
    """The folder `train.output_dir`. Only rank 0 locks or changes it."""

    def __init__(self, config: Config) -> None:
        self.path = Path(config.train.output_dir)
        self._keep_last = config.train.keep_last
        self._lock, self._is_claimed = ExitStack(), False

    def claim(self) -> None:
        """Lock the folder for this process. The lock is released when the process ends, even if it is killed."""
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

    def check_is_shared(self) -> None:
        """Refuse an output folder in which some rank cannot see what rank 0 writes. All ranks must call it."""
        task = "Checking that the output folder is shared"

        def write_probe() -> str:
            name = f".probe-{uuid.uuid4().hex}"  # a new name, as NFS remembers which ones it did not find
            (self.path / name).touch()
            return name

        probe = self.path / on_first_rank(task, write_probe)
        seen = on_every_rank(task, probe.exists)
        on_first_rank(task, probe.unlink)
        if not all(seen):
            raise UserError(
                f"train.output_dir: rank {seen.index(False)} cannot see what rank 0 writes in {self.path}. "
                "All ranks write into one checkpoint, so name a folder that all nodes share."
            )

    def holds(self, checkpoint: Path) -> bool:
        """Whether `checkpoint` is in this folder."""
        return checkpoint.resolve() == rotation.checkpoint_path(self.path, 0).with_name(checkpoint.name).resolve()

    def tidy(self, found: rotation.Found | None) -> list[str]:
        """Rename the damaged checkpoints and old metrics that this run would overwrite. Return a notice for each."""
        moved = [outputs.set_aside(path, "damaged") for path in (found.damaged if found else ()) if self.holds(path)]
        if not (found and self.holds(found.directory)) and self.has_metrics():
            moved.append(outputs.set_aside(self.path / METRICS_FILE, "old"))
        return [f"Kept aside: {path}" for path in moved]

    def prune(self) -> list[str]:
        """Remove all but the newest checkpoints. A failure must not end the run, so it is returned as a warning."""
        return [
            f"WARNING: an old checkpoint was not removed: {error}"
            for error in rotation.prune(self.path, self._keep_last)
        ]

    def has_metrics(self) -> bool:
        return (self.path / METRICS_FILE).exists() and (self.path / METRICS_FILE).stat().st_size > 0
