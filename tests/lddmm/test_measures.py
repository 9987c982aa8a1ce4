import math

import pytest
import torch
from helpers import reference_lddmm
from helpers.meshes import (
    compute_mean_surface_distance,
    flip_random_faces,
    join_pair,
    make_asymmetric_surface,
    make_rotated_sphere,
    make_tube,
    sphere,
)
from helpers.reference_lddmm import compute_relative_error

from torchfos import InputError, Surface, register, shoot
from torchfos.kernels.backends.registry import load_backend
from torchfos.kernels.backends.selection import select_backend
from torchfos.lddmm.data_terms.crease_penalty import CreasePenalty
from torchfos.lddmm.data_terms.measures import (
    KernelDistance,
    SinkhornDistance,
    SurfaceDataTerm,
    build_patches,
)
from torchfos.lddmm.options import RegistrationOptions
from torchfos.lddmm.solver import choose_kernel
from torchfos.mesh.geometry import compute_face_normals
from torchfos.mesh.surface_distance import compute_surface_distance

CPU = torch.device("cpu")
TERMS = ["varifold", "currents", "sinkhorn"]


def build_data_term(template, target, width, name, backend="numba"):
    target_patches = build_patches(target, width)(target.vertices.float())
    if name == "sinkhorn":
        compare = SinkhornDistance(*target_patches, width)
    else:
        sums = load_backend(backend)
        compare = KernelDistance(*target_patches, width, sums, oriented=name == "currents")
    return SurfaceDataTerm(
        [(build_patches(template, width), compare, 1.0)], lambda points: 0 * points.sum()
    )


def compute_dense_product(first, second, width, name):
    overlap = first[1] @ second[1].T
    if name == "varifold":
        overlap = overlap**2 / torch.outer(first[1].norm(dim=1), second[1].norm(dim=1))
    return (reference_lddmm.build_kernel_matrix(first[0], second[0], [width]) * overlap).sum()


def compute_dense_transport(first, second, blur):
    """Return the entropic cost of moving area, for |x - y|² / 2, by Sinkhorn's iteration."""
    a, b = (normals.norm(dim=1) / normals.norm(dim=1).sum() for _, normals in (first, second))
    kernel = reference_lddmm.build_kernel_matrix(first[0], second[0], [math.sqrt(2) * blur])
    u = torch.ones_like(a)
    for _ in range(300):
        v = 1 / (a * u @ kernel)
        u = 1 / (kernel @ (b * v))
    return blur**2 * (a @ u.log() + b @ v.log())


def compare_with_dense(name, width, backend, evaluate_definition):
    template, target = make_asymmetric_surface(300), make_asymmetric_surface(370, 1, bulge=0.3)
    value, gradient = build_data_term(template, target, width, name, backend)(
        template.vertices.float()
    )
    points = template.vertices.clone().requires_grad_()
    expected = evaluate_definition(
        build_patches(template, width)(points), build_patches(target, width)(target.vertices)
    )
    return compute_relative_error(value, expected), compute_relative_error(
        gradient, torch.autograd.grad(expected, points)[0]
    )


@pytest.mark.parametrize("backend", ["numba", "keops"])
@pytest.mark.parametrize("width", [2, 9])
@pytest.mark.parametrize("name", ["varifold", "currents"])
def test_kernel_distance_matches_dense_definition(name, width, backend):
    def evaluate_definition(template_patches, target_patches):
        terms = (
            (1, template_patches, template_patches),
            (-2, template_patches, target_patches),
            (1, target_patches, target_patches),
        )
        total = sum(sign * compute_dense_product(a, b, width, name) for sign, a, b in terms)
        return total / (2 * math.pi * target_patches[1].norm(dim=1).sum())

    assert max(compare_with_dense(name, width, backend, evaluate_definition)) < 1e-3


def test_sinkhorn_distance_matches_converged_divergence():
    def evaluate_definition(template_patches, target_patches):
        terms = (
            (-1, template_patches, template_patches),
            (2, template_patches, target_patches),
            (-1, target_patches, target_patches),
        )
        return sum(sign * compute_dense_transport(a, b, 6) for sign, a, b in terms)

    assert max(compare_with_dense("sinkhorn", 12, "numba", evaluate_definition)) < 0.03


@pytest.mark.parametrize("name", TERMS)
def test_data_term_approximates_squared_distance(name):
    template = sphere(1500, 20)
    if name == "sinkhorn":
        target = Surface(template.vertices + torch.tensor([0.5, 0, 0]), template.faces)
    else:
        target = sphere(1500, 20.5)
    value, _ = build_data_term(template, target, 6, name)(template.vertices.float())
    assert float(value) == pytest.approx(0.25, rel=0.15)


