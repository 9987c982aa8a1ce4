import pytest
import torch
from helpers.meshes import (
    compute_mean_surface_distance,
    make_asymmetric_surface,
    randomize_pose,
    sphere,
)

from torchfos import InputError, Surface, estimate_template
from torchfos.kernels.backends.selection import select_backend
from torchfos.lddmm.alignment import RigidAligner, compute_size
from torchfos.lddmm.options import RegistrationOptions
from torchfos.lddmm.template_initialization import build_initial_template
from torchfos.mesh.surface import join_parts
from torchfos.mesh.topology import find_edges

BULGES = (-0.25, -0.1, 0.1, 0.25)


def compute_shape_error(surface, term):
    """Return the distance from the shape with no bulge, once the two are aligned."""
    truth = make_asymmetric_surface(200 if term == "landmarks" else 2000)
    return compute_mean_surface_distance(
        RigidAligner(truth, None, RegistrationOptions(term, select_backend()))(surface), truth
    )


@pytest.mark.parametrize("term", ["landmarks", "varifold"])
@pytest.mark.parametrize("stretch", [(1.3, 1, 0.8), (0.85, 0.8, 1.2)])
def test_mean_shape_is_independent_of_initial_template(term, stretch):
    is_remeshed = term != "landmarks"
    subjects = [
        randomize_pose(
            make_asymmetric_surface(200 + is_remeshed * 30 * (i + 1), is_remeshed * i, bulge), i
        )
        for i, bulge in enumerate(BULGES)
    ]
    start = Surface(
        make_asymmetric_surface().vertices * torch.tensor(stretch), make_asymmetric_surface().faces
    )
    actual = estimate_template(subjects, start, rounds=3, keep_size=True)
    assert compute_shape_error(actual.template, term) < compute_shape_error(start, term) / 10
    assert actual.mean_velocities[-1] < actual.mean_velocities[0] / 10
    assert len(actual.mean_velocities) == 4
    assert [result.quality.status for result in actual.registrations] == ["ok"] * 4


@pytest.mark.parametrize("term", ["landmarks", "varifold"])
def test_size_is_removed_unless_keep_size(term):
    shape = make_asymmetric_surface()
    subjects = [Surface(shape.vertices * scale, shape.faces) for scale in (1, 1.2, 21.8)]
    actual = estimate_template(subjects, rounds=0, data_term=term)
    assert compute_size(actual.template, term == "landmarks") == pytest.approx(
        1.1 * compute_size(shape, term == "landmarks")
    )
    assert max(result.quality.initial_distance for result in actual.registrations) < 1.1 * 0.3
    with pytest.raises(InputError, match=r"surfaces\[2\].*same unit"):
        estimate_template(subjects, keep_size=True, data_term=term)


def test_template_keeps_shared_components_only():
    def make_island(position, radius):
        island = sphere(12, radius)
        return island.with_vertices(island.vertices + torch.tensor(position))

    surfaces = []
    for seed, position in enumerate([(30.0, 0, 0), (0, -25.0, 0), (0, 0, -22.0)]):
        components = {
            "organ": make_asymmetric_surface(400 + seed, seed),
            "shared": make_island((-30.0, 0, 0), 3),
            "stray": make_island(position, 2),
        }
        surface = join_parts(components)
        surfaces.append(randomize_pose(Surface(surface.vertices, surface.faces), seed))
    template = build_initial_template(surfaces, 17)
    edge_count = len(find_edges(template.faces.numpy()).endpoints)
    assert len(template.vertices) - edge_count + len(template.faces) == 2 * 2


def test_failed_registrations_raise():
    subjects = [make_asymmetric_surface(bulge=bulge) for bulge in (0.5, 0.6)]
    with pytest.raises(InputError, match=r"registrations failed \(most often: not converged"):
        estimate_template(subjects, make_asymmetric_surface(bulge=-0.5), max_iterations=1)


def test_invalid_arguments_raise():
    with pytest.raises(InputError, match="one mesh per subject"):
        estimate_template([])
    with pytest.raises(InputError, match="rounds"):
        estimate_template([make_asymmetric_surface()], rounds=-1)
