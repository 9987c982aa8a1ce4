"""The progress of a run: its registrations, jobs, workers and results."""

import time
from collections import Counter
from collections.abc import Iterator

from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list
from torchfos.execution.slurm_queue import SlurmCommandError, get_array_id, read_job_statuses
from torchfos.io.files import FilePath
from torchfos.results.metrics import format_metrics
from torchfos.store.atomic import CorruptFileError, read_arrays, read_json
from torchfos.store.layout import COMPARISON_FILE, METRICS_FILE, PLAN_FILE
from torchfos.store.run_directory import RunDirectory

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 1.0, 30.0
_MAX_OUTAGE_SECONDS = 3600  # Jobs keep running while Slurm's controller is unreachable.


def describe_run(path: FilePath) -> Iterator[str]:
    """Yield lines that state what is done, running and failed, with the cause of each failure."""
    run = RunDirectory.open(path, "run")
    if subjects := _read_planned_subjects(run):
        outcomes = [(id, run.read_registration_failure(key)) for id, key in subjects]
        failures = [f"  subject {id}: {failure}" for id, failure in outcomes if failure]
        done_count = sum(failure == "" for _, failure in outcomes)
        todo_count = len(subjects) - done_count - len(failures)
        yield f"registrations: {done_count:,} done, {len(failures):,} failed, {todo_count:,} to do"
        yield from failures
    for stage, jobs in read_job_statuses(run).items():
        state_counts = Counter(job.state for job in jobs)
        states = ", ".join(f"{count} {state}" for state, count in state_counts.items())
        yield f"{stage} job {get_array_id(jobs[0].id)}: {states if jobs[1:] else jobs[0].state}"
        for reason in dict.fromkeys(job.reason for job in jobs if job.reason):
            job_ids = format_list([job.id for job in jobs if job.reason == reason])
            yield f"  {job_ids}: " + reason.replace("\n", "\n    ")
    workers = run.list_workers()
    yield f"working now: {format_list(workers)}" if workers else "nothing is running"
    if not (metrics_path := run.get_result_path(METRICS_FILE)).exists():
        yield "results: none yet"
        return
    is_stale = subjects and _has_pending_fit(run)
    summary = format_metrics(read_json(metrics_path))
    yield f"results{' of an earlier fit' if is_stale else ''}: {summary}"


def _has_pending_fit(run: RunDirectory) -> bool:
    """Return whether the run's plan has an outcome, and is newer than any fit or comparison."""
    plan_path = run.path / PLAN_FILE
    paths = [
        path for path in map(run.get_result_path, (METRICS_FILE, COMPARISON_FILE)) if path.exists()
    ]
    is_newest = all(path.stat().st_mtime < plan_path.stat().st_mtime for path in paths)
    return is_newest and bool(read_arrays(plan_path).get("has_outcome", True))


def _read_planned_subjects(run: RunDirectory) -> list[tuple[str, str]]:
    """Return each id and registration key in the run's plan; an empty list if there is none."""
    try:
        arrays = read_arrays(run.path / PLAN_FILE, "ids", "keys")
    except FileNotFoundError, CorruptFileError:
        return []
    return list(zip(arrays["ids"].tolist(), arrays["keys"].tolist(), strict=True))


def wait_for_run(run: RunDirectory) -> None:
    """Poll until the run's jobs exit. Raise an `InputError` unless all of them succeeded."""
    poll_seconds, last_response_time = _MIN_POLL_SECONDS, time.monotonic()
    while True:
        try:
            jobs = [job for stage in read_job_statuses(run).values() for job in stage]
            if not any(job.is_active for job in jobs):
                break
            last_response_time = time.monotonic()
        except SlurmCommandError:
            if time.monotonic() - last_response_time > _MAX_OUTAGE_SECONDS:
                raise
        time.sleep(poll_seconds)
        poll_seconds = min(1.05 * poll_seconds, _MAX_POLL_SECONDS)
    if unfinished := [job for job in jobs if job.state != "done"]:
        causes = [job for job in unfinished if job.state == "failed"] or unfinished
        raise InputError(*(f"job {job.id}: {job.state}: {job.reason}" for job in causes))
