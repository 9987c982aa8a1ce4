"""The manual's examples run, its links resolve, and the demo recovers its planted effects."""

import contextlib
import functools
import os
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers.cli import run_cli
from helpers.meshes import compute_bump, make_asymmetric_surface, make_rotated_sphere
from helpers.sample_files import write_label
from nibabel import freesurfer

import torchfos
from torchfos import cli
from torchfos.io.writers import write_map, write_surface
from torchfos.mesh import isosurface
from torchfos.workflows import demo, segmentation_demo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK_VALIDATION = {"validation": {"repeats": 1, "permutations": 0, "bootstraps": 0}}


def extract_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"))


def run_console_examples(page, skipped_commands=()):
    """Run the page's commands. A `cd` lasts until the caller's `contextlib.chdir` ends."""
    for line in "".join(extract_code_blocks(page, "console")).splitlines():
        program, *arguments = shlex.split(line.removeprefix("$ "), comments=True)
        if program == "cd":
            os.chdir(*arguments)
        elif arguments[0] not in skipped_commands:
            assert (program, run_cli(*arguments)) == ("torchfos", 0), line


def run_python_examples(page, **namespace):
    exec("\n".join(extract_code_blocks(page, "python")), namespace)
    return namespace


def read_example_study(page):
    return yaml.safe_load(extract_code_blocks(page, "yaml")[0])


def write_freesurfer_subjects(directory, subject_count=16):
    """Write ellipsoids whose left hemisphere is thinner at +y in the class AD."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"participant_id": [f"sub-{i:02}" for i in range(subject_count)]})
    table["diagnosis"] = np.resize(["CN", "AD"], subject_count)
    table["age"] = rng.uniform(60, 80, subject_count).round(1)
    table["sex"] = np.resize(["F", "F", "M", "M"], subject_count)
    table.to_csv(directory / "participants.tsv", sep="\t", index=False)
    for row, subject in table.iterrows():
        subject_directory = directory / "subjects" / subject.participant_id
        for name in ("surf", "label"):
            (subject_directory / name).mkdir(parents=True)
        for prefix, offset in (("lh", -35), ("rh", 35)):
            mesh = make_rotated_sphere(700 + row, row)
            unit, faces = mesh.vertices.numpy(), mesh.faces.numpy()
            white = unit * rng.normal([30, 60, 45], 1.5) + [offset, 0, 0]
            thickness = 2.5 + rng.normal(0, 0.1, len(unit))
            if (prefix, subject.diagnosis) == ("lh", "AD"):
                thickness -= 0.5 * compute_bump(mesh.vertices, (0, 1, 0)).numpy()
            surfaces = {"sphere.reg": 100 * unit, "white": white, "pial": white + 2.5 * unit}
            stem = f"{subject_directory}/surf/{prefix}"
            for name, vertices in surfaces.items():
                freesurfer.write_geometry(f"{stem}.{name}", vertices, faces)
            freesurfer.write_morph_data(f"{stem}.thickness", thickness)
            cortex_indices = np.flatnonzero(unit[:, 0] * offset > -30)
            write_label(subject_directory / f"label/{prefix}.cortex.label", cortex_indices)


@pytest.fixture(scope="module")
def tutorial_directory(tmp_path_factory):
    """A directory in which the tutorial's commands have run, on a coarser cortex."""
    directory = tmp_path_factory.mktemp("tutorial")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "_VERTEX_COUNT", 642)
        with contextlib.chdir(directory):
            run_console_examples("docs/tutorial.md", skipped_commands=["fit"])  # `demo` ran it.
        yield directory


def test_tutorial_examples_run(tutorial_directory):
    with contextlib.chdir(tutorial_directory):
        assert run_python_examples("docs/tutorial.md")["model"].metrics["auc"] > 0.95
    scores = pd.read_csv(tutorial_directory / "scores.csv")
    assert (scores.label == scores.predicted).mean() > 0.95
    assert (tutorial_directory / "torchfos-demo" / "run" / "report.html").stat().st_size
    written = yaml.safe_load((tutorial_directory / "torchfos-demo" / "study.yaml").read_bytes())
    assert read_example_study("docs/tutorial.md").items() <= written.items()


