"""A run directory through successive commands: nothing is lost, mixed or written elsewhere."""

import shutil
from pathlib import Path

import pytest
import yaml
from helpers.cli import run_cli
from helpers.studies import make_cohort_arrays, write_study

import torchfos

NO_RESAMPLING = {"repeats": 1, "permutations": 0, "bootstraps": 0}
COMPARE_OPTIONS = ("--splits", 1, "--method", "FLDA", "--representation", "maps")


@pytest.fixture(scope="module", autouse=True)
def skip_figures():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchfos.workflows.publish.commit_report", lambda run: None)
        patch.setattr("torchfos.evaluation.comparison.encode_figure", lambda *arguments: b"")
        yield


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory, skip_figures):
    directory = tmp_path_factory.mktemp("original")
    study_path = write_study(directory, make_cohort_arrays(16, 60), validation=NO_RESAMPLING)
    assert run_cli("fit", study_path) == 0
    assert run_cli("compare", study_path, *COMPARE_OPTIONS) == 0
    return directory


@pytest.fixture
def study_path(original_directory, tmp_path):
    shutil.copytree(original_directory, tmp_path, dirs_exist_ok=True)
    return tmp_path / "study.yaml"


def edit_study(path, **keys):
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | keys))
    return path


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def remove_provenance(run_path):
    """Make a run look like one of torchfos 0.1.0."""
    (run_path / ".provenance.json").unlink()
    lines = (run_path / ".results.json").read_text().splitlines()
    (run_path / ".results.json").write_text("".join(x for x in lines if "comparison" not in x))


def test_unchanged_study_archives_nothing(study_path, tmp_path):
    for command in (["register"], ["fit"], ["compare", *COMPARE_OPTIONS]):
        assert run_cli(command[0], study_path, *command[1:]) == 0
    assert not (tmp_path / "run" / "archive").exists()
    assert (tmp_path / "run" / "model.npz").exists()


@pytest.mark.parametrize("has_provenance", [True, False])
def test_new_contrast_archives_fit_with_comparison(study_path, tmp_path, has_provenance, capsys):
    if not has_provenance:
        remove_provenance(tmp_path / "run")
    assert run_cli("fit", edit_study(study_path, label={"column": "group", "positive": "C"})) == 0
    (archive_path,) = tmp_path.glob("run/archive/*")
    assert str(archive_path) in capsys.readouterr().err
    assert torchfos.load(archive_path).positive == "AD"
    assert torchfos.load(tmp_path / "run").positive == "C"
    assert list(tmp_path.rglob("comparison.csv")) == [archive_path / "comparison.csv"]


@pytest.mark.parametrize("has_provenance", [True, False])
def test_register_with_new_settings_archives_fit(study_path, tmp_path, has_provenance):
    if not has_provenance:
        remove_provenance(tmp_path / "run")
    table = (tmp_path / "run" / "registration.csv").read_text()
    assert run_cli("register", edit_study(study_path, registration={"regularization": 5})) == 0
    assert [path.name for path in tmp_path.glob("run/*.csv")] == ["registration.csv"]
    (archive_path,) = tmp_path.glob("run/archive/*")
    assert (archive_path / "registration.csv").read_text() == table
    assert (archive_path / "model.npz").exists()


@pytest.mark.parametrize("has_provenance", [True, False])
def test_copied_run_is_refitted_in_place(original_directory, study_path, tmp_path, has_provenance):
    if not has_provenance:
        remove_provenance(tmp_path / "run")
    original_files = read_files(original_directory)
    assert run_cli("fit", edit_study(tmp_path / "run" / "study.yaml", seed=7)) == 0
    assert read_files(original_directory) == original_files
    assert torchfos.load(tmp_path / "run").settings.seed == 7


def test_copy_without_hidden_files_is_archived_whole(original_directory, study_path, tmp_path):
    run_path, original_files = tmp_path / "run", read_files(original_directory)
    for filename in (".provenance.json", ".results.json"):
        (run_path / filename).unlink()
    for filename in ("regions.csv", "notes.txt"):
        (run_path / filename).write_text("text")
    label = {"column": "group", "positive": "C"}
    assert run_cli("fit", edit_study(run_path / "study.yaml", label=label)) == 0
    assert read_files(original_directory) == original_files
    (archive_path,) = run_path.glob("archive/*")
    assert torchfos.load(archive_path).positive == "AD"
    for filename in ("regions.csv", "comparison.csv"):
        assert list(run_path.rglob(filename)) == [archive_path / filename]
    assert (run_path / "notes.txt").exists()


def test_edited_output_of_stored_study_is_used(study_path, tmp_path):
    stored_path = edit_study(tmp_path / "run" / "study.yaml", output=str(tmp_path / "other"))
    assert run_cli("register", stored_path) == 0
    assert (tmp_path / "other" / "registration.csv").exists()


@pytest.mark.parametrize("command", ["check", "fit"])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"template": "run/directions/mean.surf.gii"}, "is a result of this run"),
        ({"surfaces": "run/../run/directions/{id}.surf.gii"}, "is a result of this run"),
        ({"output": "."}, "torchfos did not write"),
    ],
)
def test_unsafe_output_is_rejected(study_path, tmp_path, capsys, command, keys, message):
    files = read_files(edit_study(study_path, **keys).parent)
    assert run_cli(command, study_path) == 2
    assert message in capsys.readouterr().err
    assert read_files(tmp_path) == files


def test_predict_ignores_output(study_path, tmp_path):
    assert run_cli("predict", tmp_path / "run", edit_study(study_path, output="subjects.csv")) == 0


def test_interrupt_during_network_training_stops_compare(study_path, tmp_path, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("sklearn.neural_network.MLPClassifier._backprop", raise_interrupt)
    table = Path(tmp_path, "run", "comparison.csv").read_text()
    assert run_cli("compare", study_path, "--splits", 1, "--method", "network") == 130
    assert Path(tmp_path, "run", "comparison.csv").read_text() == table
