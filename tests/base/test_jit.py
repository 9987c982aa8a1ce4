import itertools
from types import SimpleNamespace

import pytest
from numba.core.bytecode import FunctionIdentity
from numba.core.caching import IndexDataCacheFile

from torchfos.base.jit import jit_compile


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("torchfos.base.jit.get_shared_cache_directory", lambda name: tmp_path)
    return tmp_path


def build_multiplier(factor):
    """Return a new dispatcher, which knows only the cache on disk, as in a new process."""
    return jit_compile()(lambda value: factor * value)


def assert_loaded_from_cache(factor, value):
    multiply = build_multiplier(factor)
    assert multiply(value) == factor * value
    assert not multiply.stats.cache_misses


def test_interleaved_writers_keep_their_own_variants(monkeypatch):
    save_data = IndexDataCacheFile._save_data
    pending_writes = []
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, "_save_data", lambda *args: pending_writes.append(args))
        patch.setattr(IndexDataCacheFile, "_load_index", lambda _: {})
        for factor, value in ((2, 5), (3, 5), (2, 0.25)):
            # Separate processes can give their machine code the same symbol name.
            patch.setattr(FunctionIdentity, "_unique_ids", itertools.count(10**6))
            build_multiplier(factor)(value)
    for arguments in pending_writes:
        save_data(*arguments)
    for factor, value in ((2, 5), (3, 5), (2, 0.25), (2, 7)):
        assert_loaded_from_cache(factor, value)


@pytest.mark.parametrize("byte_count", [0, 500])
def test_truncated_file_is_replaced(cache_directory, byte_count):
    build_multiplier(2)(5)
    (path,) = cache_directory.rglob("*.nbc")
    path.write_bytes(path.read_bytes()[:byte_count])
    assert build_multiplier(2)(5) == 10
    assert_loaded_from_cache(2, 5)


def test_changed_source_is_compiled_again(monkeypatch):
    build_multiplier(2)(5)
    monkeypatch.setattr("numba.core.caching._hash_source_file", lambda *_: b"changed")
    multiply = build_multiplier(2)
    assert multiply(5) == 10
    assert not multiply.stats.cache_hits


def test_changed_inlined_module_is_compiled_again(tmp_path):
    module, hit_counts = SimpleNamespace(__file__=tmp_path / "inlined.py"), []
    for source in ("first", "first", "second"):
        module.__file__.write_text(source)
        double = jit_compile(module)(lambda value: 2 * value)
        assert double(5) == 10
        hit_counts.append(len(double.stats.cache_hits))
    assert hit_counts == [0, 1, 0]
