"""Choosing output paths, and writing files and folders atomically.

Everything is written to a hidden draft, synced to disk, and then renamed. So after a kill or a power cut, a path holds
its old content or its new content, never a part of either.
"""

import errno
import glob
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from ds_tp.errors import RunError, UserError

DRAFT_SUFFIX = ".partial"


def unused_path(stem: Path, suffix: str = "") -> Path:
    """Return the first of `stem`, `stem-2` and so on that does not exist with this suffix."""
    paths = (Path(f"{stem}{suffix}" if number == 1 else f"{stem}-{number}{suffix}") for number in count(1))
    return next(path for path in paths if not path.exists())


def set_aside(path: Path, label: str) -> Path:
    """Rename `path` to the first free name of the form `NAME.LABEL-N`, and return that."""
    targets = (path.with_name(f"{path.name}.{label}-{number}") for number in count(1))
    return path.rename(next(target for target in targets if not target.exists()))


def check_empty(folder: Path, ignored: Collection[Path] = ()) -> None:
    """Refuse a path that exists, unless it is a folder that holds nothing but the `ignored` paths."""
    ignored = {*ignored, folder / "lost+found"}  # a new ext4 volume has that
    if folder.exists() and (not folder.is_dir() or any(path not in ignored for path in folder.iterdir())):
        raise UserError(f"{folder} exists and is not empty. Name another folder, or remove it.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write, such as on a full disk, into one clear message."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.") from error


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # some network filesystems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def commit(draft: Path, target: Path, *, files_are_synced: bool = False) -> None:
    """Turn a finished draft, which is a file or a folder, into `target`.

    With `files_are_synced`, the writers of a folder's files have synced them already.
    """
    for path in [draft] if files_are_synced else [*draft.rglob("*"), draft]:
        sync(path)
    draft.rename(target)
    sync(target.parent)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft file, which replaces `path` if the block succeeds. Of several writers, the last to finish wins."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _unique(draft_path(path))
    try:
        yield draft
        commit(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def replace_file(path: Path, chunks: Iterable[str]) -> None:
    """Write a text file atomically."""
    with writing(path), replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(chunks)


def draft_path(target: Path) -> Path:
    return target.with_name(f".{target.name}{DRAFT_SUFFIX}")


def begin_folder(target: Path) -> Path:
    """Create an empty draft for a folder that nobody else is writing. Any earlier draft is deleted."""
    discard_draft(target)
    draft_path(target).mkdir(parents=True)
    return draft_path(target)


def discard_draft(target: Path) -> None:
    with suppress(OSError):
        delete_folder(draft_path(target))


def remove_folder(folder: Path) -> None:
    """Remove a folder atomically: it is renamed to a draft before any of its files is deleted."""
    discard_draft(folder)
    folder.rename(draft_path(folder))
    discard_draft(folder)


def delete_folder(path: Path) -> None:
    """Delete a folder. If it was moved elsewhere and linked back, delete only the link."""
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path)


@contextmanager
def staged(target: Path, *, last: str) -> Iterator[Path]:
    """Yield a draft folder, whose files fill the new or empty folder `target` if the block succeeds.

    An existing `target` is not replaced, because it may be a mount point or a shell's working directory. The files are
    then moved in one by one. The file named `last` goes last, so name the one that readers look for first.
    """
    in_place = target.is_dir()
    stem = draft_path(target / target.name if in_place else target)
    leftovers = list(stem.parent.glob(f"{glob.escape(stem.name)}-*"))  # of a process that was killed
    check_empty(target, ignored=leftovers)
    for leftover in leftovers:
        shutil.rmtree(leftover)
    draft = _unique(stem)  # so that of two writers at once, one fails and their files never mix
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in draft.rglob("*"):
            sync(path)
        check_empty(target, ignored=[draft])
        if in_place:
            _move_files(draft, target, last)
        else:
            commit(draft, target, files_are_synced=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _unique(stem: Path) -> Path:
    return stem.with_name(f"{stem.name}-{uuid.uuid4().hex[:8]}")


def _move_files(draft: Path, target: Path, last: str) -> None:
    moved = []
    try:
        for path in [path for path in draft.iterdir() if path.name != last]:
            moved.append(path.rename(target / path.name))
        sync(target)
        (draft / last).rename(target / last)
    except BaseException:
        for path in moved:
            path.rename(draft / path.name)
        raise
    sync(target)
