"""Running a study on Slurm: a job that plans, an array that registers, and a job that finishes."""

import logging
import shlex
import shutil
from functools import partial
from typing import Literal

from torchfos.base.errors import InputError
from torchfos.config.cluster import Cluster
from torchfos.config.study import StudyConfig
from torchfos.execution.resources import use_execution_context
from torchfos.execution.slurm import DEFAULT_CPU_COUNT, Stage, submit_stages
from torchfos.store.run_directory import RunDirectory
from torchfos.workflows.check import CheckedStudy, check_study
from torchfos.workflows.fit import fit_study
from torchfos.workflows.prepare import plan_study
from torchfos.workflows.register import register_study
from torchfos.workflows.resource_estimate import estimate_resources
from torchfos.workflows.shard import Shard, register_shard
from torchfos.workflows.status import wait_for_run

logger = logging.getLogger(__name__)

type Command = Literal["fit", "register"]

_MAX_SHARD_TIMEOUTS = 50  # A requeued shard resumes, whereas the other jobs restart.


def run_study(
    config: StudyConfig, command: Command, *, new_template: bool, wait: bool
) -> RunDirectory:
    """Check a study that has a `cluster` section, submit its jobs, and optionally `wait`."""
    if not (config.cluster and config.output):
        raise InputError("to be submitted, a study needs `cluster` and `output`")
    if not shutil.which("sbatch"):
        raise InputError(
            "cluster: `sbatch` is not on PATH; submit from a login node, or run on this machine "
            "with `--local`"
        )
    with use_execution_context():
        study = check_study(config, command)
    for note in study.cohort.notes:
        logger.warning(note)
    with RunDirectory.create(config.output, "run").acquire_lock() as run:
        job_config = config.model_copy(update={"cluster": None})
        stages = _build_stages(study, job_config, config.cluster, command, run, new_template)
        submit_stages(run, config.cluster, stages)
    logger.info(f"submitted; follow it with: torchfos status {shlex.quote(str(run.path))}")
    if wait:
        wait_for_run(run)
    return run


def _build_stages(
    study: CheckedStudy,
    config: StudyConfig,
    cluster: Cluster,
    command: Command,
    run: RunDirectory,
    new_template: bool,
) -> list[Stage]:
    """The jobs receive the parsed `config`, so later edits of the study file do not affect them."""
    cohort, fit_resources = study.cohort, cluster.get_fit_resources()
    cohort_bytes = estimate_resources(cohort, study.settings).memory_bytes
    final_task = partial(fit_study if command == "fit" else register_study, config)
    final_stage = Stage(command, [final_task], fit_resources, cohort_bytes)
    if not cohort.has_shape:
        return [final_stage]
    shard_count = min(cluster.tasks, len(study.labeled.rows if study.labeled else cohort))
    shards = [Shard(number, shard_count) for number in range(1, shard_count + 1)]
    shard_tasks = [partial(_run_shard, config, shard, command) for shard in shards]
    concurrent_subjects = cohort.subset(slice(cluster.cpus or DEFAULT_CPU_COUNT))  # One per core.
    shard_bytes = estimate_resources(concurrent_subjects, study.settings).memory_bytes
    plan_task = partial(_plan_run, config, command, run, new_template)
    return [
        Stage("template", [plan_task], fit_resources, cohort_bytes),
        Stage("registration", shard_tasks, cluster, shard_bytes, _MAX_SHARD_TIMEOUTS),
        final_stage,
    ]


def _plan_run(config: StudyConfig, command: Command, run: RunDirectory, new_template: bool) -> None:
    with use_execution_context(), run.acquire_lock(wait=True):
        plan_study(config, command, run, new_template=new_template)


def _run_shard(config: StudyConfig, shard: Shard, command: Command) -> None:
    for failure in register_shard(config, shard, command)[1]:
        logger.warning(failure)
