"""Just-in-time compilation with numba."""

import hashlib
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from numba.core import caching

from torchfos.base.cache import get_shared_cache_directory

_config_lock = threading.Lock()


class _HashNamedFiles(caching.IndexDataCacheFile):
    """A function's compiled variants, each in an atomically written file named by its key's hash.

    numba numbers these files in an index that it does not lock, so processes that shared one could
    load each other's machine code. Without an index, all processes and hosts can share the files:
    a key has the argument types, the CPU's features, and hashes of the bytecode and the closure.
    """

    def _get_file_name(self, key: Any) -> str:
        digest = hashlib.sha256(repr((self._version, self._source_stamp, key)).encode())
        return self._data_name(int(digest.hexdigest()[:16], 16))

    def save(self, key: Any, data: Any) -> None:
        with suppress(OSError):  # On a full disk, the next process compiles again.
            self._save_data(self._get_file_name(key), (key, data))

    def load(self, key: Any) -> Any:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            stored_key, data = self._load_data(self._get_file_name(key))
            if stored_key == key:
                return data
        return None


def jit_compile(*inlined: ModuleType, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return `numba.njit` with `options`, without the GIL, and with a cache that processes share.

    The cache notices changes to the function's own file, and to the `inlined` modules. numba reads
    `CACHE_DIR` when it decorates; the user's own functions keep theirs.
    """
    sources = b"".join(Path(str(module.__file__)).read_bytes() for module in inlined)
    inlined_hash = hashlib.sha256(sources).hexdigest()

    def decorate(function: Callable[..., Any]) -> Any:
        config: Any = numba.config
        with _config_lock:
            previous, config.CACHE_DIR = config.CACHE_DIR, str(get_shared_cache_directory("numba"))
            try:
                dispatcher: Any = numba.njit(function, nogil=True, cache=True, **options)
            finally:
                config.CACHE_DIR = previous
        if not config.DISABLE_JIT:
            cache = dispatcher._cache
            source_stamp = cache._impl.locator.get_source_stamp(), inlined_hash
            cache._cache_file = _HashNamedFiles(
                cache.cache_path, cache._impl.filename_base, source_stamp
            )
        return dispatcher

    return decorate
