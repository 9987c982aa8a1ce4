from dataclasses import replace

import pytest
import torch
from helpers import reference_lddmm
from helpers.meshes import sphere
from helpers.reference_lddmm import compute_relative_error

from torchfos import GaussianKernel, Surface, register, shoot
from torchfos.kernels import particle_mesh
from torchfos.kernels.backends.selection import select_backend
from torchfos.lddmm.lbfgs import InverseHessians
from torchfos.lddmm.objective import SMOOTH_VERIFICATION_LEVEL, VERIFICATION_LEVEL, Objective
from torchfos.lddmm.options import RegistrationOptions
from torchfos.lddmm.preconditioner import Preconditioner
from torchfos.lddmm.shape_space import ShapeSpace
from torchfos.lddmm.solver import Solver

WIDTHS = (4, 2, 1, 0.1)


def make_pair(count=300, amount=1.5, unit=1.0):
    template = sphere(count, 10)
    moved = template.vertices + amount * torch.sin(template.vertices.roll(1, 1) / 3)
    return Surface(template.vertices * unit, template.faces), Surface(moved * unit, template.faces)


def compute_rms_distance(first, second):
    return float((first - second).square().sum(1).mean().sqrt())


def test_optimum_is_stationary_for_dense_objective():
    template, target = make_pair(150)
    result = register(template, target, GaussianKernel(WIDTHS), 0.5, tolerance=0)

    def compute_gradient(momenta):
        momenta = momenta.clone().requires_grad_()
        end = reference_lddmm.shoot(template.vertices, momenta, WIDTHS, 10)
        energy = 2 * reference_lddmm.compute_hamiltonian(template.vertices, momenta, WIDTHS)
        return torch.autograd.grad((end - target.vertices).square().sum() + 0.5 * energy, momenta)[
            0
        ]

    assert (
        compute_gradient(result.momenta).norm() < 3e-3 * compute_gradient(0 * result.momenta).norm()
    )
    energy = 2 * reference_lddmm.compute_hamiltonian(template.vertices, result.momenta, WIDTHS)
    assert result.quality.energy == pytest.approx(float(energy), rel=1e-4)


@pytest.mark.parametrize(("widths", "amount"), [(WIDTHS, 1.5), (WIDTHS, 4), ((3,), 1.5), ((1,), 1)])
def test_shooting_reproduces_result(widths, amount):
    template, target = make_pair(amount=amount)
    kernel = GaussianKernel(widths)
    result = register(template, target, kernel, 0.01)
    assert result.quality.status == "ok"
    assert (
        compute_rms_distance(shoot(template.vertices, result.momenta, kernel), result.deformed)
        < 1e-3
    )
    finer = shoot(template.vertices, result.momenta, kernel, steps=60)
    assert compute_rms_distance(finer, target.vertices) < 0.04 * compute_rms_distance(
        template.vertices, target.vertices
    )
    assert result.quality.distance == pytest.approx(
        compute_rms_distance(result.deformed, target.vertices), rel=1e-2
    )


def test_result_is_invariant_to_unit_or_vertex_order():
    template, target = make_pair()
    expected = register(template, target, GaussianKernel(WIDTHS)).deformed - template.vertices
    order = torch.randperm(300, generator=torch.Generator().manual_seed(0))
    small = [
        Surface(mesh.vertices[order], order.argsort()[mesh.faces]) for mesh in make_pair(unit=1e-3)
    ]
    actual = register(*small, GaussianKernel(width / 1000 for width in WIDTHS))
    assert (
        compute_relative_error(1000 * (actual.deformed - small[0].vertices), expected[order]) < 0.01
    )


def test_tolerance_reduces_iterations():
    template, target = make_pair()
    coarse, fine = (
        register(template, target, GaussianKernel(WIDTHS), 0.001, tolerance=tolerance).quality
        for tolerance in (0.5, 0.005)
    )
    assert (coarse.status, fine.status) == ("ok", "ok")
    assert fine.distance <= 0.005 < coarse.distance <= 0.5
    assert coarse.iterations < fine.iterations