def test_crease_penalty_is_nonzero_only_at_folds():
    mesh = make_tube()
    penalty = CreasePenalty(mesh)
    assert penalty(mesh.vertices * torch.tensor([0.2, 0.3, 3])) == 0
    folded = mesh.vertices.clone()
    folded[100, 2] += 4  # Past its neighbour, which is 2.7 further on.
    folded.requires_grad_()
    assert penalty(folded) > 1
    assert torch.autograd.gradcheck(penalty, folded, fast_mode=True)
    cone = Surface(
        [[0, 0, 9], [1, 0, 0], [0, 1, 0], [-1, -1, 0]], [[0, 1, 2], [0, 2, 3], [0, 3, 1]]
    )
    assert CreasePenalty(cone)(cone.vertices) == 0


def test_surface_distance_matches_parts():
    small, large = sphere(900, 10), sphere(1000, 12)
    assert compute_surface_distance(small, large).mean == pytest.approx(2, rel=0.02)
    assert compute_surface_distance(join_pair(small, large), join_pair(small, large)).rms < 1e-9
    assert compute_surface_distance(
        join_pair(small, large), join_pair(large, small)
    ).rms == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize("name", TERMS)
def test_registration_recovers_correspondence(name):
    template, target = make_asymmetric_surface(300), make_asymmetric_surface(380, 1, bulge=0.4)
    result = register(template, flip_random_faces(target), data_term=name)
    again = shoot(
        template.vertices,
        result.momenta,
        choose_kernel(template, RegistrationOptions(name, select_backend())),
    )
    assert (result.quality.status, result.quality.folded_faces) == ("ok", 0)
    assert compute_relative_error(again, result.deformed) < 1e-4
    residual = compute_mean_surface_distance(Surface(again, template.faces), target)
    assert residual < 0.15 < compute_mean_surface_distance(template, target) / 2
    assert result.quality.surface_distance == pytest.approx(residual, rel=0.25)
    # Each vertex ends near the point that has its own direction on the sphere.
    assert (
        compute_relative_error(
            result.closest(make_rotated_sphere(380, 1).vertices),
            make_rotated_sphere(300, 0).vertices,
        )
        < 0.1
    )


@pytest.mark.parametrize("name", ["varifold", "currents"])
def test_open_surface_boundaries_are_matched(name):
    template, target = make_tube(), make_tube(31, 13, radius=12, length=27)
    result = register(template, Surface(target.vertices, target.faces.flip(1)), data_term=name)
    assert result.quality.status == "ok"
    assert (result.deformed[:, :2].norm(dim=1) - 12).abs().max() < 0.5
    assert (result.deformed[-24:, 2] - 27).abs().max() < 0.5
    outward = (
        compute_face_normals(result.deformed, template.faces)
        * result.deformed[template.faces[:, 0]]
    )
    assert (outward[:, :2].sum(1) > 0).all()


@pytest.mark.compiles_keops
def test_result_is_invariant_to_unit_or_backend():
    pair = make_asymmetric_surface(), make_asymmetric_surface(240, 1, bulge=0.3)
    expected = register(*pair).deformed - pair[0].vertices
    metres = [Surface(mesh.vertices / 1000 + 1, mesh.faces) for mesh in pair]
    assert (
        compute_relative_error(1000 * (register(*metres).deformed - metres[0].vertices), expected)
        < 0.05
    )
    actual = register(*pair, device="cpu", backend="keops").deformed - pair[0].vertices
    assert compute_relative_error(actual, expected) < 0.05


def test_tolerance_reduces_iterations():
    pair = make_asymmetric_surface(), make_asymmetric_surface(240, 1, bulge=0.4)
    rough, close = (register(*pair, tolerance=tolerance).quality for tolerance in (0.3, 0))
    assert (rough.status, close.status) == ("ok", "ok")
    assert rough.distance <= 0.3
    assert rough.iterations < close.iterations


@pytest.mark.parametrize(("scale", "shift"), [(1000, 0), (1e-3, 0), (1, 500)])
def test_distant_subject_is_flagged(scale, shift):
    target = make_asymmetric_surface(240, 1)
    target = Surface(target.vertices * scale + shift, target.faces)
    assert register(make_asymmetric_surface(), target, max_iterations=60).quality.status != "ok"


def test_invalid_data_term_raises():
    with pytest.raises(InputError, match="must correspond"):
        register(make_asymmetric_surface(), make_asymmetric_surface(240), data_term="landmarks")
    with pytest.raises(InputError, match="not one of"):
        register(make_asymmetric_surface(), make_asymmetric_surface(240), data_term="chamfer")
