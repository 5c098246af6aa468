"""A lock between processes that works on any filesystem, and is released if its holder is killed."""

import errno
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, SoftFileLease

LEASE_SECONDS = 30.0  # filelock refuses a contender that has another value


def acquire_lock(path: Path, timeout: float | None = None) -> AcquireReturnProxy:
    """Take the lock, and return a context manager that releases it.

    If the lock is not free within `timeout` seconds, this raises filelock's `Timeout`.
    """
    try:
        # filelock's own fallback is a marker file that no other node would ever take from a killed holder.
        return FileLock(path, thread_local=False, fallback_to_soft=False).acquire(timeout)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    lease = SoftFileLease(path.with_name(f"{path.name}.lease"), lease_duration=LEASE_SECONDS, thread_local=False)
    return lease.acquire(None if timeout is None else timeout + LEASE_SECONDS)
