"""After any interruption, a rerun gives the same results and repeats no completed registration."""

import shutil
import time

import numpy as np
import pytest
from helpers.cli import run_cli
from helpers.studies import (
    FAST_VALIDATION,
    get_registration_mtimes,
    make_cohort_arrays,
    read_scores,
    write_study,
)
from helpers.subprocesses import start_fit

import torchfos
from torchfos import Cohort


def wait_for_exit_code(child):
    child.join()
    return child.exitcode


def read_results(directory):
    """Return the content of each result file that does not contain the directory's path."""
    paths = [*directory.glob("run/[!.]*"), *directory.glob("run/directions/*")]
    return {p.name: p.read_bytes() for p in paths if p.suffix in (".csv", ".json", ".gii")}


def assert_rerun_completes(study_path, reference_directory):
    mtimes = get_registration_mtimes(study_path.parent)
    torchfos.fit(study_path)
    assert mtimes.items() <= get_registration_mtimes(study_path.parent).items()
    assert read_results(study_path.parent) == read_results(reference_directory)


def test_rerun_recovers_from_kill_at_random_times(study_path, reference_directory, tmp_path):
    child = start_fit(study_path)  # It returns once the fork server is ready.
    start_time = time.monotonic()
    assert wait_for_exit_code(child) == 0
    duration, registration_counts = time.monotonic() - start_time, set()
    for fraction in (np.arange(5) + np.random.default_rng(0).random(5)) / 5:
        shutil.rmtree(tmp_path / "run")
        child = start_fit(study_path)
        child.join(fraction * duration)
        child.kill()
        child.join()
        registration_counts.add(len(get_registration_mtimes(tmp_path)))
        assert_rerun_completes(study_path, reference_directory)
    assert len(registration_counts) > 1


@pytest.mark.parametrize("max_bytes", [10, 5_000, 60_000])
def test_full_disk_loses_no_results(study_path, reference_directory, max_bytes):
    assert wait_for_exit_code(start_fit(study_path, max_file_bytes=max_bytes)) == 1
    assert_rerun_completes(study_path, reference_directory)
    assert wait_for_exit_code(start_fit(study_path, max_file_bytes=max_bytes, seed=1)) == 1
    assert read_results(study_path.parent) == read_results(reference_directory)


def test_concurrent_fits_leave_consistent_results(study_path, reference_directory):
    children = [start_fit(study_path) for _ in range(2)]
    assert sorted(map(wait_for_exit_code, children)) in ([0, 0], [0, 2])
    assert read_results(study_path.parent) == read_results(reference_directory)


def test_corrupt_files_are_recomputed(study_path, reference_directory, tmp_path):
    torchfos.fit(study_path)
    mtimes, run_path = get_registration_mtimes(tmp_path), tmp_path / "run"
    truncated, bit_flipped = (run_path / "registrations" / name for name in sorted(mtimes)[:2])
    for path in (truncated, *run_path.glob("[!.]*.*"), run_path / ".results.json"):
        path.write_bytes(path.read_bytes()[:-10])
    content = bytearray(bit_flipped.read_bytes())
    content[5000] ^= 1
    bit_flipped.write_bytes(content)
    with pytest.raises(torchfos.InputError, match="corrupt"):
        torchfos.load(run_path)
    torchfos.fit(study_path)
    recomputed = dict(get_registration_mtimes(tmp_path).items() - mtimes.items())
    assert recomputed.keys() == {truncated.name, bit_flipped.name}
    assert read_results(tmp_path) == read_results(reference_directory)


def test_only_changed_subjects_are_registered_again(arrays, study_path, tmp_path):
    assert run_cli("register", study_path) == 0
    mtimes = get_registration_mtimes(tmp_path)
    relabeled = arrays | {"labels": arrays["labels"][::-1]}
    assert run_cli("fit", write_study(tmp_path, relabeled, validation=FAST_VALIDATION, seed=3)) == 0
    assert run_cli("fit", tmp_path / "run" / "study.yaml") == 0
    assert get_registration_mtimes(tmp_path) == mtimes

    extended = make_cohort_arrays(14, 300, seed=1)
    extended["vertices"][:12] = arrays["vertices"]
    extended["vertices"][4] *= [1.02, 1, 1]
    assert run_cli("fit", write_study(tmp_path, extended, validation=FAST_VALIDATION)) == 0
    assert len(get_registration_mtimes(tmp_path).items() - mtimes.items()) == 3
    (tmp_path / "run" / "template.npz").write_bytes(b"")
    assert run_cli("register", study_path) == 0
    assert len(get_registration_mtimes(tmp_path)) == 12 + 3
    assert run_cli("register", study_path, "--new-template") == 0
    assert len(get_registration_mtimes(tmp_path)) == 12 + 3 + 14


def test_memory_mapping_preserves_scores(arrays, study_path, reference_directory, monkeypatch):
    monkeypatch.setattr("torchfos.base.row_storage.MAX_BYTES_IN_MEMORY", 0)
    cohort = Cohort.from_study(study_path)
    assert np.array_equal(cohort.subset([5, 2]).vertices, arrays["vertices"][[5, 2]])
    torchfos.fit(study_path)
    assert np.array_equal(read_scores(study_path.parent), read_scores(reference_directory))
