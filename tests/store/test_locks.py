"""The run's lock on file systems whose `flock` is local to a node, or unsupported."""

import errno
import os
import socket
import time

import pytest

from torchfos import InputError
from torchfos.store import locks
from torchfos.store.run_directory import RunDirectory


@pytest.fixture(params=[None, errno.ENOSYS, errno.ENOLCK])
def run_directory(request, tmp_path, monkeypatch):
    def mock_flock(descriptor, operation):
        if request.param:
            raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr("fcntl.flock", mock_flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)
    monkeypatch.setattr(locks, "_HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(locks, "_POLL_SECONDS", 0.1)
    return RunDirectory.create(tmp_path, "run")


def test_live_holder_excludes_others(run_directory):
    with run_directory.acquire_lock():
        assert run_directory.list_workers() == ["torchfos"]
        with pytest.raises(InputError, match="another torchfos"), run_directory.acquire_lock():
            pass
    assert run_directory.list_workers() == []


def test_lease_of_dead_node_is_taken_over(run_directory):
    lease_path = run_directory.path / ".lease"
    with run_directory.acquire_lock():
        content = lease_path.read_text()
    assert socket.gethostname() in content
    lease_path.write_text(content.replace(socket.gethostname(), "dead-node"))
    os.utime(lease_path, (time.time() - 1,) * 2)
    assert run_directory.list_workers() == []
    with run_directory.acquire_lock():
        assert "dead-node" not in lease_path.read_text()


def test_empty_lease_is_taken_over(run_directory):
    (run_directory.path / ".lease").touch()
    with run_directory.acquire_lock():
        assert socket.gethostname() in (run_directory.path / ".lease").read_text()
