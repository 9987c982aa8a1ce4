import numpy as np
import pytest
import pyvista as pv
from helpers.volumes import compute_ellipsoid_distances, voxelize_ellipsoid
from scipy import ndimage

from torchfos.mesh import isosurface
from torchfos.mesh.geometry import compute_cone_volumes
from torchfos.mesh.isosurface import mesh_mask
from torchfos.mesh.topology import find_edges

X, Y, Z = np.indices((32, 32, 32)) - 15.5
RADIUS = np.sqrt(X**2 + Y**2 + Z**2)
BALL = RADIUS < 11


def assert_closed(surface):
    faces = surface.faces.numpy()
    edges = find_edges(faces)
    assert (edges.face_counts == 2).all()
    assert np.not_equal(*faces.ravel()[edges.half_edge_pairs].T).all()


def get_euler_characteristic(surface):
    assert_closed(surface)
    return len(surface.vertices) - len(surface.faces) // 2


@pytest.mark.parametrize("spacing", [(1, 1, 1), (-1, 1, 1), (0.8, 1, 3), (5, -1, 1)])
def test_ellipsoid_is_recovered_under_any_affine(spacing):
    radii = (26, 18, 14)
    mask, affine = voxelize_ellipsoid(radii, spacing)
    surface = mesh_mask(mask, affine).surface
    assert get_euler_characteristic(surface) == 2
    assert compute_ellipsoid_distances(surface.vertices, radii).mean() < min(np.abs(spacing)) / 4
    mesh = pv.PolyData.from_regular_faces(surface.vertices.numpy(), surface.faces.numpy())
    assert mesh.volume == pytest.approx(mask.sum() * abs(np.prod(spacing)), rel=1e-3)
    assert compute_cone_volumes(surface).sum() > 0
    endpoints = surface.vertices[find_edges(surface.faces.numpy()).endpoints]
    lengths = endpoints.diff(dim=1).norm(dim=2)
    assert lengths.std() < 0.15 * lengths.mean()


def test_downsampling_keeps_position(monkeypatch):
    monkeypatch.setattr(isosurface, "_MAX_GRID_SIZE", 5000)
    mask, affine = voxelize_ellipsoid((30, 22, 18))
    surface = mesh_mask(np.asfortranarray(mask), affine).surface
    assert compute_ellipsoid_distances(surface.vertices, (30, 22, 18)).mean() < 0.25


@pytest.mark.parametrize(
    "mask",
    [
        BALL | (np.hypot(X - 13, np.hypot(Y - 13, Z - 13)) < 2),
        BALL & (RADIUS > 4),
        BALL & (np.hypot(X, Y) > 1.2),
        BALL | (np.hypot(np.hypot(X - 10, Y) - 4, Z) < 0.9),
    ],
    ids=["island", "cavity", "tunnel", "handle"],
)
def test_small_defect_is_removed(mask):
    surface = mesh_mask(mask, np.eye(4)).surface
    assert get_euler_characteristic(surface) == 2
    assert (surface.vertices - 15.5).norm(dim=1).median() == pytest.approx(11, abs=0.2)


@pytest.mark.parametrize(
    ("mask", "euler_characteristic"),
    [
        (np.hypot(np.hypot(X, Y) - 10, Z) < 4, 0),
        (np.hypot(np.abs(X) - 8, np.hypot(Y, Z)) < 6, 4),
        (BALL & (RADIUS > 7), 4),
        (BALL[16:], 2),
        (np.ones((6, 7, 8), bool), 2),
        (BALL[15:16], 2),
        (np.ones((1, 1, 1), bool), 2),
    ],
    ids=["torus", "pair", "shell", "border", "full", "one_slice", "one_voxel"],
)
def test_topology_and_volume_are_kept(mask, euler_characteristic):
    surface = mesh_mask(mask, np.eye(4)).surface
    assert get_euler_characteristic(surface) == euler_characteristic
    assert compute_cone_volumes(surface).sum() == pytest.approx(mask.sum(), rel=0.01)


@pytest.mark.parametrize("seed", range(4))
def test_random_mask_gives_closed_deterministic_mesh(seed):
    mask = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(14, 14, 8)), 1) > 0
    first, second = (mesh_mask(mask, np.diag([1, 1, 1.0 + seed, 1])).surface for _ in range(2))
    assert_closed(first)
    assert first.vertices.equal(second.vertices)
    assert first.faces.equal(second.faces)
