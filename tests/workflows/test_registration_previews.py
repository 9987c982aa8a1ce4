import numpy as np
import pytest
import torch
from helpers.meshes import sphere
from helpers.studies import make_cohort_arrays

import torchfos
from torchfos.mesh import sampling
from torchfos.mesh.surface import Surface, join_parts
from torchfos.mesh.topology import find_edges
from torchfos.workflows import registration_previews


@pytest.mark.parametrize("data_term", ["landmarks", "varifold"])
def test_previews_sample_registered_template_and_aligned_subject(data_term, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_COUNT", 110)
    monkeypatch.setattr(registration_previews, "_MAX_VERTEX_COUNT", 40)
    arrays = make_cohort_arrays(subject_count=3)
    cohort = torchfos.Cohort(arrays["faces"], arrays["vertices"], template=arrays["vertices"][0])
    settings = {"output": tmp_path / "run", "registration": {"data_term": data_term}}
    fresh, stored = (torchfos.register_cohort(cohort, **settings) for _ in range(2))
    shapes, previews = stored.shapes, stored.shapes.previews
    np.testing.assert_array_equal(previews.subjects, fresh.shapes.previews.subjects)
    assert previews.deformed.shape == (3, 40, 3)
    deformed = torchfos.shoot(stored.template.vertices.float(), stored.momenta, stored.kernel)
    np.testing.assert_allclose(previews.deformed, deformed[:, previews.seeds], atol=0.05)
    aligned = shapes.space.align_surface(Surface(arrays["vertices"][1], arrays["faces"])).vertices
    distances, indices = torch.cdist(torch.tensor(previews.subjects[1]).double(), aligned).min(1)
    assert distances.max() < 1e-4
    assert len(indices.unique()) == 40
    if data_term == "landmarks":
        assert indices.tolist() == previews.seeds.tolist()
    expected = [float(shapes.distances[1, previews.cells == cell].max()) for cell in range(40)]
    assert previews.max_distances[1].tolist() == expected


def test_coarse_mesh_of_two_close_spheres_stays_closed_and_separate():
    inner = sphere(3000)
    surface = join_parts({"inner": inner, "outer": inner.with_vertices(1.01 * inner.vertices)})
    samples = sampling.select_sample_indices(6000)
    points = surface.vertices.numpy() + 10 * (np.arange(6000) >= 3000)[:, None]
    seeds = samples[sampling.select_farthest_points(points[samples], 200)]
    cells = sampling.find_geodesic_cells(surface, seeds)
    faces = sampling.build_coarse_faces(surface.faces.numpy(), cells)
    assert np.array_equal(seeds[cells] >= 3000, np.arange(6000) >= 3000)
    assert set(find_edges(faces).face_counts) == {2}
    assert len(faces) == 2 * 200 - 8  # Euler's formula for two spheres.
