import numpy as np
import pytest
from helpers.cli import run_cli
from helpers.studies import (
    get_input_error_message,
    make_null_arrays,
    make_subject_surface,
    make_thickness,
    write_study,
)

from torchfos import Surface
from torchfos.io.writers import write_map, write_surface
from torchfos.workflows.check import check_study, parse_study


@pytest.fixture
def run(capsys):
    return lambda *arguments: (run_cli(*arguments), *capsys.readouterr())


def read_study(path, purpose="check"):
    return check_study(parse_study(path, purpose), purpose)


def test_check_summarizes_without_writing(tmp_path, run):
    status, out, _ = run("check", write_study(tmp_path, make_null_arrays(12), covariates=["age"]))
    assert status == 0
    assert not (tmp_path / "run").exists()
    for expected in (
        "AD (6, positive) against CN (6)",
        "shape, thickness",
        "age (number)",
        "time",
        "memory",
        "disk",
    ):
        assert expected in out


@pytest.mark.parametrize("command", ["check", "fit"])
def test_all_errors_are_listed_together(tmp_path, run, command):
    label = {"column": "group", "positive": "MCI"}
    path = write_study(tmp_path, make_null_arrays(12), covariates=["aeg"], maks="a", label=label)
    (tmp_path / "s1.surf.gii").unlink()
    write_map(tmp_path / "s2.thickness.shape.gii", make_thickness(0, 100))
    write_map(
        tmp_path / "s3.thickness.shape.gii",
        np.where(np.arange(120) == 4, np.nan, make_thickness(3)),
    )
    write_surface(
        tmp_path / "s4.surf.gii",
        Surface(-make_subject_surface().vertices, make_subject_surface().faces),
    )
    (tmp_path / "s5.surf.gii").write_text("<GIFTI")
    (tmp_path / "s5.thickness.shape.gii").write_text("")
    status, _, err = run(command, path)
    expected = [
        "study.yaml: maks: unknown key",
        "subjects.csv: column 'group': no subject has the positive class 'MCI'",
        "subjects.csv: has no column 'aeg'",
        f"subject s1: {tmp_path}/s1.surf.gii: no such file",
        f"subject s2: {tmp_path}/s2.thickness.shape.gii: has 100 values",
        f"subject s5: {tmp_path}/s5.surf.gii: cannot be read",
        f"subject s5: {tmp_path}/s5.thickness.shape.gii: the file is empty",
        f"subject s3: {tmp_path}/s3.thickness.shape.gii: map 'thickness' is NaN",
        f"subject s4: {tmp_path}/s4.surf.gii: fits the other subjects far better when mirrored",
    ]
    errors = [line for line in err.splitlines() if line.startswith("error")]
    assert all(cause in line for cause, line in zip(expected, errors, strict=True))
    assert status == 2
    assert not (tmp_path / "run").exists()


def test_required_keys_depend_on_purpose(tmp_path):
    path = write_study(tmp_path, make_null_arrays(1), output=None)
    assert len(read_study(path, "predict").cohort) == 1
    assert get_input_error_message(read_study, path, "register").endswith(
        "output: this key is required to register"
    )
    assert "subjects.csv: column 'group': has only one class, CN (1)" in get_input_error_message(
        read_study, path, "fit"
    )
    assert "label: this key is required" in get_input_error_message(
        read_study, write_study(tmp_path, label=None), "fit"
    )
    assert "is a file, not a directory" in get_input_error_message(
        read_study, write_study(tmp_path, output="subjects.csv/run")
    )


def test_check_rejects_too_few_subjects(tmp_path):
    assert "validation needs" in get_input_error_message(
        read_study, write_study(tmp_path, make_null_arrays(4))
    )


def test_check_accepts_divas_study(tmp_path, run):
    for name, width in (("a", 5), ("b", 7)):
        values = np.c_[np.arange(30), np.random.default_rng(width).normal(size=(30, width))]
        header = ",".join(["id", *"tuvwxyz"[:width]])
        np.savetxt(tmp_path / f"{name}.csv", values, "%g", ",", header=header, comments="")
    (tmp_path / "study.yaml").write_text("blocks: {a: a.csv, b: b.csv}\noutput: run\n")
    status, out, _ = run("check", tmp_path / "study.yaml")
    assert status == 0
    assert "subjects: 30\ntraits: a 5, b 7" in out
