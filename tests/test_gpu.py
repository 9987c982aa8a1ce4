"""On a GPU, each job gives what it gives on the CPU.

Without one these tests skip, unless `--simulate-gpu` runs them under CUDA's device rules.
"""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from helpers import divas_cases, reference_lddmm
from helpers.cli import run_cli
from helpers.longitudinal import make_visit_arrays
from helpers.meshes import make_asymmetric_surface, make_point_cloud, randomize_pose, sphere
from helpers.reference_lddmm import compute_relative_error
from helpers.simulated_gpu import simulate_gpu
from helpers.studies import FAST_VALIDATION, make_cohort_arrays, write_study

import torchfos
from torchfos import Cohort, GaussianKernel
from torchfos.execution.diagnostics import run_diagnostics
from torchfos.kernels.backends.registry import EXACT_CUTOFF, load_backend
from torchfos.kernels.formulas import GEODESIC, GEODESIC_ADJOINT, VARIFOLD
from torchfos.kernels.operator import KernelOperator

GPU = torch.device("cuda")
KERNEL = GaussianKernel((1.5, 0.7, 0.1))
PRECISIONS = [
    ("triton", torch.float32, 1e-4),
    ("triton", torch.float64, 1e-8),
    ("keops", torch.float32, 1e-4),
]


@pytest.fixture(autouse=True)
def require_gpu(request):
    is_simulated = request.config.getoption("--simulate-gpu")
    if not (is_simulated or torch.cuda.is_available()):
        pytest.skip("there is no GPU")
    with simulate_gpu() if is_simulated else nullcontext():
        yield


@pytest.mark.parametrize("formula", [GEODESIC, GEODESIC_ADJOINT, VARIFOLD])
@pytest.mark.parametrize(("backend", "dtype", "tolerance"), PRECISIONS)
def test_sums(backend, dtype, tolerance, formula):
    terms = KERNEL.build_mixture().build_term_table(EXACT_CUTOFF[dtype])
    for count in (2, 31, 1024, 1025, 40_001):
        subjects = [make_point_cloud(count, seed, side=count ** (1 / 3)) for seed in range(3)]
        rows = torch.stack([torch.cat(own[: formula.vector_count], 1) for own in subjects]).to(
            dtype
        )
        actual, again = (
            load_backend(backend).sum_pairs(formula, terms, rows.cuda()) for _ in range(2)
        )
        expected = load_backend("numba").sum_pairs(formula, terms, rows.double())
        assert compute_relative_error(actual.cpu(), expected) < tolerance
        assert torch.equal(actual, again)


@pytest.mark.parametrize(("backend", "dtype", "tolerance"), PRECISIONS)
def test_sigma_and_products(backend, dtype, tolerance):
    points = make_point_cloud(40_001, 0, side=60)[0]
    momenta = torch.randn(50, 40_001, 3, generator=torch.Generator().manual_seed(0)).to(dtype)
    inputs = KernelOperator(points.cuda(), KERNEL, load_backend(backend))
    reference = KernelOperator(points, KERNEL, load_backend("numba"))
    assert (
        compute_relative_error(
            inputs.compute_gram(momenta), reference.compute_gram(momenta.double())
        )
        < tolerance
    )
    assert (
        compute_relative_error(
            inputs.apply(momenta[:1], 2), reference.apply(momenta[:1].double(), 2)
        )
        < tolerance
    )


def test_shooting_and_its_gradient():
    vertices, momenta, weights, _ = make_point_cloud(300, 0, side=6)
    inputs, reference = (momenta / 20).to(GPU, torch.float32), momenta / 20
    actual = torchfos.shoot(vertices.float(), inputs.requires_grad_(), KERNEL, 3).cpu()
    expected = reference_lddmm.shoot(vertices, reference.requires_grad_(), KERNEL.widths, 3)
    (actual * weights + expected * weights).sum().backward()
    assert compute_relative_error(actual - vertices, expected - vertices) < 1e-4
    assert compute_relative_error(inputs.grad.cpu(), reference.grad) < 1e-4


@pytest.mark.parametrize("term", ["landmarks", "varifold", "currents", "sinkhorn"])
def test_registration(term):
    pair = make_asymmetric_surface(), make_asymmetric_surface(bulge=0.3)
    actual, expected = (
        torchfos.register(*pair, data_term=term, device=device).deformed - pair[0].vertices
        for device in ("cuda", "cpu")
    )
    assert compute_relative_error(actual, expected) < 0.05


