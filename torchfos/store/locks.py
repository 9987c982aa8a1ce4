"""Locks that hold across nodes whether `flock` is global, local to a node, or unsupported.

Between nodes, a lock is a lease: a file that its holder touches every few seconds, and that others
take over once it stops changing.
"""

import errno
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

LEASE_SECONDS = 60.0
_HEARTBEAT_SECONDS = 2.0
_POLL_SECONDS = 0.5  # It outlasts `is_lease_held`, which briefly acquires a free lease.
_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def create_lease(path: Path) -> filelock.SoftFileLease:
    return filelock.SoftFileLease(
        path, lease_duration=LEASE_SECONDS, heartbeat_interval=_HEARTBEAT_SECONDS
    )


@contextmanager
def acquire_exclusive_lock(flock_path: Path, lease_path: Path, *, wait: bool) -> Iterator[None]:
    """Hold both locks. Unless `wait`, raise `filelock.Timeout` if their holder is alive."""
    with ExitStack() as stack:
        # `flock` also excludes a suspended process, whose lease would expire.
        flock = filelock.FileLock(flock_path, fallback_to_soft=False)
        try:
            stack.enter_context(flock.acquire(-1 if wait else _POLL_SECONDS))
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED:
                raise
        lease, last_mtime = create_lease(lease_path), _get_mtime(lease_path)
        last_change_time = time.monotonic()
        while not lease.is_locked:
            try:
                stack.enter_context(lease.acquire(_POLL_SECONDS))
            except filelock.Timeout:
                if (mtime := _get_mtime(lease_path)) != last_mtime:
                    if not wait:
                        raise
                    last_mtime, last_change_time = mtime, time.monotonic()
                elif time.monotonic() - last_change_time > 2 * _HEARTBEAT_SECONDS:
                    _remove_if_empty(lease_path)
        yield


def is_lease_held(path: Path) -> bool:
    """Return whether a live process, on any node, holds the lease at `path`."""
    if time.time() - _get_mtime(path) > LEASE_SECONDS:
        return False
    # Acquisition detects a dead holder on this node. It fails in a read-only directory.
    with suppress(OSError), create_lease(path).acquire(blocking=False):
        return False
    return True


def _remove_if_empty(lease_path: Path) -> None:
    """filelock never takes over the lease of a holder that was killed before it wrote its name."""
    with suppress(FileNotFoundError):
        if not lease_path.read_bytes():
            lease_path.unlink()


def _get_mtime(path: Path) -> float:
    """Return 0 for a missing file. Opening the file bypasses NFS's attribute cache."""
    try:
        with path.open("rb"):
            return path.stat().st_mtime
    except FileNotFoundError:
        return 0