def test_identical_target_gives_zero_momenta():
    template, _ = make_pair()
    result = register(template, template)
    assert result.quality.status == "ok"
    assert not result.momenta.any()


def test_failures_are_flagged():
    template, target = make_pair(amount=4)
    order = torch.randperm(300, generator=torch.Generator().manual_seed(0))
    scrambled = Surface(target.vertices[order], target.faces)
    assert (
        register(template, scrambled, GaussianKernel(WIDTHS), max_iterations=40).quality.status
        != "ok"
    )
    assert (
        register(template, target, GaussianKernel(WIDTHS), max_iterations=1).quality.status != "ok"
    )


@pytest.mark.parametrize(("widths", "scale"), [((1e4,), 1), (WIDTHS, 1e20)])
def test_converged_result_far_from_target_is_distant(widths, scale):
    template, target = make_pair(100, amount=2)
    target = target.with_vertices(scale * target.vertices)
    assert register(template, target, GaussianKernel(widths)).quality.status == "distant"


def test_distant_parts_are_registered():
    meshes = [
        Surface(
            torch.cat([mesh.vertices, mesh.vertices + 1e4]),
            torch.cat([mesh.faces, mesh.faces + 60]),
        )
        for mesh in make_pair(60, amount=0.5)
    ]
    quality = register(*meshes, GaussianKernel(WIDTHS)).quality
    assert quality.distance < quality.initial_distance / 10


def test_preconditioner_approximates_damped_inverse():
    points = sphere(600, 10).vertices
    precondition = Preconditioner(points.float(), GaussianKernel(WIDTHS).build_mixture())
    damped = reference_lddmm.build_kernel_matrix(points, points, WIDTHS) + 2 * torch.eye(600)
    values = torch.linalg.eigvals(precondition(damped.float())).real
    assert 0.7 < values.min() < values.max() < 1.4


def test_inverse_hessian_matches_dense_bfgs():
    generator = torch.Generator().manual_seed(0)
    root = torch.randn(30, 30, generator=generator).double()
    hessian, steps = (
        root @ root.T + torch.eye(30),
        torch.randn(17, 30, generator=generator).double(),
    )
    inverse = InverseHessians(lambda field: field, torch.ones(2).double(), (10, 3))
    for step in steps:  # The second subject is masked, and keeps the identity.
        fields = (values.view(10, 3).expand(2, 10, 3) for values in (step, hessian @ step))
        inverse.update_history(slice(None), *fields, torch.tensor([True, False]))
    last = hessian @ steps[-1]
    expected = torch.eye(30).double() * (steps[-1] @ last) / (last @ last)
    for step in steps[-12:]:
        change = hessian @ step
        shear = torch.eye(30) - torch.outer(step, change) / (step @ change)
        expected = shear @ expected @ shear.T + torch.outer(step, step) / (step @ change)
    actual = inverse.apply(slice(None), root[0].view(10, 3).expand(2, 10, 3)).flatten(1)
    assert compute_relative_error(actual[0], expected @ root[0]) < 1e-10
    assert torch.equal(actual[1], root[0])


@pytest.mark.parametrize(("valid_count", "status"), [(0, "diverged"), (1, "ok")])
def test_diverged_verification_keeps_earlier_result(monkeypatch, valid_count, status):
    evaluate_batch, verifications = Objective.evaluate_batch, []

    def evaluate_with_fault(self, data_terms, momenta, level, **options):
        result = evaluate_batch(self, data_terms, momenta, level, **options)
        if level < VERIFICATION_LEVEL:
            return result
        verifications.append(result)
        if (
            len(verifications) <= valid_count
        ):  # Just far enough off that the optimization continues.
            return replace(
                result, deformed=result.deformed + (result.data_values / 300).sqrt().float()
            )
        return replace(
            result, data_values=result.data_values * torch.nan, deformed=result.deformed / 0
        )

    monkeypatch.setattr(Objective, "evaluate_batch", evaluate_with_fault)
    template, target = make_pair()
    kernel = GaussianKernel(WIDTHS)
    result = register(template, target, kernel)
    assert len(verifications) > 2
    assert result.quality.status == status
    if valid_count:
        again = shoot(template.vertices, result.momenta, kernel, order=4)
        assert compute_rms_distance(again, target.vertices) == pytest.approx(
            result.quality.distance, rel=1e-3
        )


