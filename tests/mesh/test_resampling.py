import numpy as np
import pytest
from helpers.meshes import sphere
from helpers.studies import make_subject_surface
from helpers.workbench import run_workbench
from scipy.spatial.transform import Rotation

from torchfos import read_map
from torchfos.io.writers import write_map, write_surface
from torchfos.mesh.resampling import SphereResampler


def make_sphere(vertex_count, seed):
    mesh = sphere(vertex_count)
    return mesh.with_vertices(100 * Rotation.random(rng=seed).apply(mesh.vertices.numpy()))


@pytest.mark.parametrize(("source_count", "target_count"), [(2600, 200), (500, 450), (200, 900)])
def test_resampling_equals_workbench(tmp_path, source_count, target_count):
    source, target = make_sphere(source_count, 0), make_sphere(target_count, 1)
    anatomy = make_subject_surface(source_count)
    values = np.random.default_rng(0).uniform(1, 4, source_count)
    resampler = SphereResampler.from_spheres(anatomy, source, target)
    paths = [tmp_path / f"{index}.surf.gii" for index in range(4)]
    for path, surface in zip(paths, (source, target, anatomy), strict=False):
        write_surface(path, surface)
    write_map(map_path := tmp_path / "a.func.gii", values)
    run_workbench("-surface-resample", paths[2], *paths[:2], "BARYCENTRIC", paths[3])
    arguments = (map_path, *paths[:2], "ADAP_BARY_AREA", map_path, "-area-surfs", *paths[2:])
    run_workbench("-metric-resample", *arguments)
    np.testing.assert_allclose(resampler.average_values(values), read_map(map_path), atol=1e-3)
    assert float(resampler.distribute_amounts(values).sum()) == pytest.approx(values.sum())


def test_resampling_to_the_same_sphere_is_the_identity():
    mesh, values = make_sphere(100, 0), np.where(np.arange(100) == 7, np.nan, np.arange(100))
    resampler = SphereResampler.from_spheres(make_subject_surface(100), mesh, mesh)
    np.testing.assert_allclose(resampler.average_values(values), values, atol=1e-5)
