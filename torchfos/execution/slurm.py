"""Submitting stages of callables to Slurm, each to start when the previous ones succeed."""

import atexit
import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit

from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list
from torchfos.config.cluster import Cluster, Resources
from torchfos.execution import slurm_queue
from torchfos.execution.slurm_queue import get_array_id
from torchfos.store.atomic import write_json
from torchfos.store.layout import JOBS_DIRECTORY, SUBMITTED_JOBS_FILE
from torchfos.store.run_directory import RunDirectory

DEFAULT_CPU_COUNT = 4
_DEFAULT_MINUTES = 240
_MEMORY_SAFETY_FACTOR = 1.5
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")  # Mutually exclusive.
# Site and user configuration, which `clean_env` would remove too.
_PRESERVED_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_ACCOUNT", "SBATCH_")
_JOB_FILE_SUFFIXES = (".json", "_0_log.out", "_submitted.pkl", "_0_result.pkl")

type SbatchOptions = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    """One job, or a job array if there are several `tasks`.

    Each task is picklable and idempotent: at its time limit it is requeued and called again, up to
    `max_timeouts` times.
    """

    name: str
    tasks: Sequence[Callable[[], object]]
    resources: Resources
    estimated_memory_bytes: float
    max_timeouts: int = 2


@dataclass(frozen=True)
class _Job:
    """Calls `task` on a compute node and writes its exit record."""

    task: Callable[[], object]

    def __call__(self) -> None:
        job = submitit.JobEnvironment()

        def record_exit(failure: str) -> None:
            slurm_queue.write_exit_record(job.paths.folder, job.job_id, failure)
            for pickle_path in (job.paths.submitted_pickle, job.paths.result_pickle):
                atexit.register(pickle_path.unlink, missing_ok=True)

        try:
            self.task()
        except Exception as error:  # A requeue raises SystemExit, which is not caught.
            record_exit(str(error) if isinstance(error, InputError) else repr(error))
            raise
        record_exit("")

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """Return the job to requeue. submitit calls this on preemption and at the time limit."""
        return submitit.helpers.DelayedSubmission(self)


def submit_stages(run: RunDirectory, cluster: Cluster, stages: Sequence[Stage]) -> None:
    """Queue all `stages`, or none if one is rejected. The caller must hold the run's lock."""
    requests = [build_sbatch_options(stage) for stage in stages]
    directory = run.path.absolute() / JOBS_DIRECTORY
    _remove_previous_submission(run)
    directory.mkdir(exist_ok=True)
    existing_paths, stage_job_ids = set(directory.iterdir()), dict[str, list[str]]()
    try:
        for stage, options in zip(stages, requests, strict=True):
            conditions = [f"afterok:{get_array_id(ids[0])}" for ids in stage_job_ids.values()]
            conditions += filter(None, [str(options.pop("dependency", ""))])
            options |= {"dependency": ",".join(conditions)} if conditions else {}
            stage_job_ids[stage.name] = _submit_stage(stage, options, cluster, directory)
            write_json(directory / SUBMITTED_JOBS_FILE, stage_job_ids)
    except BaseException as error:
        slurm_queue.cancel_jobs(ids[0] for ids in stage_job_ids.values())
        for path in set(directory.iterdir()) - existing_paths:
            path.unlink(missing_ok=True)
        if isinstance(error, submitit.core.utils.FailedJobError):
            raise InputError(f"cluster: Slurm rejected the {stage.name} job: {error}") from None
        raise
    for link in directory.glob(".submission_file_*.sh"):  # They break when the run is moved.
        link.unlink()


