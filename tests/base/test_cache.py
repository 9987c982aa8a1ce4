import tempfile
from pathlib import Path

import pytest

from torchfos.base.cache import acquire_cache_directory, get_shared_cache_directory


def test_each_host_has_its_own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("fcntl.flock", lambda *arguments: None)  # As seen from another node.
    directories = set()
    for host in ("node1", "node2"):
        monkeypatch.setattr("platform.node", lambda host=host: host)
        directories.add(acquire_cache_directory.__wrapped__("compiler"))
    assert len(directories) == 2
    assert all(directory.is_relative_to(tmp_path) for directory in directories)


@pytest.mark.parametrize("cache_path", ["~/.cache", "/dev/null/.cache"])
@pytest.mark.parametrize("get_directory", [acquire_cache_directory, get_shared_cache_directory])
def test_cache_is_temporary_without_writable_home(tmp_path, monkeypatch, cache_path, get_directory):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: Path(cache_path))
    directory = get_directory.__wrapped__("compiler")
    assert directory.is_dir()
    assert directory.parent == Path(tempfile.gettempdir())
    assert not list(tmp_path.iterdir())