def build_space(data_term="landmarks"):
    template, _ = make_pair(150)
    options = RegistrationOptions(data_term, select_backend(), GaussianKernel(WIDTHS), rotate=False)
    return ShapeSpace(template, None, options)


@pytest.mark.parametrize("data_term", ["landmarks", "varifold"])
def test_batch_gives_each_subject_its_own_result(data_term):
    space, targets = (
        build_space(data_term),
        [make_pair(150, amount)[1] for amount in (0.3, 2, 0, 1)],
    )
    for target, result in zip(targets, space.register(targets), strict=True):
        assert torch.equal(result.momenta, space.register([target])[0].momenta)


def test_batch_is_halved_when_out_of_memory(monkeypatch):
    space, targets = build_space(), [make_pair(150, amount / 10)[1] for amount in range(5)]
    expected, register_batch, batch_sizes = space.register(targets), Solver.register, []

    def register_with_limit(self, targets, initial_momenta):
        batch_sizes.append(len(targets))
        if len(targets) > 2:
            raise torch.OutOfMemoryError
        return register_batch(self, targets, initial_momenta)

    monkeypatch.setattr(Solver, "register", register_with_limit)
    for actual, reference in zip(space.register(targets), expected, strict=True):
        assert torch.equal(actual.momenta, reference.momenta)
    assert batch_sizes == [5, 2, 3, 1, 2]


@pytest.mark.parametrize("noise", [1e-6, 1e-4, 1e-3])
def test_subject_near_template_costs_no_more_than_real_subject(noise):
    template, target = make_pair()
    offsets = torch.randn(300, 3, generator=torch.Generator().manual_seed(0)) * noise
    near, real = (
        register(template, subject, GaussianKernel(WIDTHS)).quality
        for subject in (template.with_vertices(template.vertices + offsets), target)
    )
    assert near.status == "ok"
    assert near.iterations <= real.iterations


def test_single_gaussian_stops_near_optimum():
    template, target = make_pair()
    noise = torch.randn(300, 3, generator=torch.Generator().manual_seed(0)) / 10
    arguments = template, target.with_vertices(target.vertices + noise), GaussianKernel((5,))
    default, optimum = register(*arguments).quality, register(*arguments, tolerance=0).quality
    assert default.iterations < optimum.iterations / 3
    assert default.distance - optimum.distance < 0.01 * default.initial_distance


def test_particle_mesh_result_survives_exact_shooting(monkeypatch):
    monkeypatch.setattr(particle_mesh, "_COST_PER_TILE_PAIR", 100)
    template, target = (each.with_vertices(each.vertices.float()) for each in make_pair(600))
    kernel = GaussianKernel((6, 3, 1, 0.1))
    result = register(template, target, kernel, 0.01)
    deformed = shoot(template.vertices, result.momenta, kernel)
    initial_distance = result.quality.initial_distance
    assert 1e-5 < compute_rms_distance(deformed, result.deformed) < 1e-3 * initial_distance
    assert compute_rms_distance(deformed, target.vertices) < 0.04 * initial_distance


@pytest.mark.parametrize(("amount", "is_smooth"), [(0.3, True), (8, False)])
def test_only_smooth_flow_is_verified_with_fewer_steps(monkeypatch, amount, is_smooth):
    evaluate_batch, levels = Objective.evaluate_batch, []

    def record_level(self, data_terms, momenta, level, **options):
        levels.append(level)
        return evaluate_batch(self, data_terms, momenta, level, **options)

    monkeypatch.setattr(Objective, "evaluate_batch", record_level)
    template, target = make_pair(amount=amount)
    tolerance = compute_rms_distance(template.vertices, target.vertices) / 4
    register(template, target, GaussianKernel(WIDTHS), tolerance=tolerance)
    assert SMOOTH_VERIFICATION_LEVEL in levels
    assert (levels[-1] == SMOOTH_VERIFICATION_LEVEL) == is_smooth
