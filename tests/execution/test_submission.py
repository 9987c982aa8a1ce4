"""`submit_stages` on a real Slurm. Most jobs are held or run only shell lines, to stay cheap."""

import json
import os
import shutil

import pytest
from helpers.slurm import run_command, wait_until

from torchfos import InputError
from torchfos.config.cluster import Cluster
from torchfos.config.loader import load_config
from torchfos.execution import slurm_queue
from torchfos.execution.slurm import Stage, build_sbatch_options, submit_stages
from torchfos.store.run_directory import RunDirectory
from torchfos.workflows.status import describe_run, wait_for_run


@pytest.fixture
def run(slurm, tmp_path):
    yield RunDirectory.create(tmp_path / "run", "run")
    cancel_all_jobs()


def cancel_all_jobs():
    if job_ids := run_command("squeue", "-h", "-o", "%A").split():
        run_command("scancel", *job_ids)
    wait_until(lambda: not run_command("squeue", "-h"))


def submit_two_stages(run, **keys):
    """Submit an array of two tasks and a dependent job, and return the id of each."""
    cluster = load_config({"cpus": 1} | keys, Cluster)
    array = Stage("registration", [os.getpid] * 2, cluster, 1e8)
    submit_stages(
        run, cluster, [array, Stage("fit", [os.getpid], cluster.get_fit_resources(), 1e8)]
    )
    return [ids[0] for ids in json.loads((run.path / "jobs/submitted.json").read_text()).values()]


def test_submission_from_job_into_path_with_pattern_succeeds(run, tmp_path, monkeypatch):
    run = RunDirectory.create(tmp_path / "50% %j" / "run", "run")
    for name, value in {"JOB_ID": "999", "MEM_PER_CPU": "100", "CPUS_PER_TASK": "7"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    job_ids = submit_two_stages(run, setup=["echo $PWD"])
    wait_for_run(run)
    for job_id in job_ids:
        log = (run.path / "jobs" / f"{job_id}_0_log.out").read_text()
        assert log.startswith(f"{os.getcwd()}\n")  # noqa: PTH109
        assert "completed successfully" in log
    assert {path.name for path in tmp_path.iterdir()} == {"run", "50% %j"}
    shutil.copytree(run.path, tmp_path / "copy")  # A dangling link would raise.


def test_options_apply_per_job(run):
    options = {"hold": "true", "mem_per_cpu": 300, "exclusive": True, "comment": "a b"}
    fit = {"options": {"exclusive": "false", "mem-per-cpu": False, "comment": "fit"}}
    array_id, fit_id = submit_two_stages(run, options=options, fit=fit)
    array_text, fit_text = (run_command("scontrol", "show", "job", id) for id in (array_id, fit_id))
    for expected in ("JobHeldUser", "MinMemoryCPU=300M", "OverSubscribe=NO", "Comment=a b"):
        assert expected in array_text
    for expected in ("JobHeldUser", "MinMemoryNode=144M", "OverSubscribe=OK", "Comment=fit"):
        assert expected in fit_text


@pytest.mark.parametrize("fit", [{"partition": "cpu"}, {"gpus": 0}])
def test_node_options_are_not_inherited_by_other_nodes(fit):
    cluster = Cluster(gpus=1, options={"constraint": "a100", "qos": "long"}, fit=fit)
    assert cluster.get_fit_resources().options == {"qos": "long"}
    assert Cluster(options=cluster.options).get_fit_resources().options == cluster.options


def test_resubmission_keeps_user_files(run):
    job_ids = submit_two_stages(run, options={"hold": True})
    cancel_all_jobs()
    user_names = {"shards.pbs", f"{job_ids[1]}_notes.txt"}
    for name in user_names:
        (run.path / "jobs" / name).write_text("user")
    with pytest.raises(InputError, match="Slurm rejected the fit job"):
        submit_two_stages(run, options={"hold": True}, fit={"gpus": 1})
    assert {path.name for path in (run.path / "jobs").iterdir()} == user_names


def test_node_is_chosen_by_memory(slurm):
    def build_options(gigabytes, **keys):
        resources = Cluster(partition="mixed", **keys)
        options = build_sbatch_options(Stage("fit", [], resources, gigabytes * 2**30))
        return options["mem"], options["cpus-per-task"]

    assert build_options(2) == ("3072M", 4)
    assert build_options(160) == ("245760M", 2)
    assert build_options(400) == ("500000M", 2)
    assert build_options(900, memory_gb=100) == ("102400M", 2)
    with pytest.raises(InputError, match=r"needs about 900\.0 GB"):
        build_options(900)


def test_squeue_filters_in_environment_are_ignored(run, monkeypatch):
    submit_two_stages(run, options={"hold": True})
    with monkeypatch.context() as patch:
        patch.setenv("SQUEUE_PARTITION", "urgent")
        patch.setenv("SQUEUE_STATES", "RUNNING")
        assert "2 waiting" in "".join(describe_run(run.path))


def test_wait_survives_squeue_outage(run, tmp_path, monkeypatch):
    submit_two_stages(run, options={"hold": True})
    cancel_all_jobs()
    wrapper, counter = tmp_path / "squeue", tmp_path / "calls"
    wrapper.write_text(
        f"#!/bin/sh\necho >> {counter}\n[ $(wc -l < {counter}) -gt 4 ] || exit 1\n"
        f'exec {shutil.which("squeue")} "$@"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(slurm_queue, "_RETRY_DELAY_SECONDS", (0, 0))
    with pytest.raises(InputError, match="never started"):
        wait_for_run(run)


def test_preemption_is_reported_as_cause(run, tmp_path):
    submit_two_stages(run, setup=[f"touch {tmp_path}/started", "srun sleep 100"])
    wait_until((tmp_path / "started").exists)
    wait_until(lambda: run_command("squeue", "-h", "-t", "RUNNING").count("\n") == 1)
    run_command("sbatch", "-p", "urgent", "-c", "2", "-o", "/dev/null", "--wrap", "true")
    with pytest.raises(InputError, match=r"was preempted.*repeat the command"):
        wait_for_run(run)
