import numpy as np
import pandas as pd
import pytest
import pyvista as pv
import torch
from helpers.meshes import make_asymmetric_surface, randomize_pose
from helpers.plausibility import find_causes
from helpers.studies import make_cohort_arrays, make_subject_surface, randomize_poses
from scipy.spatial import KDTree

from torchfos import Cohort, Surface, read_surface
from torchfos.mesh.surface import join_parts
from torchfos.mesh.validation import sample_vertices


def make_corresponding_cohort(change, vertex_count=600):
    shapes = np.stack([make_subject_surface(vertex_count, seed).vertices for seed in range(8)])
    change(shapes[3])
    shapes = randomize_poses(shapes, np.random.default_rng(0))
    return Cohort(make_subject_surface(vertex_count).faces, shapes)


def add_spike(shape, height=12):
    shape[300] *= 1 + height / np.linalg.norm(shape[300])


def add_noise(shape):
    shape[::3] += np.random.default_rng(0).normal(0, 1.5, shape[::3].shape)


def swap_vertices(shape):
    shape[[100, 500]] = shape[[500, 100]]


@pytest.mark.parametrize("data_term", ["landmarks", "varifold"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (add_spike, "1 vertex (numbered from 0: 300)"),
        (lambda shape: add_spike(shape, 9999), "1 vertex (numbered from 0: 300)"),
        (swap_vertices, "(numbered from 0: 100, 500)"),
        (add_noise, "is noisy"),
        (lambda shape: np.multiply(shape, 10, shape), "another unit"),
    ],
)
def test_corrupt_surface_is_named(data_term, change, cause):
    causes = find_causes(make_corresponding_cohort(change), data_term=data_term, reflect=True)
    assert list(causes) == ["3"]
    assert cause in causes["3"]


def test_vertex_whose_magnitude_hides_the_other_faces_is_named():
    shapes = np.stack([make_subject_surface(seed=seed).vertices for seed in range(8)])
    shapes[3, 7] = 1e30
    causes = find_causes(Cohort(make_subject_surface().faces, shapes))
    assert list(causes) == ["3"]
    assert "1 vertex (numbered from 0: 7)" in causes["3"]


def test_mirrored_surface_is_rejected_unless_reflected():
    cohort = make_corresponding_cohort(lambda shape: np.negative(shape, shape))
    causes = find_causes(cohort)
    assert list(causes) == ["3"]
    assert "mirrored" in causes["3"]
    assert find_causes(cohort, reflect=True) == {}


def test_mirrored_thin_organ_is_rejected_but_bent_sheet_is_not():
    sheet, rng = pv.Plane(i_resolution=15, j_resolution=3).triangulate(), np.random.default_rng(0)
    u, v = np.array(sheet.points[:, :2], float).T
    ribbon = np.c_[30 * u, 3 * v + 22 * (u + 0.2) ** 2, 9 * np.sin(6 * u) * (0.2 + 0.15 * u)]
    shapes = ribbon @ (np.eye(3) + rng.normal(0, 0.015, (12, 3, 3)))
    shapes[:5, :, 0] *= -1
    assert list(find_causes(Cohort(sheet.regular_faces, shapes))) == list("01234")
    shapes = ribbon * [1, 1, 0] + ribbon * [0, 0, 1] * rng.normal(0, 0.5, (30, 1, 1))
    assert find_causes(Cohort(sheet.regular_faces, shapes)) == {}


def test_swapped_parts_and_one_mirrored_part_are_rejected():
    faces = make_subject_surface().faces
    sides = [(make_subject_surface(seed=i).vertices + torch.tensor([30, 5, 0])) for i in range(4)]
    shapes = torch.stack([torch.cat([side * torch.tensor([-1, 1, 1]), side]) for side in sides])
    arguments = {"faces": np.vstack([faces, faces + 120]), "parts": {"left": 120, "right": 120}}
    assert find_causes(Cohort(vertices=shapes, **arguments)) == {}
    swapped = shapes.clone()
    swapped[2] = shapes[2].roll(120, 0)
    assert "parts are swapped" in find_causes(Cohort(vertices=swapped, **arguments))["2"]
    shapes[1, :120, 2] *= -1
    causes = find_causes(Cohort(vertices=shapes, **arguments), reflect=True)
    assert list(causes) == ["1"]


@pytest.mark.parametrize("signs", [(-1, -1, 1), (-1, 1, -1)])
@pytest.mark.parametrize(("flipped_count", "subdivision_count"), [(1, 2), (6, 2), (1, 5)])
def test_half_turn_of_parametrization_is_rejected(signs, flipped_count, subdivision_count):
    ball, rng = pv.Icosphere(nsub=subdivision_count), np.random.default_rng(0)
    unit = np.array(ball.points, float)
    egg = unit * [20, 12, 9] * (1 + 0.25 * unit[:, :1] * [0, 1, 1])
    shapes = egg @ (np.eye(3) + rng.normal(0, 0.02, (12, 3, 3)))
    shapes += rng.normal(0, 0.4 / 2**subdivision_count, shapes.shape)
    assert find_causes(Cohort(ball.regular_faces, shapes)) == {}
    shapes[:flipped_count] = shapes[:flipped_count, KDTree(unit).query(unit * signs)[1]]
    for posed in (shapes, randomize_poses(shapes, rng)):
        causes = find_causes(Cohort(ball.regular_faces, posed))
        assert set(map(int, causes)) in (set(range(flipped_count)), set(range(flipped_count, 12)))
        assert len(causes) == flipped_count
        assert all("parametrization is rotated" in cause for cause in causes.values())


