"""Studies whose files follow other programs' conventions for ids, masks, parts and axes."""

import numpy as np
import pytest
import torch
from helpers.sample_files import SURFACE_WRITERS, write_annot, write_label
from helpers.studies import (
    get_input_error_message,
    make_cohort_arrays,
    make_null_arrays,
    make_subject_surface,
    write_study,
)
from nilearn.datasets import load_fsaverage
from nilearn.surface import InMemoryMesh, SurfaceImage

import torchfos
from torchfos import Cohort, Surface
from torchfos.config.loader import load_study_config
from torchfos.io.formats.registry import read_mesh_data
from torchfos.io.writers import write_surface
from torchfos.workflows.export import export_study

NO_RESAMPLING = {"repeats": 1, "permutations": 0, "bootstraps": 0}


@pytest.mark.parametrize(
    ("id_format", "name_format", "remedy"),
    [
        ("{:02}", "patient_{:02}_T1", "write `patient_{id}_T1` for `{id}`"),
        ("sub-{}", "{}", "remove `sub-` from"),
        ("{}", "sub-{:03}", "spell them in the table as on disk"),
    ],
)
def test_common_id_difference_gives_one_message(tmp_path, id_format, name_format, remedy):
    numbers = range(7, 13)
    path = write_study(
        tmp_path, make_null_arrays() | {"ids": list(map(name_format.format, numbers))}, label=None
    )
    (tmp_path / "subjects.csv").write_text("\n".join(["id", *map(id_format.format, numbers)]))
    (message,) = get_input_error_message(Cohort.from_study, path).splitlines()
    assert f"'{id_format.format(7)}' from '{name_format.format(7)}'; {remedy}" in message


@pytest.mark.parametrize("name", ["a.annot", "lh.Medial_wall.label", "no_medial_wall.npy"])
def test_medial_wall_file_masks_the_wall(tmp_path, name):
    is_wall = np.arange(120) < 15
    path = write_study(tmp_path, mask=name)
    write_annot(tmp_path / "a.annot", is_wall.astype(int), ["???", "MEDIAL.WALL"])
    write_label(tmp_path / "lh.Medial_wall.label", range(15))
    np.save(tmp_path / "no_medial_wall.npy", ~is_wall)
    np.testing.assert_array_equal(Cohort.from_study(path).mask, ~is_wall)


@pytest.mark.parametrize(
    "name", ["frontal_no_medial_wall.npy", "lh.unknown.label", "codes.npy", "binary.annot"]
)
def test_mask_keeps_only_its_region(tmp_path, name):
    is_kept = np.arange(120) < (105 if "unknown" in name else 15)
    path = write_study(tmp_path, mask=name)
    np.save(tmp_path / "frontal_no_medial_wall.npy", is_kept)
    write_label(tmp_path / "lh.unknown.label", range(105, 120))
    np.save(tmp_path / "codes.npy", np.where(is_kept, 7, -1))
    write_annot(tmp_path / "binary.annot", is_kept.astype(int), ["outside", "cortex"])
    np.testing.assert_array_equal(Cohort.from_study(path).mask, is_kept)


def test_lps_and_ras_subjects_agree_and_are_exported_as_stored(tmp_path):
    arrays = make_null_arrays(3)
    path = write_study(
        tmp_path, arrays, surfaces="{id}.vtk", label=None, registration={"rotate": False}
    )
    stored = [vertices.numpy() for vertices in arrays["vertices"]]
    stored[0] = stored[0] * np.float32([-1, -1, 1])
    for row, system in enumerate(["LPS", "RAS", "RAS"]):
        SURFACE_WRITERS["old.vtk"](file := tmp_path / f"s{row}.vtk", stored[row], arrays["faces"])
        file.write_text(file.read_text().replace("mesh", f"3D Slicer output. SPACE={system}"))
    expected = torch.stack(arrays["vertices"])
    assert torch.equal(Cohort.from_study(path).vertices, expected)
    output_directory = export_study(load_study_config(path))
    for row in range(2):
        np.testing.assert_allclose(
            read_mesh_data(output_directory / f"s{row}.vtp").vertices, stored[row]
        )
        assert torch.equal(
            torchfos.read_surface(output_directory / f"s{row}.vtp").vertices, expected[row]
        )
    file.write_text(file.read_text().replace("SPACE=RAS", ""))
    assert "s2.vtk states no coordinate system" in get_input_error_message(Cohort.from_study, path)


