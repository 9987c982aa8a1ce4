import pytest
import torch
from helpers import reference_lddmm
from helpers.meshes import sphere
from helpers.reference_lddmm import compute_relative_error

from torchfos import GaussianKernel, InputError, shoot
from torchfos.kernels.backends.registry import bind_terms, load_backend
from torchfos.kernels.backends.selection import select_backend
from torchfos.lddmm.integrator import FOURTH_ORDER, RALSTON, THIRD_ORDER, GeodesicIntegrator
from torchfos.lddmm.options import RegistrationOptions
from torchfos.lddmm.shape_space import ShapeSpace
from torchfos.lddmm.velocity_inversion import solve_momenta

WIDTHS = (4, 2, 0.7)


def make_problem(count=200, unit=1.0):
    generator = torch.Generator().manual_seed(0)
    momenta, weights = torch.randn(2, count, 3, generator=generator, dtype=torch.float64)
    return (sphere(count, 10).vertices + 100) * unit, momenta * 0.3 * unit, weights


@pytest.mark.parametrize(
    ("backend", "dtype", "unit", "tolerance"),
    [
        ("numba", torch.float32, 1, 1e-4),
        ("numba", torch.float32, 1e-3, 1e-4),
        ("numba", torch.float64, 1, 1e-9),
        ("keops", torch.float32, 1, 1e-4),
    ],
)
def test_shoot_matches_dense_autograd(backend, dtype, unit, tolerance):
    vertices, momenta, weights = make_problem(unit=unit)
    widths = [width * unit for width in WIDTHS]
    inputs = [array.to(dtype).requires_grad_() for array in (vertices, momenta)]
    reference = [array.detach().double().requires_grad_() for array in inputs]
    actual = shoot(*inputs, GaussianKernel(widths), steps=3, backend=backend)
    expected = reference_lddmm.shoot(*reference, widths, 3)
    assert actual.dtype == dtype
    assert compute_relative_error(actual - vertices, expected - vertices) < tolerance
    gradients = torch.autograd.grad((actual * weights).sum(), inputs)
    for pair in zip(
        gradients, torch.autograd.grad((expected * weights).sum(), reference), strict=True
    ):
        assert compute_relative_error(*pair) < tolerance


@pytest.mark.parametrize(("scheme", "order"), [(RALSTON, 2), (THIRD_ORDER, 3), (FOURTH_ORDER, 4)])
def test_scheme_has_expected_order_with_exact_adjoint(scheme, order):
    vertices, momenta, weights = make_problem(60)
    state = torch.cat([vertices, 3 * momenta], 1)[None]
    terms = GaussianKernel(WIDTHS).build_mixture().build_term_table(1e-14)
    backend = load_backend("numba")
    coarse, fine, exact = (
        GeodesicIntegrator(bind_terms(backend, terms), scheme, n).integrate(state).end
        for n in (8, 16, 128)
    )
    assert compute_relative_error(coarse, exact) / compute_relative_error(
        fine, exact
    ) == pytest.approx(2**order, rel=0.25)

    integrator, cotangent = (
        GeodesicIntegrator(bind_terms(backend, terms), scheme, 2),
        weights.repeat(1, 2)[None],
    )
    perturbation = 1e-6 * cotangent.flip(1)
    change = (
        (
            integrator.integrate(state + perturbation).end
            - integrator.integrate(state - perturbation).end
        )
        * cotangent
    ).sum() / 2
    gradient = integrator.pull_back(integrator.integrate(state, keep_stages=True), cotangent)
    assert float((gradient * perturbation).sum()) == pytest.approx(float(change), rel=1e-5)


def test_single_point_moves_linearly():
    moved = shoot([[1.0, 2.0, 3.0]], [[0.5, 0.0, -1.0]], GaussianKernel(WIDTHS))
    assert moved[0].tolist() == pytest.approx([2.5, 2, 0])


@pytest.mark.parametrize("widths", [WIDTHS, (8,)])
def test_momenta_reproduce_smooth_velocities(widths):
    vertices = sphere(400, 10).vertices
    velocities = torch.sin(vertices / 6).roll(1, 1)
    kernel = GaussianKernel(widths)
    momenta = solve_momenta(vertices, velocities, kernel, load_backend("numba"))
    assert (
        compute_relative_error(
            reference_lddmm.build_kernel_matrix(vertices, vertices, widths) @ momenta, velocities
        )
        < 2e-3
    )


def test_invalid_input_raises():
    vertices, momenta, _ = make_problem(20)
    with pytest.raises(InputError, match="shape"):
        shoot(vertices, momenta[1:], GaussianKernel())
    with pytest.raises(InputError, match="finite"):
        shoot(vertices, momenta / 0, GaussianKernel())


@pytest.mark.parametrize(("pair_cost", "tolerance"), [(0, 1e-4), (1e4, 5e-3)])
def test_shape_space_deforms_template_like_shoot(monkeypatch, pair_cost, tolerance):
    """The second case plans grids, as for a large mesh."""
    monkeypatch.setattr("torchfos.kernels.particle_mesh._COST_PER_TILE_PAIR", pair_cost)
    template, kernel = sphere(200), GaussianKernel([0.6, 0.3])
    template = template.with_vertices(template.vertices.double() + 5)
    momenta = 0.01 * (3 * template.vertices).sin()
    space = ShapeSpace(template, None, RegistrationOptions("landmarks", select_backend(), kernel))
    expected = shoot(template, momenta, kernel, 100) - template.vertices
    actual = space.deform_template(momenta).vertices - template.vertices
    assert (actual - expected).norm() < tolerance * expected.norm()
