import shutil

import pytest
from helpers.cli import run_cli
from helpers.studies import get_registration_mtimes, make_cohort_arrays, read_scores, write_study

import torchfos


def test_shards_partition_the_registrations(study_path, reference_directory, tmp_path, capsys):
    assert run_cli("register", study_path, "--shard", "2/3") == 0
    assert run_cli("status", tmp_path / "run") == 0
    assert "4 done, 0 failed, 8 to do" in capsys.readouterr().out
    assert run_cli("register", study_path, "--shard", "1/3") == 0
    assert run_cli("register", study_path, "--shard", "3/3") == 0
    mtimes = get_registration_mtimes(tmp_path)
    torchfos.fit(study_path)
    assert get_registration_mtimes(tmp_path) == mtimes
    assert read_scores(tmp_path) == pytest.approx(read_scores(reference_directory), abs=1e-6)


def test_later_shard_reads_only_its_subjects(study_path, tmp_path, capsys):
    assert run_cli("register", study_path, "--shard", "2/3") == 0
    for index in set(range(12)) - {0, 3, 6, 9}:
        (tmp_path / f"s{index:02}.surf.gii").write_text("corrupt")
    assert run_cli("register", study_path, "--shard", "1/3") == 0
    assert run_cli("status", tmp_path / "run") == 0
    assert "8 done, 0 failed, 4 to do" in capsys.readouterr().out


def test_shard_registers_modified_file(study_path, tmp_path):
    assert run_cli("register", study_path, "--shard", "1/2") == 0
    mtimes = get_registration_mtimes(tmp_path)
    write_study(tmp_path / "other", make_cohort_arrays(1, 300, seed=5))
    shutil.copy(tmp_path / "other" / "s00.surf.gii", tmp_path)
    assert run_cli("register", study_path, "--shard", "1/2") == 0
    assert len(get_registration_mtimes(tmp_path).keys() - mtimes.keys()) == 1


def test_shard_records_unreadable_file(study_path, tmp_path, capsys):
    assert run_cli("register", study_path, "--shard", "1/2") == 0
    (tmp_path / "s03.surf.gii").write_text("corrupt")
    assert run_cli("register", study_path, "--shard", "2/2") == 0
    assert run_cli("status", tmp_path / "run") == 0
    output = capsys.readouterr().out
    assert "11 done, 1 failed, 0 to do" in output
    assert "s03.surf.gii" in output


@pytest.mark.parametrize("text", ["0/3", "4/3", "2", "a/b", "-1/3", ""])
def test_invalid_shard_is_rejected(study_path, capsys, text):
    assert run_cli("register", study_path, "--shard", text) == 2
    assert "from 1 to N" in capsys.readouterr().err
