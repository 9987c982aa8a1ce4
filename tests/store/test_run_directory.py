import itertools
import json
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from torchfos import InputError
from torchfos.store.atomic import CorruptFileError, read_arrays, write_arrays
from torchfos.store.run_directory import RunDirectory


@pytest.fixture
def run_directory(tmp_path):
    return RunDirectory.create(tmp_path, "run")


def commit_files(run_directory, contents, command="fit", **options):
    with (
        run_directory.acquire_lock(),
        run_directory.commit_results(command, **options) as staging_directory,
    ):
        for filename, text in contents.items():
            (staging_directory / filename).parent.mkdir(exist_ok=True)
            (staging_directory / filename).write_text(text)


def read_text_files(root):
    return {path.relative_to(root).as_posix(): path.read_text() for path in root.rglob("*.txt")}


def test_commit_removes_previous_results_but_not_user_files(run_directory, tmp_path):
    commit_files(run_directory, {"a.txt": "1", "d/b.txt": "1"})
    (tmp_path / "d" / "user.txt").write_text("notes")
    commit_files(run_directory, {"c.txt": "1"}, keep_existing=True)
    assert len(read_text_files(tmp_path)) == 4
    commit_files(run_directory, {"a.txt": "2"})
    assert read_text_files(tmp_path) == {"a.txt": "2", "d/user.txt": "notes"}


def test_failed_commit_keeps_previous_results(run_directory, tmp_path):
    commit_files(run_directory, {"a.txt": "1"})
    with pytest.raises(TypeError):
        commit_files(run_directory, {"a.txt": "2", "b.txt": None})
    assert read_text_files(tmp_path) == {"a.txt": "1"}


@pytest.mark.parametrize("move_count", range(2, 6))
def test_next_lock_completes_interrupted_commit(run_directory, tmp_path, monkeypatch, move_count):
    original_replace, moved_paths = Path.replace, []
    commit_files(run_directory, {"a.txt": "1", "b.txt": "1", "old.txt": "1"})

    def replace_until_interrupt(source, target):
        if len(moved_paths) == move_count:
            raise KeyboardInterrupt
        moved_paths.append(original_replace(source, target))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_until_interrupt)
        commit_files(run_directory, {"a.txt": "2", "b.txt": "2"})
    assert run_directory.get_result_path("a.txt").read_text() == "2"
    assert run_directory.get_result_path("b.txt").read_text() == "2"
    with run_directory.acquire_lock():
        assert read_text_files(tmp_path) == {"a.txt": "2", "b.txt": "2"}


def test_create_rejects_directory_with_user_files(tmp_path):
    (tmp_path / "thesis.txt").write_text("text")
    with pytest.raises(InputError, match=r"thesis\.txt"):
        RunDirectory.create(tmp_path, "run")


def test_create_rejects_directory_of_different_kind(run_directory):
    with pytest.raises(InputError, match="holds a fitted run"):
        RunDirectory.create(run_directory.path, "model")


def test_lock_is_exclusive(run_directory):
    with (
        run_directory.acquire_lock(),
        pytest.raises(InputError, match="another torchfos"),
        run_directory.acquire_lock(),
    ):
        pass


def test_open_rejects_newer_format(tmp_path):
    (tmp_path / "torchfos.json").write_text(json.dumps({"format": 99, "kind": "run"}))
    with pytest.raises(InputError, match="newer torchfos"):
        RunDirectory.open(tmp_path, "run")


def test_corrupt_archive_never_yields_wrong_values(tmp_path):
    path, expected = tmp_path / "a.npz", np.arange(50.0)
    write_arrays(path, {"values": expected})
    content = path.read_bytes()
    flipped = [content[:i] + bytes([byte ^ 4]) + content[i + 1 :] for i, byte in enumerate(content)]
    truncated = [content[:length] for length in range(0, len(content), 7)]
    error_count = 0
    for corrupt_content in flipped + truncated:
        path.write_bytes(corrupt_content)
        try:
            assert all(np.array_equal(values, expected) for values in read_arrays(path).values())
        except CorruptFileError:
            error_count += 1
    assert error_count > expected.nbytes


def read_tables(root):
    """Return the content of each CSV file by its path, without archive timestamps."""
    return {
        re.sub("archive/[^/]+", "archive", path.relative_to(root).as_posix()): path.read_text()
        for path in root.rglob("*.csv")
    }


def test_commit_archives_only_results_that_it_would_lose(run_directory, tmp_path):
    commit_files(run_directory, {"a.csv": "1"})
    commit_files(run_directory, {"a.csv": "1"})
    commit_files(run_directory, {"a.csv": "1\n2"})
    assert read_tables(tmp_path) == {"a.csv": "1\n2"}
    commit_files(run_directory, {"a.csv": "3"})
    assert read_tables(tmp_path) == {"a.csv": "3", "archive/a.csv": "1\n2"}
    commit_files(run_directory, {"a.csv": "4"})
    assert len(list(tmp_path.glob("archive/*/a.csv"))) == 2


def test_commit_archives_commands_whose_inputs_differ(run_directory, tmp_path):
    run_directory.input_hashes.update(space="1", labels="1")
    commit_files(run_directory, {"pca/a.csv": "1"}, "pca")
    commit_files(run_directory, {"glm/a.csv": "1"}, "glm")
    run_directory.input_hashes["labels"] = "2"
    commit_files(run_directory, {"a.csv": "2"})
    assert read_tables(tmp_path).keys() == {"a.csv", "pca/a.csv", "archive/glm/a.csv"}
    assert not (tmp_path / "glm").exists()
    run_directory.input_hashes["space"] = "2"
    commit_files(run_directory, {"b.csv": "3"}, "register")
    assert [name for name in read_tables(tmp_path) if "archive" not in name] == ["b.csv"]


def test_commit_archives_user_file_at_result_path(run_directory, tmp_path):
    (tmp_path / "regions.csv").write_text("user")
    commit_files(run_directory, {"regions.csv": "result"})
    assert read_tables(tmp_path) == {"regions.csv": "result", "archive/regions.csv": "user"}


@pytest.mark.parametrize("move_count", range(17))
def test_interrupted_archiving_loses_nothing(run_directory, tmp_path, monkeypatch, move_count):
    original_replace, counter = Path.replace, itertools.count()
    old, new = {"a.csv": "1", "d/b.csv": "1"}, {"a.csv": "2", "c.csv": "2"}
    commit_files(run_directory, old)

    def replace_until_interrupt(source, target):
        if next(counter) == move_count:
            raise KeyboardInterrupt
        original_replace(source, target)

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_until_interrupt)
        commit_files(run_directory, new)
    with run_directory.acquire_lock():
        assert read_tables(tmp_path) in (old, new | {f"archive/{k}": v for k, v in old.items()})
