"""A run's checkpoints: finding the newest complete one, and removing old ones."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ds_tp import outputs
from ds_tp.checkpoint.manifest import MANIFEST, DamagedCheckpoint, Manifest
from ds_tp.errors import UserError


class Found(NamedTuple):
    directory: Path
    manifest: Manifest
    damaged: dict[Path, str]  # newer checkpoints that were passed over, and why

    @property
    def warnings(self) -> list[str]:
        return [f"WARNING: {why} Falling back to {self.directory}." for why in self.damaged.values()]


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:08d}"


def list_checkpoints(run_dir: Path) -> list[Path]:
    """List a run's checkpoints, oldest first."""
    found = (path for path in (run_dir / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name))
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def candidates(path: Path) -> list[Path]:
    """Return the checkpoint at `path`, or all checkpoints of the run there."""
    found = [path] if (path / MANIFEST).exists() else list_checkpoints(path)
    if not found:
        raise UserError(f"{path} is neither a checkpoint nor a run that has one.")
    return found


def newest_complete(checkpoints: list[Path], check: Callable[[Path], Manifest]) -> Found:
    """Find the newest of `checkpoints` that passes `check`, skipping damaged ones."""
    damaged: dict[Path, str] = {}
    for directory in reversed(checkpoints):
        try:
            return Found(directory, check(directory), damaged)
        except DamagedCheckpoint as error:
            damaged[directory] = str(error)
    raise UserError("There is no complete checkpoint:\n" + "\n".join(f"  {why}" for why in damaged.values()))


def prune(run_dir: Path, keep: int) -> list[OSError]:
    """Remove all but the newest `keep` checkpoints, and any drafts. Return the errors of those that remain."""
    errors = []
    for checkpoint in list_checkpoints(run_dir)[:-keep]:
        try:
            outputs.remove_folder(checkpoint)
        except OSError as error:
            errors.append(error)
    for leftover in (run_dir / "checkpoints").glob(f".step-*{outputs.DRAFT_SUFFIX}"):
        try:
            outputs.delete_folder(leftover)
        except OSError as error:
            errors.append(error)
    return errors
