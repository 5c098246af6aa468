"""The SHA-256 of a model's files. A large file is read for it only once, by one of the processes that share a cache."""

import hashlib
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ds_tp.config.sections import default_cache_dir
from ds_tp.locks import acquire_lock

_REMEMBERED_BYTES = 2**26  # a smaller file is read every time
_THREADS = 8
_SHA256 = re.compile("[0-9a-f]{64}")


def file_hashes(files: Sequence[Path]) -> list[str]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(_file_hash, (file.resolve() for file in files)))


def _file_hash(file: Path) -> str:
    if file.parent.name == "blobs" and _SHA256.fullmatch(file.name):  # the hub's cache names a large file by it
        return file.name
    status = file.stat()
    if status.st_size >= _REMEMBERED_BYTES:
        version = file, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        record = Path(default_cache_dir(), "hashes", hashlib.sha256(repr(version).encode()).hexdigest())
        with suppress(OSError), acquire_lock(record.with_suffix(".lock")):  # the cache may be read-only
            if not (record.exists() and _SHA256.fullmatch(record.read_text())):
                record.write_text(_read_hash(file))
            return record.read_text()
    return _read_hash(file)


def _read_hash(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
