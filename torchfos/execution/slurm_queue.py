"""Job states from `squeue` and the jobs' exit records. Some clusters have no `sacct`."""

import math
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchfos.base.errors import InputError
from torchfos.store.atomic import read_json, write_json
from torchfos.store.layout import JOBS_DIRECTORY, SUBMITTED_JOBS_FILE
from torchfos.store.run_directory import RunDirectory

_RETRY_DELAY_SECONDS = (1, 3)
# These would filter the jobs and partitions that the commands see.
_IGNORED_VARIABLE_PREFIXES = ("SQUEUE_", "SINFO_", "SCANCEL_")
# Slurm's messages in the log of a job that it killed, in order of precedence.
_TERMINATION_CAUSES = {
    "oom[-_]kill|exceeded memory limit": "it ran out of memory; increase `cluster.memory_gb`",
    "due to preemption": "it was preempted, and this partition cancels instead of requeuing",
    "due to time limit": "it reached its time limit; increase `cluster.minutes`",
    "due to node failure": "its node failed",
    "cancelled at": "it was canceled",
}


class SlurmCommandError(OSError):
    """A Slurm command failed on every attempt."""


@dataclass(frozen=True)
class NodeType:
    """The most that one job can request on some nodes of a partition."""

    cpu_count: int
    megabytes: int
    minutes: float


@dataclass(frozen=True)
class JobStatus:
    """The state of a job or an array task; `reason` explains a waiting or unfinished one."""

    id: str
    state: Literal["waiting", "running", "done", "failed", "never started", "unknown"]
    reason: str = ""

    @property
    def is_active(self) -> bool:
        return self.state in ("waiting", "running")


def get_array_id(job_id: str) -> str:
    """Return `102` for the array task `102_7`; other job ids are unchanged."""
    return job_id.partition("_")[0]


def write_exit_record(jobs_directory: Path, job_id: str, failure: str) -> None:
    """Record that a job has exited, with its error message or an empty string."""
    write_json(jobs_directory / f"{job_id}.json", {"failure": failure})


def read_job_statuses(run: RunDirectory) -> dict[str, list[JobStatus]]:
    """Return the status of each job of the run's latest submission, by stage."""
    directory = run.path / JOBS_DIRECTORY
    if not (directory / SUBMITTED_JOBS_FILE).exists():
        return {}
    stage_job_ids = read_json(directory / SUBMITTED_JOBS_FILE)
    # The queue is read first, so that a job that exits meanwhile has written its record.
    queue = _read_queue() if shutil.which("squeue") else None

    def get_status(job_id: str) -> JobStatus:
        log_path, record_path = directory / f"{job_id}_0_log.out", directory / f"{job_id}.json"
        if queue and job_id in queue:
            return queue[job_id]
        if record_path.exists():
            failure = read_json(record_path)["failure"]
            return JobStatus(job_id, "failed" if failure else "done", failure)
        if queue is None:
            return JobStatus(job_id, "unknown", "`squeue` is not on PATH")
        if not log_path.exists():
            return JobStatus(job_id, "never started", "it was canceled, or a dependency failed")
        return JobStatus(job_id, "failed", _explain_termination(log_path))

    return {stage: list(map(get_status, job_ids)) for stage, job_ids in stage_job_ids.items()}


def _explain_termination(log_path: Path) -> str:
    """Return why a job ended without an exit record, from the log of its last attempt."""
    log = log_path.read_text("utf-8", "replace").rpartition("Starting with JobEnvironment")[2]
    for pattern, cause in _TERMINATION_CAUSES.items():
        if re.search(pattern, log, re.IGNORECASE):
            return f"{cause}. To resume, repeat the command; stored registrations are reused"
    lines = [line for line in log.splitlines() if not line.startswith("srun: ")] or [log]
    error_lines = [line for line in lines if "error" in line.lower()] or lines
    return f"{error_lines[-1].strip()} (see {log_path})"


def cancel_jobs(job_ids: Iterable[str]) -> None:
    """Cancel the jobs, and the arrays that they belong to."""
    if array_ids := set(map(get_array_id, job_ids)):
        _run_slurm_command("scancel", *array_ids)


def list_node_types(partition: str | None) -> list[NodeType]:
    """Return the node types of `partition`, or of the default one."""
    options = ["--partition", partition] if partition else []
    rows = _run_slurm_command("sinfo", "--exact", "--noheader", "--format", "%P|%c|%m|%l", *options)
    rows = [row for row in rows if partition or row[0].endswith("*")]
    if not rows:
        requested = f"partition '{partition}'" if partition else "default partition"
        raise InputError(f"cluster.partition: Slurm has no {requested}; `sinfo` lists partitions")
    return [NodeType(int(cpus), int(mb), _parse_minutes(limit)) for _, cpus, mb, limit in rows]


def _parse_minutes(time_limit: str) -> float:
    """Parse Slurm's `[days-][hours:]minutes:seconds`; a word such as `infinite` gives infinity."""
    if ":" not in time_limit:
        return math.inf
    fields = map(int, reversed(time_limit.replace("-", ":").split(":")[:-1]))
    return sum(field * minutes for field, minutes in zip(fields, (1, 60, 1440), strict=False))


def _read_queue() -> dict[str, JobStatus]:
    rows = _run_slurm_command("squeue", "--array", "--noheader", "--format", "%i|%T|%r", "--all")
    return {
        id: JobStatus(id, "waiting", reason) if state == "PENDING" else JobStatus(id, "running")
        for id, state, reason in rows
    }


def _run_slurm_command(*command: str) -> list[list[str]]:
    """Run a command, with retries; return the `|`-separated fields of each line of its output."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(_IGNORED_VARIABLE_PREFIXES)}
    for delay_seconds in (0, *_RETRY_DELAY_SECONDS):
        time.sleep(delay_seconds)
        process = subprocess.run(command, capture_output=True, text=True, env=env)
        if not process.returncode:
            return [line.split("|") for line in process.stdout.splitlines()]
    raise SlurmCommandError(f"{command[0]}: {process.stderr.strip()}")
