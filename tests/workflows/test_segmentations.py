import nibabel
import nrrd
import numpy as np
import pandas as pd
import pytest
import pyvista as pv
import yaml
from helpers.cli import run_cli
from helpers.studies import get_input_error_message

import torchfos
from torchfos.io import segmentations
from torchfos.mesh import isosurface
from torchfos.mesh.closest_points import find_closest_points
from torchfos.store.meshes import MeshCache
from torchfos.workflows.check import check_study, parse_study
from torchfos.workflows.segmentation_demo import write_segmentation_demo


@pytest.fixture(scope="module", autouse=True)
def use_coarse_meshes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(isosurface, "_MAX_VERTICES", 150)
        yield


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    path = write_segmentation_demo(tmp_path_factory.mktemp("segmentations"), 4)
    registration = {"template_rounds": 1, "tolerance": 0.2}
    path.write_text(path.read_text() + yaml.safe_dump({"registration": registration}))
    assert run_cli("register", path, "--shard", "1/2") == 0
    return path


def test_commands_reuse_meshes_and_export_world_coordinates(study, monkeypatch):
    volume_path = study.parent / "seg" / "sub-02.nii.gz"
    expected = torchfos.read_segmentation(volume_path)
    monkeypatch.setattr(segmentations, "read_label_volume", None)  # Any meshing would now fail.
    assert run_cli("register", study, "--shard", "2/2") == 0
    assert run_cli("export", study) == 0
    assert len(list((study.parent / "run" / "registrations").iterdir())) == 4
    mesh = pv.read(study.parent / "run/export/sub-02.vtp")
    assert list(mesh.field_data["SPACE"]) == ["RAS"]
    points = torchfos.as_surface(mesh).vertices
    assert find_closest_points(expected, points).distances.mean() < 0.3
    voxel_count = nibabel.load(volume_path).get_fdata().sum()
    features = pd.read_csv(study.parent / "run/export/features.csv")
    assert features.volume[1] == pytest.approx(1.5 * voxel_count, rel=1e-3)


def test_new_subjects_cut_by_border_get_one_note(tmp_path, caplog):
    for name in "ab":
        image = nibabel.Nifti1Image(np.ones((6, 6, 6), np.uint8), np.eye(4))
        image.to_filename(tmp_path / f"{name}.nii")
    (tmp_path / "subjects.csv").write_text("id\na\nb\n")
    study = {"subjects": tmp_path / "subjects.csv", "segmentations": tmp_path / "{id}.nii"}
    check_study(parse_study(study, "predict"), "predict")
    assert caplog.text.count("subjects a, b: the segmentation is cut by the image's border") == 1


def test_check_lists_each_invalid_volume(tmp_path, capsys):
    path = write_segmentation_demo(tmp_path, 4)
    for name, value in (("sub-01", 0), ("sub-03", 0.4)):
        image = nibabel.Nifti1Image(np.full((5, 5, 5), value, np.float32), np.eye(4))
        image.to_filename(tmp_path / "seg" / f"{name}.nii.gz")
    assert run_cli("check", path) == 2
    errors = capsys.readouterr().err
    assert "sub-01.nii.gz: the segmentation is empty" in errors
    assert "sub-03.nii.gz: has fractional values between 0 and 1" in errors


def test_cache_depends_on_labels_and_content(tmp_path):
    path, cache = tmp_path / "a.nii", MeshCache(tmp_path / "run")
    labels = np.repeat([1, 2], 108).reshape(6, 6, 6).astype(np.uint8)
    centers = []
    for voxels, label in ((labels, 1), (labels, 2), (labels[::-1], 2)):
        nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(path)
        centers.append(float(cache(path, {"a": (label,)}).surface.vertices[:, 0].mean()))
    assert centers == pytest.approx([1, 4, 1], abs=0.2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"surfaces": "{id}.ply"}, "instead of `surfaces`"),
        ({"maps": {"t": "{id}.txt"}}, "need `surfaces`"),
        ({"segmentations": {"file": "{id}.nii", "parts": {"lv": 0}}}, "segmentations.parts.lv"),
    ],
)
def test_inconsistent_study_is_refused(keys, message):
    study = {"subjects": "subjects.csv", "segmentations": "{id}.nii"} | keys
    assert message in get_input_error_message(torchfos.Cohort.from_study, study)


def test_slicer_segments_with_exchanged_labels_are_refused(tmp_path):
    labels = np.repeat([1, 2], 108).reshape(6, 6, 6).astype(np.uint8)
    for subject_id, names in (("a", ("LV", "RV")), ("b", ("RV", "LV"))):
        header = {"space": "left-posterior-superior", "space directions": np.eye(3)}
        for index, name in enumerate(names):
            header |= {f"Segment{index}_Name": name, f"Segment{index}_LabelValue": str(index + 1)}
        nrrd.write(str(tmp_path / f"{subject_id}.seg.nrrd"), labels, header)
    (tmp_path / "subjects.csv").write_text("id\na\nb\n")
    source = {"file": tmp_path / "{id}.seg.nrrd", "parts": {"lv": 1}}
    study = {"subjects": tmp_path / "subjects.csv", "segmentations": source}
    message = get_input_error_message(torchfos.Cohort.from_study, study)
    assert "the segment 'LV' has label 1 in a; label 2 in b" in message