def assert_scores_match_cpu(cohort, *, backend="auto", output=None, **settings):
    """Compare fits on both devices, and return the GPU's."""
    settings["validation"] = FAST_VALIDATION
    actual = torchfos.fit(cohort, device="cuda", backend=backend, output=output, **settings)
    expected = torchfos.fit(cohort, device="cpu", **settings)
    assert actual.space.backend.name == ("triton" if backend == "auto" else backend)
    model = torchfos.load(output) if output else actual
    scores, expected_scores = (
        each.decision_function(cohort).reshape(len(each.list_subject_ids(cohort)), -1).T
        for each in (model, expected)
    )
    for columns in zip(scores, expected_scores, strict=True):
        assert np.corrcoef(*columns)[0, 1] > 0.99
    assert actual.trajectory(1.0)[0].vertices.isfinite().all()
    return actual


@pytest.mark.parametrize("backend", ["auto", "keops"])
def test_ventricles_match_cpu(backend, shared_data):
    data = np.load(shared_data / "cohorts/ventricles.npz")
    rows = data["labels"] != "HCM"
    # Without maps and size, the scores depend on the registrations alone.
    cohort = Cohort(data["faces"], data["vertices"][rows], labels=data["labels"][rows])
    assert_scores_match_cpu(cohort, backend=backend, positive="DCM", keep_size=False)


def test_cohort_of_gpu_tensors_matches_cpu(tmp_path):
    data = make_cohort_arrays(effect=0.4)
    maps = {name: torch.from_numpy(values).cuda() for name, values in data.pop("maps").items()}
    arrays = {name: torch.from_numpy(data[name]).cuda() for name in ("faces", "vertices")}
    assert_scores_match_cpu(Cohort(**data | arrays, maps=maps), output=tmp_path, positive="AD")


def test_cohort_without_correspondence_matches_cpu(tmp_path):
    surfaces = [
        randomize_pose(make_asymmetric_surface(200 + row, row, bulge=0.03 * row), row)
        for row in range(12)
    ]
    cohort = Cohort(surfaces=surfaces, labels=np.repeat(["C", "AD"], 6))
    assert_scores_match_cpu(cohort, output=tmp_path, positive="AD")


@pytest.mark.parametrize(
    "outcome",
    [
        {"labels": np.resize(["C", "AD", "C", "MCI"], 24)},
        {"labels": None, "target": 60 + np.arange(24) % 2 * 5 + np.arange(24) / 4},
    ],
    ids=["classes", "target"],
)
def test_outcome_matches_cpu(outcome):
    assert_scores_match_cpu(Cohort(**make_cohort_arrays(vertex_count=60) | outcome))


def test_visits_match_cpu():
    cohort = Cohort(**make_visit_arrays([[0, 1]] * 12, shrinking=0.03, has_shape=True))
    assert_scores_match_cpu(cohort, positive="AD")


def test_commands_succeed(tmp_path):
    arrays = make_cohort_arrays(14, 60)
    study = write_study(tmp_path, arrays, device="cuda", validation=FAST_VALIDATION)
    for arguments in (
        ("fit", study),
        ("predict", tmp_path / "run", study, "--report", tmp_path / "predictions.html"),
        ("compare", study, "--splits", 1, "--method", "FLDA"),
        ("pca", study, "--project", study),
        ("export", study),
        ("glm", study),
    ):
        assert run_cli(*arguments) == 0


def test_flda():
    data, surface = make_cohort_arrays(), sphere(150)
    maps, labels = torch.from_numpy(data["maps"]["thickness"]), data["labels"]
    actual, expected = (torchfos.FLDA(surface).fit(rows, labels) for rows in (maps.cuda(), maps))
    assert np.allclose(actual.decision_function(maps.cuda()), expected.decision_function(maps))


def test_divas():
    names = dict.fromkeys("ABC", 300)
    blocks, truth = divas_cases.simulate_blocks({"ABC": 2, "AB": 2, "C": 3}, names, 200, 0, (3, 6))
    actual, expected = (torchfos.DIVAS(device=device).fit(blocks) for device in ("cuda", "cpu"))
    assert actual.ranks_ == expected.ranks_ == divas_cases.get_ranks(truth)
    marks = [np.asarray(one.jackstraw(("A", "B"), "A").significant) for one in (actual, expected)]
    assert np.equal(*marks).mean() > 0.9
    assert actual.chance_ranks().keys() == expected.chance_ranks().keys()


def test_doctor_reports_default_backend():
    lines = [finding.text for finding in run_diagnostics()]
    (default,) = (line for line in lines if line.startswith("triton on cuda:0"))
    assert "default): ok" in default
    assert not any("FAILED" in line for line in lines)
