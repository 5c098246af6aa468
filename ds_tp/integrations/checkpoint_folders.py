"""A trainer's `checkpoint-N` folders. Each appears only when it is complete, and before an older one is removed."""

import json
import re
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

from ds_tp import outputs
from ds_tp.checkpoint.loading import check_together
from ds_tp.checkpoint.manifest import MANIFEST, DamagedCheckpoint, Manifest
from ds_tp.checkpoint.rotation import newest_complete
from ds_tp.comm.control import on_every_rank, on_first_rank

STATE_FOLDER = "ds_tp"  # in a checkpoint: the fp32 weights and the optimizer's state, free of the layout
TRAINER_STATE = "trainer_state.json"  # the Trainer writes it last
# Holds what is being written or deleted. The Trainer uploads nothing whose name begins with an underscore.
_SCRATCH = "_ds_tp_scratch"


def begin(run_dir: Path) -> Path:
    """Return an empty folder for the Trainer to write the next checkpoint into."""
    recover(run_dir)
    return _scratch_folder(run_dir)


def commit(staged: Path, run_dir: Path) -> None:
    """Move a written checkpoint into place, replacing any of the same step."""
    target = run_dir / staged.name
    if not (target / TRAINER_STATE).exists():  # a script may put files there ahead of the save
        for path in [path for path in target.glob("[!.]*") if not (staged / path.name).exists()]:
            path.rename(staged / path.name)
    outputs.commit(staged, run_dir / _SCRATCH / staged.name)  # from here on, `recover` knows that it is complete
    recover(run_dir)


def recover(run_dir: Path) -> None:
    """Finish a commit, and delete what a killed job had not finished writing or deleting."""
    for finished in _listed(run_dir / _SCRATCH):
        if (target := run_dir / finished.name).exists():
            target.rename(_scratch_folder(run_dir) / target.name)
        finished.rename(target)
        outputs.sync(run_dir)
    shutil.rmtree(run_dir / _SCRATCH, ignore_errors=True)


def rotate(run_dir: Path, limit: int, protected: set[Path]) -> None:
    """Keep the `protected` checkpoints and the newest others, up to `limit` in all. Unfinished ones go first."""
    others = [each for each in _listed(run_dir) if not any(map(each.samefile, protected))]
    others.sort(key=lambda each: ((each / TRAINER_STATE).exists(), each.stat().st_mtime_ns))
    for checkpoint in others[: max(len(others) + len(protected) - limit, 0)]:
        try:
            checkpoint.rename(_scratch_folder(run_dir) / checkpoint.name)
        except OSError as error:
            warnings.warn(f"{checkpoint} could not be removed: {error}", stacklevel=1)
    recover(run_dir)


def newest(run_dir: Path) -> tuple[Path, Manifest] | None:
    """Find the newest complete checkpoint, or return None if there is no checkpoint. All ranks must call it."""

    def recovered() -> list[Path]:
        recover(run_dir)
        return _listed(run_dir)

    if not (checkpoints := on_first_rank("Looking for a checkpoint", recovered)):
        return None
    found = newest_complete(checkpoints, check)
    for warning in found.warnings:
        warnings.warn(warning.removeprefix("WARNING: "), stacklevel=1)
    return found.directory, found.manifest


def check(checkpoint: Path) -> Manifest:
    """Verify that a checkpoint is finished and intact, and return its manifest. All ranks must call it."""

    def check_finished() -> None:
        if not (checkpoint / STATE_FOLDER / MANIFEST).is_file():
            raise DamagedCheckpoint(
                f"{checkpoint} has no {STATE_FOLDER}/{MANIFEST}: it is unfinished, or was written with "
                "save_only_model or by another trainer. To start from its weights, load it with from_pretrained."
            )
        trainer_state(checkpoint)

    on_every_rank("Loading a checkpoint", check_finished)
    return check_together(checkpoint / STATE_FOLDER)


def trainer_state(checkpoint: Path) -> dict[str, Any]:
    try:
        return json.loads((checkpoint / TRAINER_STATE).read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise DamagedCheckpoint(f"{checkpoint} is unfinished: its {TRAINER_STATE} cannot be read.") from error


def _scratch_folder(run_dir: Path) -> Path:
    (run_dir / _SCRATCH).mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(dir=run_dir / _SCRATCH))


def _listed(run_dir: Path) -> list[Path]:
    """List the checkpoints in a folder, by step."""
    found = [path for path in run_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(filter(Path.is_dir, found), key=lambda path: int(path.name.removeprefix("checkpoint-")))
