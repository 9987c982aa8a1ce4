"""A run keeps its template only while it represents the cohort."""

import numpy as np
import pytest
import torch
from helpers.studies import make_cohort_arrays, make_subject_surface

from torchfos import Cohort
from torchfos.config.settings import Settings
from torchfos.store.run_directory import RunDirectory
from torchfos.workflows.template import choose_space

ARRAYS = make_cohort_arrays(20, 100, effect=0)
VERTICES = ARRAYS["vertices"]


def choose_template(vertices, run=None, **keys):
    cohort = Cohort(ARRAYS["faces"], VERTICES[: len(vertices)].copy())
    cohort.vertices[:] = torch.from_numpy(vertices)  # Bypasses the plausibility checks.
    settings = Settings(**keys).resolve_data_term(meshes_correspond=True)
    return choose_space(cohort, settings, run).template.vertices


def scale_one_surface(factors):
    vertices = VERTICES.copy()
    vertices[3] *= np.float32(factors)
    return vertices


@pytest.mark.parametrize(
    "initial_vertices",
    [
        VERTICES[:1],
        VERTICES[:10],
        scale_one_surface(1.5),
        scale_one_surface([1.3, 1, 0.7]),
    ],
    ids=["one subject", "half", "wrong size", "wrong shape"],
)
def test_unrepresentative_template_is_rebuilt(tmp_path, initial_vertices):
    run = RunDirectory.create(tmp_path, "run")
    choose_template(initial_vertices, run)
    assert torch.equal(choose_template(VERTICES, run), choose_template(VERTICES))


@pytest.mark.parametrize(
    "initial_vertices", [VERTICES[:11], scale_one_surface(1.02)], ids=["grown", "small edit"]
)
def test_representative_template_is_kept(tmp_path, initial_vertices):
    run = RunDirectory.create(tmp_path, "run")
    expected = choose_template(initial_vertices, run)
    assert torch.equal(choose_template(VERTICES, run), expected)


def test_surface_in_another_unit_leaves_no_scale_in_template(tmp_path):
    run = RunDirectory.create(tmp_path, "run")
    choose_template(scale_one_surface(1000), run)
    actual, expected = choose_template(VERTICES, run), choose_template(VERTICES)
    assert torch.pdist(actual) == pytest.approx(torch.pdist(expected), rel=0.005)


def test_iterated_template_is_rebuilt_after_any_correction(tmp_path):
    run, keys = RunDirectory.create(tmp_path, "run"), {"registration": {"template_rounds": 1}}
    initial = choose_template(scale_one_surface([1.02, 1, 1])[:5], run, **keys)
    assert not torch.equal(choose_template(VERTICES[:5], run, **keys), initial)


def test_sampled_template_is_rebuilt_only_if_its_sample_changes(tmp_path, monkeypatch):
    samples = []

    def record_sample(space, surfaces, iteration_count, **options):
        samples.append([surface.vertices for surface in surfaces])
        return space, []

    monkeypatch.setattr("torchfos.lddmm.template._DEFAULT_SUBJECT_COUNT", 3)
    monkeypatch.setattr("torchfos.lddmm.template._refine_template", record_sample)
    run, surfaces = (
        RunDirectory.create(tmp_path, "run"),
        [make_subject_surface(seed=seed) for seed in range(8)],
    )
    settings = Settings().with_data_term("varifold")
    choose_space(Cohort(surfaces=surfaces), settings, run)
    is_sampled = [any(torch.equal(s.vertices, v) for v in samples[0]) for s in surfaces]
    for excluded_row, build_count in ((is_sampled.index(False), 1), (is_sampled.index(True), 2)):
        choose_space(Cohort(surfaces=surfaces).subset(np.arange(8) != excluded_row), settings, run)
        assert len(samples) == build_count
