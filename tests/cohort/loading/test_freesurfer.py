import numpy as np
import pytest
import torch
from helpers.meshes import sphere
from helpers.sample_files import write_label
from helpers.studies import get_input_error_message
from nibabel import freesurfer
from scipy.spatial.transform import Rotation

from torchfos import Cohort, read_surface
from torchfos.cohort.loading.freesurfer import FreeSurferSource
from torchfos.config.study import FreeSurferSettings
from torchfos.mesh.validation import have_same_faces


def compute_midthickness(directions, row, side):
    """Return a subject's midthickness surface at `directions` on the common sphere."""
    x, y, z = directions.T
    return np.stack([30 * x + 40 * side, (60 + row) * y + 8 * z**2, 45 * z + 6 * x * y], 1)


def compute_thickness(directions, row, side):
    return 2.5 + np.sin(2 * directions[:, 0] + row) * directions[:, 2] + 0.1 * side


@pytest.fixture
def study(tmp_path):
    for row in range(3):
        surf, label = tmp_path / f"s{row}/surf", tmp_path / f"s{row}/label"
        surf.mkdir(parents=True), label.mkdir()
        for side, prefix in ((-1, "lh"), (1, "rh")):
            native = sphere(3000 + 100 * row + side)
            directions = Rotation.random(rng=row).apply(native.vertices.numpy())
            center, offset = compute_midthickness(directions, row, side), 1.5 * directions
            meshes = {
                "sphere.reg": 100 * directions,
                "white": center - offset,
                "pial": center + offset,
            }
            for name, vertices in meshes.items():
                freesurfer.write_geometry(surf / f"{prefix}.{name}", vertices, native.faces.numpy())
            freesurfer.write_morph_data(
                surf / f"{prefix}.thickness", compute_thickness(directions, row, side)
            )
            write_label(
                label / f"{prefix}.cortex.label", np.flatnonzero(directions[:, 0] < 0.3 * row + 0.2)
            )
    (tmp_path / "subjects.csv").write_text("id\ns0\ns1\ns2\n")
    return {
        "subjects": tmp_path / "subjects.csv",
        "freesurfer": {"folder": tmp_path, "resolution": 642},
    }


def test_area_is_conserved(study, tmp_path):
    for path in tmp_path.glob("s?/surf/lh.thickness"):
        path.rename(path.with_name("lh.area.pial"))
    study["freesurfer"] |= {"maps": "area.pial", "hemispheres": "left"}
    expected = freesurfer.read_morph_data(tmp_path / "s1/surf/lh.area.pial").sum()
    assert float(Cohort.from_study(study).maps["area.pial"][1].sum()) == pytest.approx(
        expected, 1e-5
    )


@pytest.mark.parametrize(("resampling", "tolerance"), [("barycentric", 0.01), ("area", 0.04)])
def test_subjects_are_resampled_through_spheres(study, resampling, tolerance):
    study["freesurfer"]["resampling"] = resampling
    cohort = Cohort.from_study(study)
    assert cohort.parts == {"left": 642, "right": 642}
    spheres = FreeSurferSource(FreeSurferSettings(**study["freesurfer"])).spheres
    for side, part, span in ((-1, "left", slice(642)), (1, "right", slice(642, None))):
        directions = torch.nn.functional.normalize(spheres[part].vertices).numpy()
        for row in range(3):
            np.testing.assert_allclose(
                cohort.vertices[row, span], compute_midthickness(directions, row, side), atol=0.1
            )
            np.testing.assert_allclose(
                cohort.maps["thickness"][row, span],
                compute_thickness(directions, row, side),
                atol=tolerance,
            )
        is_unambiguous = (
            np.abs(directions[:, 0] - 0.5) > 0.05
        )  # Two of three subjects have cortex up to 0.5.
        np.testing.assert_array_equal(
            cohort.mask[span][is_unambiguous], directions[is_unambiguous, 0] < 0.5
        )


def test_maps_are_resampled_to_custom_sphere(study, tmp_path):
    target = {
        "shape": False,
        "hemispheres": "right",
        "sphere": {"right": tmp_path / "s1/surf/rh.sphere.reg"},
    }
    cohort = Cohort.from_study(study | {"freesurfer": study["freesurfer"] | target})
    assert cohort.vertices is None
    assert cohort.template.vertices.shape == (3101, 3)
    native = freesurfer.read_morph_data(tmp_path / "s1/surf/rh.thickness")
    np.testing.assert_allclose(cohort.maps["thickness"][1], native, atol=1e-6)


def test_invalid_subjects_directory_is_reported(study, tmp_path):
    assert "link FreeSurfer's fsaverage" in get_input_error_message(
        Cohort.from_study, study | {"freesurfer": {"folder": tmp_path, "resolution": 40962}}
    )
    (tmp_path / "s0/surf/rh.pial").unlink()
    (tmp_path / "s1/surf/lh.sphere.reg").write_bytes((tmp_path / "s1/surf/lh.white").read_bytes())
    (tmp_path / "s2/surf/lh.sphere.reg").write_bytes(
        (tmp_path / "s0/surf/lh.sphere.reg").read_bytes()
    )
    missing_file, not_sphere, other_mesh = get_input_error_message(
        Cohort.from_study, study
    ).splitlines()
    assert missing_file == f"subject s0: {tmp_path}/s0/surf/rh.pial: no such file"
    assert not_sphere.startswith("subject s1")
    assert not_sphere.endswith("lh.sphere.reg: is not a sphere")
    assert other_mesh.startswith("subject s2")
    assert "has another mesh" in other_mesh


def test_target_spheres_match_freesurfer(shared_data):
    directory = shared_data / "formats/freesurfer"
    fine = FreeSurferSource(FreeSurferSettings(folder=".")).spheres["left"]
    np.testing.assert_allclose(
        fine.vertices, read_surface(directory / "fsaverage5/lh.sphere.reg").vertices, atol=0.02
    )
    assert have_same_faces(fine.faces, read_surface(directory / "fsaverage5/lh.white").faces)
    coarse = FreeSurferSource(FreeSurferSettings(folder=".", resolution=642)).spheres["left"]
    assert torch.bincount(coarse.faces.flatten()).tolist() == [5] * 12 + [6] * 630
    assert torch.linalg.det(coarse.vertices[coarse.faces]).min() > 0
