"""A folder of entries that many processes share: one builds an entry, and it appears whole or not at all."""

import errno
import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ds_tp.errors import RunError, UserError
from ds_tp.locks import acquire_lock
from ds_tp.outputs import commit

FORMAT = 3  # Raise it when an entry's files change, or when the same source would give other tokens.


class Cache:
    """Entries are named by a hash of all they depend on and never change, so readers need no lock."""

    def __init__(self, root: str, format: int = FORMAT) -> None:
        self._root, self.format = Path(root).expanduser(), format

    def entry(self, *depends_on: object) -> Path:
        """Where the entry for these JSON values lies, if it has been built."""
        key = hashlib.sha256(json.dumps(depends_on).encode()).hexdigest()
        return self._root / f"v{self.format}-{key[:32]}"

    @contextmanager
    def building(self, entry: Path) -> Iterator[Path]:
        """Wait for the lock of `entry`, then give an empty folder to fill and `publish`.

        Another process may have built the entry meanwhile, so look again first.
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
    """Whether a file is the cache's own, as when the cache lies in the data's folder."""
    return re.search(r"/v\d+-[0-9a-f]{32}[./]", f"/{path.as_posix()}") is not None


def publish(draft: Path, entry: Path) -> None:
    """Turn a finished draft into `entry`, such that even a power cut leaves no half-written entry."""
    if not entry.exists():
        commit(draft, entry)


@contextmanager
def reading(entry: Path) -> Iterator[None]:
    """Explain a failure to read `entry`."""
    try:
        yield
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"The token cache {entry} is damaged ({error}). Delete it, and it is built again.") from error