def _submit_stage(
    stage: Stage, options: SbatchOptions, cluster: Cluster, directory: Path
) -> list[str]:
    """Submit the tasks of `stage` with their logs in `directory`, and return their job ids."""
    # In Slurm 22.05, srun does not inherit this option.
    srun_arguments = [f"--{key}={options[key]}" for key in options.keys() & {"cpus-per-task"}]
    preserved = {k: v for k, v in os.environ.items() if k.startswith(_PRESERVED_VARIABLES)}
    with ExitStack() as stack:
        stack.enter_context(submitit.helpers.clean_env())  # Drops an enclosing job's allocation.
        os.environ.update(preserved)
        if "%" in str(directory):  # submitit would expand `%j` in it, and has no escape.
            log_name = "%A_%a_0_log.out" if len(stage.tasks) > 1 else "%j_0_log.out"
            log_path = f"{str(directory).replace('%', '%%')}/{log_name}"
            options = {"chdir": str(Path.cwd()), "output": log_path} | options
            srun_arguments += [f"--chdir={directory}", f"--output={log_path}"]
            stack.enter_context(chdir(directory))
            directory = Path("/proc/self/cwd")
        executor = submitit.SlurmExecutor(directory, stage.max_timeouts)
        executor.update_parameters(
            job_name=f"torchfos-{stage.name}",
            account=cluster.account,
            time=options.pop("minutes"),
            setup=list(cluster.setup),
            array_parallelism=len(stage.tasks),
            stderr_to_stdout=True,
            wckey=None,
            srun_args=srun_arguments,
            additional_parameters=options,
        )
        return [job.job_id for job in executor.submit_array(list(map(_Job, stage.tasks)))]


def _remove_previous_submission(run: RunDirectory) -> None:
    """Remove the files of the previous jobs, which must have exited, and no other file."""
    jobs = [job for stage in slurm_queue.read_job_statuses(run).values() for job in stage]
    if active_ids := [job.id for job in jobs if job.is_active]:
        raise InputError(
            f"{run.path}: its jobs {format_list(active_ids)} are still in Slurm's queue. Wait for "
            "them, or cancel them with `scancel`."
        )
    filenames = [job.id + suffix for job in jobs for suffix in _JOB_FILE_SUFFIXES]
    filenames += [f"{get_array_id(job.id)}_submission.sh" for job in jobs]
    for filename in [*filenames, SUBMITTED_JOBS_FILE]:
        (run.path / JOBS_DIRECTORY / filename).unlink(missing_ok=True)


def build_sbatch_options(stage: Stage) -> SbatchOptions:
    """Return the options for `stage`, and its `minutes`. Defaults fit one type of node."""
    resources = stage.resources
    has_memory_option = any(resources.options.get(key) for key in _MEMORY_OPTIONS)
    megabytes = 1024 * resources.memory_gb if resources.memory_gb else None
    estimate = 0 if has_memory_option else stage.estimated_memory_bytes / 2**20
    requested = megabytes or _MEMORY_SAFETY_FACTOR * estimate
    node = max(
        slurm_queue.list_node_types(
            str(resources.options.get("partition", "")) or resources.partition
        ),
        key=lambda node: (
            node.cpu_count >= (resources.cpus or 1),
            min(node.megabytes, requested),
            node.cpu_count,
            node.minutes,
        ),
    )
    is_memory_scheduled = node.megabytes > 1  # Slurm's default, if the site sets no `RealMemory`.
    if is_memory_scheduled and not megabytes:
        if estimate > node.megabytes:
            raise InputError(
                f"cluster: the {stage.name} job needs about {estimate / 1024:,.1f} GB, and the "
                f"largest node of its partition has {node.megabytes / 1024:,.1f} GB. Choose "
                "another `partition`, or set `memory_gb` to try with less."
            )
        megabytes = min(requested, node.megabytes)
    cpu_count = resources.cpus or min(DEFAULT_CPU_COUNT, node.cpu_count)
    options = {
        "kill-on-invalid-dep": "yes",
        "requeue": True,
        "partition": resources.partition,
        "gpus-per-node": resources.gpus,
        "cpus-per-task": None if resources.options.get("cpus-per-gpu") else cpu_count,
        "mem": f"{math.ceil(megabytes)}M" if megabytes and not has_memory_option else None,
        "minutes": resources.minutes or min(_DEFAULT_MINUTES, node.minutes),
    }
    return {key: value for key, value in (options | resources.options).items() if value}
