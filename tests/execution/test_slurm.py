import json
import os
from contextlib import suppress

import numpy as np
import pytest
from helpers.cli import run_cli
from helpers.slurm import run_command, wait_until
from helpers.studies import (
    FAST_VALIDATION,
    get_registration_mtimes,
    make_cohort_arrays,
    read_scores,
    write_study,
)

import torchfos
from torchfos.store.run_directory import RunDirectory


def open_pipe_for_writing(path):
    """Return a descriptor, which stays open, or None while the pipe has no reader."""
    with suppress(OSError):
        return os.open(path, os.O_WRONLY | os.O_NONBLOCK)


def get_status_output(directory, capsys):
    capsys.readouterr()
    assert run_cli("status", directory / "run") == 0
    return capsys.readouterr().out


def test_requeued_run_equals_local_run(slurm, tmp_path, capsys):
    cluster = {"tasks": 2, "cpus": 1, "setup": ["echo set up"], "options": {"comment": "a b"}}
    local, remote = tmp_path / "local", tmp_path / "on slurm"
    arrays, keys = make_cohort_arrays(), {"validation": FAST_VALIDATION, "cluster": cluster}
    torchfos.fit(write_study(local, arrays, **keys), local=True)
    # The first task blocks on this pipe, which replaces a registration, until it is requeued.
    first_key = np.load(local / "run" / "plan.npz")["keys"][0]
    run_path = RunDirectory.create(remote / "run", "run").path
    pipe_path = run_path / "registrations" / f"{first_key}.npz"
    pipe_path.parent.mkdir()
    os.mkfifo(pipe_path)

    assert run_cli("fit", write_study(remote, arrays, **keys)) == 0
    assert run_cli("fit", remote / "study.yaml") == 2
    assert "still in Slurm's queue" in capsys.readouterr().err
    task_id = json.loads((run_path / "jobs" / "submitted.json").read_text())["registration"][0]
    wait_until(lambda: open_pipe_for_writing(pipe_path))
    pipe_path.unlink()
    assert "working now: shard 1 of 2" in get_status_output(remote, capsys)
    run_command("scancel", "--signal", "USR2", task_id)  # As at the time limit.
    wait_until(lambda: run_command("squeue", "-h", "-j", task_id, "-o", "%T") == "PENDING")
    wait_until(lambda: len(get_registration_mtimes(remote)) >= 12)
    mtimes = get_registration_mtimes(remote)

    wait_until(lambda: not run_command("squeue", "-h"), 300)
    output = get_status_output(remote, capsys)
    for expected in ("24 done, 0 failed, 0 to do", "2 done", "results: AUC"):
        assert expected in output
    assert read_scores(remote) == pytest.approx(read_scores(local), abs=1e-6)
    assert get_registration_mtimes(remote).keys() == get_registration_mtimes(local).keys()
    assert mtimes.items() <= get_registration_mtimes(remote).items()
    assert (run_path / "jobs" / f"{task_id}_0_log.out").read_text().count("set up") == 2
    assert not list(run_path.rglob("*.pkl"))


def test_failed_job_cancels_dependents(slurm, tmp_path, capsys):
    cluster = {"setup": [f"rm -f {tmp_path}/s03.surf.gii"]}
    with pytest.raises(torchfos.InputError, match=r"s03\.surf\.gii: no such file"):
        torchfos.fit(write_study(tmp_path, make_cohort_arrays(8), cluster=cluster))
    output = get_status_output(tmp_path, capsys)
    assert "s03.surf.gii: no such file" in output
    assert "8 never started" in output


@pytest.mark.parametrize(
    ("cluster", "message"),
    [({"partition": "absent"}, "no partition 'absent'"), ({"fit": {"gpus": 1}}, "Slurm rejected")],
)
def test_rejected_request_leaves_queue_empty(slurm, tmp_path, capsys, cluster, message):
    assert run_cli("fit", write_study(tmp_path, make_cohort_arrays(8), cluster=cluster)) == 2
    assert message in capsys.readouterr().err
    assert not run_command("squeue", "-h")


def test_missing_sbatch_error_suggests_local_option(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert run_cli("register", write_study(tmp_path, make_cohort_arrays(8), cluster={})) == 2
    assert "--local" in capsys.readouterr().err
    assert run_cli("register", tmp_path / "study.yaml", "--local") == 0
