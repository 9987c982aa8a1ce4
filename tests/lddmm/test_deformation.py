import numpy as np
import pytest
import pyvista
import torch
from helpers import reference_lddmm
from helpers.meshes import make_asymmetric_surface, make_point_cloud, randomize_pose, sphere
from helpers.reference_lddmm import compute_relative_error

import torchfos
from torchfos import Deformation, GaussianKernel, InputError, Surface
from torchfos.lddmm import transport

KERNEL = GaussianKernel((2, 0.8))


@pytest.fixture(scope="module")
def deformation():
    points, momenta, *_ = make_point_cloud(30, 0, side=5)
    return Deformation(points, momenta / 3, KERNEL)


@pytest.mark.parametrize("time", [1, -0.5])
def test_transform_matches_dense_flow(deformation, time):
    points = make_point_cloud(300, 1, side=6)[0].flip(0)
    expected = reference_lddmm.shoot(
        torch.cat([deformation.points, points]),
        torch.cat([deformation.momenta * time, 0 * points]),
        KERNEL.widths,
        int(20 * abs(time)),
    )[30:]
    actual = deformation.transform(points, time)
    assert compute_relative_error(actual - points, expected - points) < 1e-8


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_transform_is_the_same_with_and_without_gradients(dtype, monkeypatch):
    monkeypatch.setattr(transport, "_CHUNK_SIZE", 100)
    controls, momenta, *_ = (array.to(dtype) for array in make_point_cloud(300, 0, side=20))
    deformation = Deformation(controls, momenta / 3, GaussianKernel((2, 1, 0.3)), steps=2)
    points = make_point_cloud(250, 1, side=22)[0].to(dtype)
    expected = deformation.transform(points.clone().requires_grad_())
    torch.testing.assert_close(deformation.transform(points), expected.detach())


def test_inverse_returns_points(deformation):
    points = make_point_cloud(100, 1, side=6)[0]
    moved = deformation.transform(points)
    assert (
        compute_relative_error(moved - deformation.invert().transform(moved), moved - points) < 1e-3
    )


def test_large_deformation_gets_more_steps(deformation):
    points, momenta = deformation.points, 12 * deformation.momenta
    expected = torchfos.shoot(points, momenta, KERNEL, 100, order=4) - points
    errors = [
        compute_relative_error(each.transform(points) - points, expected)
        for each in (Deformation(points, momenta, KERNEL, steps=steps) for steps in (None, 20))
    ]
    assert errors[0] < 0.01 < errors[1]


def test_batch_of_momenta_transforms_mesh_pair(deformation):
    mesh, momenta = sphere(20, 2), torch.stack([deformation.momenta, -deformation.momenta])
    pair = mesh.vertices.numpy(), mesh.faces.numpy()
    _, actual = Deformation(deformation.points, momenta, KERNEL).transform(pair)
    torch.testing.assert_close(actual.vertices, deformation.transform(mesh.vertices, -1))
    mapped = torch.vmap(lambda p: Deformation(deformation.points, p, KERNEL).transform(pair[0]))
    torch.testing.assert_close(mapped(momenta)[1], actual.vertices)


def test_registration_ignores_inference_mode_and_autocast():
    def compute_determinants():
        template = sphere(40, 10)
        targets = 1.1 * template.vertices[None]
        (result,) = torchfos.register(template, targets, data_term="varifold", max_iterations=3)
        return result.deformation.compute_jacobian_determinant(template, time=0.1)

    expected = compute_determinants()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(compute_determinants(), expected)


def test_path_matches_transform(deformation):
    points = make_point_cloud(20, 1, side=6)[0]
    path = deformation.compute_path(points, frame_count=3)
    expected = torch.stack([deformation.transform(points, time) for time in (0, 0.5, 1)])
    torch.testing.assert_close(path, expected)


def test_jacobian_matches_finite_differences(deformation):
    points, offsets = make_point_cloud(20, 1, side=6)[0], 1e-5 * torch.eye(3).double()[:, None]
    differences = deformation.transform(points + offsets) - deformation.transform(points - offsets)
    expected = torch.linalg.det(differences.transpose(0, 1) / 2e-5)
    torch.testing.assert_close(
        deformation.compute_jacobian_determinant(points), expected, atol=1e-6, rtol=0
    )