def test_template_parts_are_matched_by_name(tmp_path):
    for name in ("s0", "s1", "mean"):
        for side, size, offset in (("left", 70, -20), ("right", 50, 20)):
            mesh = make_subject_surface(size)
            write_surface(
                tmp_path / f"{name}.{side}.gii", mesh.with_vertices(mesh.vertices + offset)
            )
    (tmp_path / "a.csv").write_text("id\ns0\ns1\n")
    study = {
        "subjects": tmp_path / "a.csv",
        "surfaces": {side: f"{tmp_path}/{{id}}.{side}.gii" for side in ("left", "right")},
        "template": {side: tmp_path / f"mean.{side}.gii" for side in ("right", "left")},
    }
    cohort = Cohort.from_study(study)
    assert list(cohort.parts.items()) == [("left", 70), ("right", 50)]
    assert torch.equal(cohort.template.vertices, cohort.vertices[0])


def test_nilearn_parts_are_matched_by_name():
    meshes = {"left": make_subject_surface(70), "right": make_subject_surface(50)}
    mesh = {side: InMemoryMesh(m.vertices.numpy(), m.faces.numpy()) for side, m in meshes.items()}
    values = np.random.default_rng(0).uniform(1, 2, (4, 120, 1))
    images = [SurfaceImage(mesh, {"left": row[:70], "right": row[70:]}) for row in values]
    template = {"rh": mesh["right"], "lh": mesh["left"]}
    cohort = Cohort(template=template, maps={"a": images}, mask=images[0])
    np.testing.assert_array_equal(cohort.maps["a"], np.roll(values[..., 0], 50, 1))
    assert "matched by name" in get_input_error_message(
        Cohort, template={"a": mesh["left"], "b": mesh["right"]}, maps={"a": images}
    )


def test_fsaverage5_is_a_template(tmp_path):
    for row, values in enumerate(np.random.default_rng(0).uniform(1, 4, (2, 20484))):
        np.save(tmp_path / f"s{row}.npy", values)
    (tmp_path / "a.csv").write_text("id\ns0\ns1\n")
    (path := tmp_path / "a.yaml").write_text(
        "subjects: a.csv\ntemplate: fsaverage5\nmaps: {a: '{id}.npy'}"
    )
    config = load_study_config(path, overrides={"output": tmp_path})
    assert config.template == {"left": ("fsaverage5",), "right": ("fsaverage5",)}
    cohort, meshes = Cohort.from_study(config), load_fsaverage()
    white, pial = (meshes[name].parts["right"].coordinates for name in ("white_matter", "pial"))
    assert cohort.parts == {"left": 10242, "right": 10242}
    np.testing.assert_allclose(cohort.template.vertices[10242:], (white + pial) / 2, atol=1e-5)
    assert torch.equal(
        Cohort(template="fsaverage5", maps=cohort.maps).template.vertices, cohort.template.vertices
    )


@pytest.mark.parametrize("has_shape", [False, True])
def test_zero_area_faces_and_unused_vertices_need_no_mask(has_shape):
    arrays = make_cohort_arrays(12, 100)
    vertices, (first, second, _) = arrays.pop("vertices"), arrays["faces"][0]
    vertices[:, first] = vertices[:, second]
    arrays["faces"] = arrays["faces"][(arrays["faces"] != 50).all(1)]
    arrays |= (
        {"vertices": vertices} if has_shape else {"template": Surface(vertices[0], arrays["faces"])}
    )
    cohort = Cohort(**arrays)
    assert "1 unused vertex" in " ".join(cohort.notes)
    model = torchfos.fit(cohort, positive="AD", validation=NO_RESAMPLING)
    assert model.metrics["auc"] > 0.9
    assert all(direction.isfinite().all() for direction in model.directions().values())