@pytest.mark.parametrize("effect", [0, 1, 4])
def test_simulated_cohorts_are_plausible(effect):
    for seed in range(4):
        assert find_causes(Cohort(**make_cohort_arrays(12, seed=seed, effect=effect))) == {}


def test_other_side_without_correspondence_is_rejected():
    surfaces = [make_asymmetric_surface(200 + i, i, 0.03 * i) for i in range(5)]
    surfaces[1] = surfaces[1].with_vertices(-surfaces[1].vertices)
    cohort = Cohort(surfaces=[randomize_pose(mesh, i) for i, mesh in enumerate(surfaces)])
    causes = find_causes(cohort)
    assert list(causes) == ["1"]
    assert "registration.reflect" in causes["1"]


def test_atypical_subjects_neither_hide_nor_count_as_mirror_images():
    surfaces = [make_asymmetric_surface(200 + i, i, 0.02 * i) for i in range(7)]
    surfaces[1] = surfaces[1].with_vertices(-surfaces[1].vertices)
    ball, radius = pv.Icosphere(nsub=2), float(surfaces[0].vertices.std(0).norm())
    for row in (0, 3, 6):
        surfaces[row] = Surface(ball.points * radius * [1, 0.8, 1 + row / 8], ball.regular_faces)
    assert list(find_causes(Cohort(surfaces=surfaces))) == ["1"]


def test_part_with_another_label_is_named():
    def make_heart(seed, wall_offset):
        mesh = make_asymmetric_surface(100 + seed, seed)
        vertices, shift = mesh.vertices, torch.tensor([40, 0, 0])
        parts = {
            "lv": vertices,
            "wall": 1.3 * vertices + wall_offset * shift,
            "rv": vertices + shift,
        }
        return join_parts({name: mesh.with_vertices(part) for name, part in parts.items()})

    surfaces = [make_heart(seed, 1 if seed == 2 else 0.02 * seed) for seed in range(6)]
    causes = find_causes(Cohort(surfaces=surfaces), reflect=True)
    assert list(causes) == ["2"]
    assert "parts lv and wall" in causes["2"]


def test_spike_outside_the_sampled_vertices_of_a_large_mesh_is_named():
    ball, rng = pv.Icosphere(nsub=5), np.random.default_rng(0)
    shapes = ball.points * [20, 12, 9] @ (np.eye(3) + rng.normal(0, 0.02, (5, 3, 3)))
    vertex = np.setdiff1d(np.arange(ball.n_points), sample_vertices(ball.n_points))[0]
    shapes[2, vertex] *= 500
    causes = find_causes(Cohort(ball.regular_faces, randomize_poses(shapes, rng)))
    assert list(causes) == ["2"]
    assert f"1 vertex (numbered from 0: {vertex})" in causes["2"]


@pytest.mark.parametrize("data_term", ["landmarks", "varifold"])
def test_other_orientation_is_rejected_without_rotate(data_term):
    meshes = [make_asymmetric_surface(bulge=0.03 * i) for i in range(3)]
    meshes[0] = Surface(meshes[0].vertices * torch.tensor([-1, -1, 1]), meshes[0].faces)
    causes = find_causes(Cohort(vertices=meshes), data_term=data_term, rotate=False)
    assert list(causes) == ["0"]
    assert "is rotated" in causes["0"]


def test_real_cohorts_pass_until_corrupted(shared_data):
    data = np.load(shared_data / "cohorts/condyles.npz")
    assert find_causes(Cohort(data["faces"], data["vertices"])) == {}
    data = dict(np.load(shared_data / "cohorts/ventricles.npz"))
    cohort = Cohort(data["faces"], data["vertices"], maps={"thickness": data["maps"]})
    for label in ("", "NOR", "HCM", "DCM"):
        assert find_causes(cohort.subset(data["labels"] != label)) == {}
    ring_size, vertices = np.abs(np.diff(data["faces"][0])).max() // 8 * 8, data["vertices"]
    rings = vertices.reshape(89, -1, ring_size, 3)
    vertices[0, 100] += 12 / 3**0.5
    vertices[1, ::3] += np.random.default_rng(0).normal(0, 3, (192, 3))
    rings[2], rings[3:8] = rings[2, :, ::-1].copy(), np.roll(rings[3:8], ring_size // 2, 2)
    causes = find_causes(Cohort(data["faces"], vertices))
    expected = ["from 0: 100)", "is noisy", "order is reversed", *["is rotated"] * 5]
    assert len(causes) == len(expected)
    assert all(text in causes[str(row)] for row, text in enumerate(expected))


def test_molars_of_other_side_are_named(shared_data):
    directory = shared_data / "cohorts/molars"
    table = pd.read_csv(directory / "subjects.csv")
    surfaces = [read_surface(directory / f"{name}.ply") for name in table.id]
    cohort = Cohort(surfaces=surfaces, ids=table.id)
    assert find_causes(cohort, reflect=True) == {}
    assert set(find_causes(cohort.subset(slice(9)))) == set(table.id[:9][table.mirrored])
