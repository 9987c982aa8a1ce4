"""Cache directories for compilers. Without a writable user cache, they are temporary."""

import atexit
import functools
import itertools
import platform
import tempfile
from contextlib import suppress
from pathlib import Path

import filelock
import platformdirs


def _create_user_cache_directory(*parts: str) -> Path:
    directory = platformdirs.user_cache_path("torchfos").joinpath(*parts)
    if not directory.is_absolute():  # It starts with `~`.
        raise FileNotFoundError("this user has no home directory")
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def _create_temporary_directory() -> Path:
    temporary_directory = tempfile.TemporaryDirectory(prefix="torchfos-")
    atexit.register(temporary_directory.cleanup)
    return Path(temporary_directory.name)


@functools.cache
def get_shared_cache_directory(name: str) -> Path:
    """Return a writable directory that all of the user's processes use, on any host."""
    with suppress(OSError):
        directory = _create_user_cache_directory(name)
        tempfile.TemporaryFile(dir=directory).close()
        return directory
    return _create_temporary_directory()


@functools.cache
def acquire_cache_directory(name: str) -> Path:
    """Return a directory that only this process uses until it exits; later processes reuse it.

    Directories are per host, as locks on a network file system may be local to a node.
    """
    with suppress(OSError):
        root = _create_user_cache_directory(platform.node(), name)
        for slot in itertools.count():
            lock = filelock.FileLock(root / f"{slot}.lock", thread_local=False)
            with suppress(filelock.Timeout):
                lock.acquire(blocking=False)
                atexit.register(lock.release)
                (root / str(slot)).mkdir(exist_ok=True)
                return root / str(slot)
    return _create_temporary_directory()
