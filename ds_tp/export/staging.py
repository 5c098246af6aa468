"""Filling a new or empty folder so that it never looks like a model until it is a whole one."""

import glob
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ds_tp.checkpoint import disk
from ds_tp.outputs import check_empty


@contextmanager
def staged(target: Path, *, last: str) -> Iterator[Path]:
    """A hidden folder, whose files are `target`'s once the block has ended well.

    An existing `target` is filled and not replaced: it may be a mount point, or a shell's working directory. Its files
    then arrive one by one, and `last`, without which no reader takes the others, comes last.
    """
    in_place = target.is_dir()
    parent, prefix = target if in_place else target.parent, f".{target.name}{disk.PARTIAL_SUFFIX}-"
    leftovers = list(parent.glob(f"{glob.escape(prefix)}*"))  # of a process that was killed
    check_empty(target, ignored=leftovers)
    for leftover in leftovers:
        shutil.rmtree(leftover)
    # A name of its own, so that of two writers at once, one fails and their files never mix.
    staging = parent / f"{prefix}{uuid.uuid4().hex[:8]}"
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in [*staging.rglob("*"), staging]:
            disk.sync(path)
        check_empty(target, ignored=[staging])
        if in_place:
            _move_files(staging, target, last)
        else:
            staging.rename(target)
        disk.sync(parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _move_files(staging: Path, target: Path, last: str) -> None:
    moved = []
    try:
        for path in [path for path in staging.iterdir() if path.name != last]:
            moved.append(path.rename(target / path.name))
        disk.sync(target)
        (staging / last).rename(target / last)
    except BaseException:
        for path in moved:
            path.rename(staging / path.name)
        raise
