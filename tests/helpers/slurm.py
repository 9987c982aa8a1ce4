"""A real Slurm with one live node, on the loopback interface and in a temporary directory."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=2
DefMemPerCPU=100
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
NodeName=many-cores NodeAddr=127.0.0.1 Port={ports[2]} CPUs=64 RealMemory=64000 State=DOWN
NodeName=large-memory NodeAddr=127.0.0.1 Port={ports[3]} CPUs=2 RealMemory=500000 State=DOWN
PartitionName=short Nodes={host} Default=YES MaxTime=1:00:00 State=UP
PartitionName=urgent Nodes={host} PriorityTier=2
PartitionName=mixed Nodes=many-cores,large-memory
"""


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.05)


def run_command(*command):
    """Return the standard output of a command."""
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def run_daemon(name, *arguments):
    """Run a daemon inside the block. If it is not installed, skip the test, or fail it in CI."""
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    with subprocess.Popen([path, *map(str, arguments)], stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


@contextmanager
def run_slurm_cluster():
    """Start the daemons, and point `SLURM_CONF` at them inside the block."""
    with ExitStack() as stack:
        # pytest's temporary paths can exceed the maximum length of a socket's.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        user, host = getpass.getuser(), socket.gethostname().partition(".")[0]
        ports = [find_free_port() for _ in range(4)]
        (directory / "slurm.conf").write_text(
            CONFIGURATION.format(host=host, user=user, directory=directory, ports=ports)
        )
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(os.urandom(128))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
        socket_path = directory / "munge.socket"
        files = [f"--{key}-file={directory}/munge.{key}" for key in ("key", "pid", "seed", "log")]
        stack.enter_context(run_daemon("munged", "-F", "-f", f"--socket={socket_path}", *files))
        wait_until(socket_path.exists, 10)
        stack.enter_context(run_daemon("slurmctld", "-D", "-c"))
        stack.enter_context(run_daemon("slurmd", "-D", "-N", host))
        wait_until(lambda: run_command("sinfo", "-h", "-p", "short", "-o", "%T") == "idle", 30)
        try:
            yield
        finally:
            run_command("scancel", "--user", user)
            wait_until(lambda: not run_command("squeue", "--noheader"), 30)
