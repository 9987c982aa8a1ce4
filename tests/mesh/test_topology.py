from collections import Counter

import numpy as np
import pytest
import torch
from helpers.meshes import flip_random_faces, join_pair, make_asymmetric_surface, make_tube, sphere

from torchfos import Surface
from torchfos.mesh.geometry import compute_face_normals
from torchfos.mesh.topology import clean_and_orient_faces, find_edges


def compute_volume(surface):
    return float(torch.linalg.det(surface.vertices[surface.faces]).sum() / 6)


@pytest.mark.parametrize("seed", range(3))
def test_edges_match_direct_count(seed):
    faces = sphere(60).faces.numpy()[np.random.default_rng(seed).integers(116, size=100)]
    half_edges = [tuple(sorted((f[k], f[(k + 1) % 3]))) for f in faces.tolist() for k in range(3)]
    edges = find_edges(faces)
    assert dict(
        zip(map(tuple, edges.endpoints.tolist()), edges.face_counts, strict=True)
    ) == Counter(half_edges)
    assert list(map(tuple, edges.endpoints[edges.edge_indices].tolist())) == half_edges
    assert sorted(
        half_edges[a] for a, b in edges.half_edge_pairs if half_edges[a] == half_edges[b] and a != b
    ) == sorted(side for side, count in Counter(half_edges).items() if count == 2)


@pytest.mark.parametrize("seed", range(3))
def test_each_component_is_oriented_outward(seed):
    small = sphere(50, 3)
    both = join_pair(make_asymmetric_surface(seed=seed), Surface(small.vertices + 60, small.faces))
    assert compute_volume(clean_and_orient_faces(flip_random_faces(both, seed))) == pytest.approx(
        compute_volume(both)
    )


def test_triangle_soup_is_welded():
    mesh = make_asymmetric_surface()
    loose = mesh.vertices[mesh.faces.repeat(2, 1)].flatten(0, 1)
    actual = clean_and_orient_faces(Surface(loose, torch.arange(len(loose)).view(-1, 3)))
    assert (find_edges(actual.faces.numpy()).face_counts == 2).all()
    assert compute_volume(actual) == pytest.approx(compute_volume(mesh))


@pytest.mark.parametrize("side", [1, -1])
def test_open_surface_is_oriented_like_reference(side):
    reference = make_tube(30, 7, radius=11)
    reference = Surface(reference.vertices, reference.faces.numpy()[:, ::side].copy())
    actual = clean_and_orient_faces(flip_random_faces(make_tube()), reference)
    outward = (
        compute_face_normals(actual.vertices, actual.faces) * actual.vertices[actual.faces[:, 0]]
    )
    assert (side * outward[:, :2].sum(1) > 0).all()