def test_transform_passes_gradcheck():
    inputs = [array.requires_grad_() for array in make_point_cloud(4, 0, side=2)[:3]]
    assert torch.autograd.gradcheck(
        lambda q, p, x: Deformation(q, p / 5, KERNEL).transform(x, 0.1), inputs, fast_mode=True
    )


def test_saved_deformation_round_trips(deformation, tmp_path):
    deformation.save(tmp_path / "flow")
    loaded = Deformation.load(tmp_path / "flow")
    assert torch.equal(
        loaded.transform(deformation.points), deformation.transform(deformation.points)
    )


def test_shoot_batch_matches_single_subjects(deformation):
    momenta = torch.stack([deformation.momenta, -deformation.momenta]).float()
    actual = torchfos.shoot(deformation.points.float(), momenta, KERNEL, 2)
    assert actual.dtype == torch.float32
    assert torch.equal(actual[1], torchfos.shoot(deformation.points.float(), momenta[1], KERNEL, 2))


@pytest.mark.parametrize("value_shape", [(40,), (40, 1), (40, 7), (2, 40, 3)])
def test_kernel_matches_dense_product(value_shape):
    x, y = make_point_cloud(600, 0, side=9)[0].flip(0), make_point_cloud(40, 1, side=9)[0]
    values = torch.randn(value_shape, generator=torch.Generator().manual_seed(0)).double()
    inputs = [array.clone().requires_grad_() for array in (x, y, values)]
    actual = KERNEL(*inputs)
    expected = reference_lddmm.build_kernel_matrix(*inputs[:2], KERNEL.widths) @ inputs[2]
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(result.sin().sum(), inputs) for result in (actual, expected))
    torch.testing.assert_close(*gradients)


def test_registration_of_list_carries_its_deformation():
    template = sphere(80, 10)
    targets = [template.with_vertices(template.vertices * scale) for scale in (1.1, 0.9)]
    mesh = pyvista.PolyData.from_regular_faces(template.vertices.numpy(), template.faces.numpy())
    results = torchfos.register(mesh, targets)
    assert torch.equal(results[1].momenta, torchfos.register(template, targets[1]).momenta)
    deformed = results[0].deformation.transform(mesh)
    torch.testing.assert_close(deformed.vertices, results[0].deformed, atol=1e-9, rtol=0)
    assert (deformed.vertices - targets[0].vertices).abs().max() < 0.05


@pytest.mark.parametrize(("vertex_count", "tolerance"), [(200, 1e-9), (260, 0.4)])
def test_rigid_alignment_recovers_pose(vertex_count, tolerance):
    expected = make_asymmetric_surface(vertex_count)
    actual = torchfos.align_rigid(randomize_pose(expected, 0), make_asymmetric_surface(200))
    assert (actual.vertices - expected.vertices).norm(dim=1).max() < tolerance


def test_procrustes_alignment_removes_similarity():
    surface = make_asymmetric_surface()
    larger = surface.with_vertices(1.2 * surface.vertices)
    aligned, mean = torchfos.align_procrustes(
        [randomize_pose(surface, 0), randomize_pose(larger, 1)]
    )
    for each in aligned:
        torch.testing.assert_close(each.vertices, mean.vertices)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.transform(np.zeros((4, 2))), r"points must have shape"),
        (lambda d: d.transform([[0, 0, 0], [0, 0]]), "points: expected a rectangular array"),
        (lambda d: d.transform(d.points / 0), "must be finite"),
        (lambda d: d.transform(d.points, "1"), "time must be a number"),
        (lambda d: Deformation(d.points, d.momenta, (2, 1)), "kernel: is a tuple"),
        (lambda d: Deformation(d.points, d.momenta[1:], KERNEL), "must both have shape"),
        (lambda d: Deformation.load(__file__), "cannot be read"),
        (lambda d: KERNEL(d.points, d.points, np.ones(3)), "one row for each"),
        (lambda d: GaussianKernel(3), "list of numbers"),
        (lambda d: GaussianKernel("12"), "list of numbers"),
        (lambda d: KERNEL(d.points.expand(2, -1, -1), d.points, np.ones((3, 30, 1))), "batch"),
        (lambda d: torchfos.register(d.points, d.points), "is not a mesh"),
        (
            lambda d: torchfos.register(*[Surface(d.points, [[0, 1, 2]])] * 2, tolerance="1"),
            "tolerance",
        ),
    ],
)
def test_invalid_argument_raises(deformation, call, message):
    with pytest.raises(InputError, match=message):
        call(deformation)