def test_demo_recovers_planted_effects(tutorial_directory):
    demo_directory = tutorial_directory / "torchfos-demo"
    correlations = demo.compute_effect_correlations(demo_directory)
    directions = torchfos.load(demo_directory / "run").directions()
    for name, side, part_index in (("thickness", "left", 0), ("shape", "right", 1)):
        direction_correlation, pattern_correlation = correlations[name]
        assert direction_correlation > 0.6
        assert pattern_correlation > 0.85
        path = demo_directory / f"{side}.planted.func.gii"
        planted = torchfos.read_map(path, 1 if name == "shape" else name).abs()
        peak_index = directions[name].reshape(2 * len(planted), -1).norm(dim=1).argmax()
        assert peak_index // len(planted) == part_index
        assert planted[peak_index % len(planted)] > planted.max() / 2


def test_readme_and_explanation_examples_run(tmp_path):
    rng, surface = np.random.default_rng(0), make_asymmetric_surface(60)
    table = pd.DataFrame({"participant_id": list("abcdefghijkl"), "group": ["CN", "AD"] * 6})
    table.to_csv(tmp_path / "participants.tsv", sep="\t", index=False)
    (tmp_path / "surf").mkdir()
    for subject_id, group in table.itertuples(index=False):
        vertices = surface.vertices.numpy() + rng.normal(0, 0.2, (60, 3))
        thickness = rng.normal(2.5 - 0.3 * (group == "AD"), 0.1, 60)
        write_surface(tmp_path / f"surf/{subject_id}.surf.gii", surface.with_vertices(vertices))
        write_map(tmp_path / f"surf/{subject_id}.thickness.shape.gii", thickness)
    study = yaml.safe_dump(read_example_study("README.md") | QUICK_VALIDATION)
    for name in ("study.yaml", "new-subjects.yaml"):
        (tmp_path / name).write_text(study)
    with contextlib.chdir(tmp_path):
        model = run_python_examples("README.md")["model"]
        cohort = torchfos.Cohort.from_study("new-subjects.yaml").subset([0, 1])
    namespace = run_python_examples("docs/predictions.md", model=model, cohort=cohort)
    assert np.sign(namespace["explanation"].scores).tolist() == [-1, 1]


def test_freesurfer_examples_run(tmp_path):
    write_freesurfer_subjects(tmp_path)
    study = read_example_study("docs/freesurfer.md") | QUICK_VALIDATION
    study["freesurfer"]["resolution"], study["glm"]["permutations"] = 642, 99
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    with contextlib.chdir(tmp_path):
        run_console_examples("docs/freesurfer.md")
        assert 10 < (run_python_examples("docs/freesurfer.md")["p_values"] < 0.05).sum() < 321
    assert torchfos.load(tmp_path / "run").metrics["auc"] > 0.9


def test_segmentation_examples_run(tmp_path, monkeypatch):
    page, study_text = "docs/segmentations.md", segmentation_demo._STUDY_TEXT
    assert read_example_study(page) == yaml.safe_load(study_text)
    settings = QUICK_VALIDATION | {"registration": {"template_rounds": 1, "tolerance": 0.2}}
    write_demo = functools.partial(segmentation_demo.write_segmentation_demo, subject_count=8)
    monkeypatch.setattr(cli, "write_segmentation_demo", write_demo)
    monkeypatch.setattr(segmentation_demo, "_STUDY_TEXT", study_text + yaml.safe_dump(settings))
    monkeypatch.setattr(isosurface, "_MAX_VERTICES", 150)
    with contextlib.chdir(tmp_path):
        run_console_examples(page, skipped_commands=["pca", "fit"])  # `demo` includes them.
        namespace = run_python_examples(page)
        assert segmentation_demo.compute_mode_correlations(Path())["bend"] > 0.9
        assert len(list(Path("run/export").glob("sub-*.vtp"))) == 8
    assert (len(namespace["scores"]), len(namespace["registered"].momenta)) == (2, 8)


def test_python_guide_examples_run(tmp_path):
    with contextlib.chdir(tmp_path):
        assert run_python_examples("docs/python.md")["model"].metrics["auc"] > 0.95


def test_pytorch_examples_run(tmp_path):
    with contextlib.chdir(tmp_path):
        namespace = run_python_examples("docs/pytorch.md")
    assert namespace["velocities"].shape == (2, 100, 3)
    assert namespace["losses"][-1] < namespace["losses"][0] / 4


def test_divas_example_runs():
    assert run_python_examples("docs/divas.md")["divas"].ranks_ == {("FC", "SC"): 1}


def test_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts/api_reference.py"))
    page = script["PAGE"].read_text("utf-8")
    assert page == script["render_page"](), "run scripts/api_reference.py"


def test_readme_links_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    text = page.read_text("utf-8")
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
