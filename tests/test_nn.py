import math
import runpy
from pathlib import Path

import pytest
import torch
from helpers import reference_lddmm
from helpers.meshes import flip_random_faces, make_asymmetric_surface, make_point_cloud, sphere

from torchfos import GaussianKernel, InputError, nn
from torchfos.kernels import autograd, sinkhorn
from torchfos.lddmm.data_terms.measures import import_samples_loss
from torchfos.mesh.geometry import compute_face_normals

TEMPLATE, TARGET = make_asymmetric_surface(12), make_asymmetric_surface(15, 1, bulge=0.3)
MOMENTA = torch.randn(2, 12, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def build_objective(loss_class):
    shooting, loss = nn.GeodesicShooting(TEMPLATE, steps=1), loss_class(TEMPLATE, 12)
    return lambda momenta: loss(shooting(momenta), TARGET.vertices, TARGET.faces)


@pytest.mark.parametrize("loss_class", [nn.VarifoldLoss, nn.CurrentsLoss])
def test_loss_matches_dense_definition(loss_class):
    def compute_product(first, second):
        normals = [compute_face_normals(each.vertices, each.faces) for each in (first, second)]
        centroids = [each.vertices[each.faces].mean(1) for each in (first, second)]
        weights = normals[0] @ normals[1].T
        if loss_class is nn.VarifoldLoss:
            weights = weights**2 / torch.outer(*(each.norm(dim=1) for each in normals))
        return (reference_lddmm.build_kernel_matrix(*centroids, [12]) * weights).sum()

    pairs = (1, TEMPLATE, TEMPLATE), (-2, TEMPLATE, TARGET), (1, TARGET, TARGET)
    area = compute_face_normals(TARGET.vertices, TARGET.faces).norm(dim=1).sum()
    expected = sum(sign * compute_product(*pair) for sign, *pair in pairs) / (2 * math.pi * area)
    target = flip_random_faces(TARGET) if loss_class is nn.VarifoldLoss else TARGET
    torch.testing.assert_close(loss_class(TEMPLATE, 12)(TEMPLATE.vertices, target), expected)


def test_sinkhorn_loss_of_translation_is_its_squared_length():
    mesh = sphere(40, 10)
    loss = nn.SinkhornLoss(mesh)(mesh.vertices + torch.tensor([2.0, 0, 0]), mesh)
    assert float(loss) == pytest.approx(4, rel=0.15)


@pytest.mark.parametrize("loss_class", [nn.VarifoldLoss, nn.CurrentsLoss])
def test_gradcheck_passes(loss_class):
    momenta = MOMENTA.clone().requires_grad_()
    assert torch.autograd.gradcheck(build_objective(loss_class), momenta, fast_mode=True)


@pytest.mark.parametrize("loss_class", [nn.VarifoldLoss, nn.SinkhornLoss])
def test_function_transforms_match_autograd(loss_class):
    objective, momenta = build_objective(loss_class), MOMENTA.clone().requires_grad_()
    expected = objective(momenta)
    (gradient,) = torch.autograd.grad(expected.sum(), momenta)
    torch.testing.assert_close(torch.vmap(objective)(MOMENTA), expected)
    torch.testing.assert_close(torch.vmap(torch.func.jacrev(objective))(MOMENTA), gradient)


def test_compiled_graph_matches_eager():
    objectives = list(map(build_objective, (nn.VarifoldLoss, nn.SinkhornLoss)))
    momenta = MOMENTA.clone().requires_grad_()

    def objective(momenta):
        return objectives[0](momenta) + objectives[1](momenta)

    compiled = torch.compile(objective, backend="aot_eager", fullgraph=True)
    gradients = (torch.autograd.grad(f(momenta).sum(), momenta) for f in (compiled, objective))
    torch.testing.assert_close(*gradients)


def test_operators_pass_opcheck():
    state, cotangent = torch.cat(make_point_cloud(5, 0, side=2), 1)[None].split(6, 2)
    options = [1.0, 0.5], "auto"
    for operator, arguments in (
        (autograd.geodesic_sum, (state.clone().requires_grad_(), *options)),
        (autograd.geodesic_adjoint, (state, cotangent, *options)),
        (autograd.spatial_order, (state,)),
        (sinkhorn.sinkhorn_potentials, (state[..., :4].abs(), cotangent[..., :4].abs())),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_wrong_vertex_count_raises():
    with pytest.raises(InputError, match="12 vertices, not 15"):
        nn.VarifoldLoss(TEMPLATE)(TEMPLATE.vertices, TARGET.vertices)
    with pytest.raises(InputError, match="must both have shape"):
        nn.GeodesicShooting(TEMPLATE, GaussianKernel())(TARGET.vertices)


def test_example_network_generalizes():
    example = runpy.run_path(Path(__file__).parents[1] / "scripts" / "train_momenta_network.py")
    initial_loss, final_loss = example["train_network"]()
    assert final_loss < initial_loss / 10


@pytest.mark.parametrize("scale", [1, 1e-3])
def test_sinkhorn_loss_matches_geomloss(scale, monkeypatch):
    monkeypatch.setattr(sinkhorn, "_TILE_SIZE", 500)
    template, target = (
        mesh.with_vertices(scale * mesh.vertices)
        for mesh in (make_asymmetric_surface(40), make_asymmetric_surface(50, 1, bulge=0.3))
    )
    loss, vertices = nn.SinkhornLoss(template), template.vertices.clone().requires_grad_()
    measures = []
    for points, faces in ((vertices, template.faces), (target.vertices, target.faces)):
        areas = compute_face_normals(points, faces).norm(dim=1)
        measures += [areas / areas.sum(), points[faces].mean(1)]
    converged = import_samples_loss()("sinkhorn", blur=loss.kernel.widths[0] / 2, scaling=0.995)
    actual, expected = loss(vertices, target), 2 * converged(*measures)
    assert actual.item() == pytest.approx(expected.item(), rel=0.05)
    gradients = (torch.autograd.grad(value, vertices)[0] for value in (actual, expected))
    assert reference_lddmm.compute_relative_error(*gradients) < 0.15


@pytest.mark.parametrize("fraction", [1, 0.1])
def test_sinkhorn_loss_of_merged_points_matches_that_of_all(fraction, monkeypatch):
    template, results = make_asymmetric_surface(200), []
    target = template.vertices.lerp(make_asymmetric_surface(200, bulge=0.3).vertices, fraction)
    loss = nn.SinkhornLoss(template, float(template.vertices.std(0).norm()) / 2)
    for limit in (0, 10**6):
        monkeypatch.setattr(sinkhorn, "_MAX_UNMERGED_POINT_COUNT", limit)
        value = loss(vertices := template.vertices.clone().requires_grad_(), target)
        results.append((value.item(), torch.autograd.grad(value, vertices)[0]))
    (actual, actual_gradient), (expected, expected_gradient) = results
    assert actual == pytest.approx(expected, rel=0.02)
    assert 0 < reference_lddmm.compute_relative_error(actual_gradient, expected_gradient) < 0.02


@pytest.mark.parametrize("loss_class", [nn.VarifoldLoss, nn.SinkhornLoss])
def test_list_of_meshes_gives_each_pair_its_loss(loss_class):
    loss, vertices = loss_class(TEMPLATE, 12), TEMPLATE.vertices + MOMENTA
    expected = torch.stack(
        [loss(vertices[0], TARGET), loss(vertices[1], TEMPLATE.vertices.numpy())]
    )
    torch.testing.assert_close(
        loss(vertices, [(TARGET.vertices, TARGET.faces), TEMPLATE]), expected
    )


def test_state_dict_restores_kernel():
    saved, loaded = (nn.GeodesicShooting(TEMPLATE, GaussianKernel([w]), steps=1) for w in (9, 30))
    loaded.load_state_dict(saved.state_dict())
    assert torch.equal(loaded(MOMENTA), saved(MOMENTA))


def test_half_precision_is_computed_in_float32():
    objective, momenta = build_objective(nn.SinkhornLoss), MOMENTA.bfloat16()
    with torch.autocast("cpu"):
        actual = objective(momenta)
    torch.testing.assert_close(actual, objective(momenta.float()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((TARGET.vertices, TARGET.faces - 1), "faces number vertices from -1"),
        ((TARGET.vertices, TARGET.faces[:0]), "has no faces"),
        ((TEMPLATE.vertices.expand(3, -1, -1),), "unequal batch sizes"),
        (([TARGET] * 3,), "has 3 meshes"),
    ],
)
def test_invalid_target_raises(arguments, message):
    with pytest.raises(InputError, match=message):
        nn.VarifoldLoss(TEMPLATE)(TEMPLATE.vertices + MOMENTA, *arguments)
