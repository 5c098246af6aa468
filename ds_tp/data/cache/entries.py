"""The cache folder, which many processes share. One process builds an entry, and it appears atomically."""

import errno
import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ds_tp.errors import RunError, UserError
from ds_tp.locks import acquire_lock
from ds_tp.outputs import commit

FORMAT = 3  # Raise it when an entry's files change, or when the same source would give other tokens.


class Cache:
    """A folder of entries. Each is named by a hash of its inputs and never changes, so readers need no lock."""

    def __init__(self, root: str, format: int = FORMAT) -> None:
        self._root, self.format = Path(root).expanduser(), format

    def entry(self, *depends_on: object) -> Path:
        """Return the path of the entry that depends on these JSON values. It may not exist yet."""
        key = hashlib.sha256(json.dumps(depends_on).encode()).hexdigest()
        return self._root / f"v{self.format}-{key[:32]}"

    def build_once(self, entry: Path, build: Callable[[Path], object]) -> None:
        """Create `entry` unless it exists, by calling `build` with an empty folder to fill."""
        if not entry.exists():
            with self.building(entry) as draft:
                if not entry.exists():
                    build(draft)
                    publish(draft, entry)

    @contextmanager
    def building(self, entry: Path) -> Iterator[Path]:
        """Take the lock of `entry`, and yield an empty folder to fill and `publish`.

        Another process may have built the entry while this one waited, so check again first.
        """
        draft = entry.with_suffix(".partial")
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            with acquire_lock(entry.with_suffix(".lock")):
                shutil.rmtree(draft, ignore_errors=True)  # left by a builder that was killed
                draft.mkdir()
                try:
                    yield draft
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
        except OSError as error:
            kind = RunError if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO) else UserError
            raise kind(
                f"Cannot write the token cache in {self._root}: {error.strerror or error}. "
                "Set data.cache_dir to a folder that can be written and has room."
            ) from error


def is_cached(path: Path) -> bool:
    """Whether a file belongs to the cache, which may lie inside the data's folder."""
    return re.search(r"/v\d+-[0-9a-f]{32}[./]", f"/{path.as_posix()}") is not None


def publish(draft: Path, entry: Path) -> None:
    """Turn a finished draft into `entry`, such that even a power cut leaves no half-written entry."""
    if not entry.exists():
        commit(draft, entry)


@contextmanager
def reading(entry: Path) -> Iterator[None]:
    """Turn a failure to read `entry` into an error that tells the user what to do."""
    try:
        yield
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"The token cache {entry} is damaged ({error}). Delete it to have it rebuilt.") from error
