import gzip

import nibabel
import nrrd
import numpy as np
import pytest
import torch
from helpers.volumes import compute_ellipsoid_distances, voxelize_ellipsoid
from scipy import ndimage

from torchfos.base.errors import InputError
from torchfos.io.formats.volume import read_label_volume
from torchfos.io.segmentations import read_segmentation
from torchfos.mesh.geometry import compute_cone_volumes
from torchfos.mesh.isosurface import find_bounding_box

RADII, OFFSET = (12, 9, 7), np.array([40.0, -25, 10])
MASK, AFFINE = voxelize_ellipsoid(RADII, (-1, 1, 2))
AFFINE[:3, 3] += OFFSET
LABELS = (MASK * 2 + ndimage.binary_erosion(MASK)).astype(np.uint8)
NOISE = np.random.default_rng(0).random(MASK.shape)
BLURRED = ndimage.gaussian_filter(MASK.astype(np.float32), 1)


def write_volume(path, voxels=LABELS, affine=AFFINE, unit="mm", encoding="gzip"):
    if path.suffix == ".nrrd":
        lps = np.diag([-1, -1, 1]) @ affine[:3]
        header = {"encoding": encoding, "space directions": lps[:, :3].T, "space origin": lps[:, 3]}
        nrrd.write(str(path), voxels, header | {"space": "left-posterior-superior"})
    elif path.suffix == ".mgz":
        nibabel.MGHImage(voxels, affine).to_filename(path)
    else:
        image = nibabel.Nifti1Image(voxels, affine)
        image.header.set_xyzt_units(unit)
        image.to_filename(path)
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.nii.gz", {}),
        ("a.mgz", {}),
        ("a.seg.nrrd", {}),
        ("a.nrrd", {"encoding": "raw", "voxels": LABELS.astype(">i2")}),
        ("a.nrrd", {"encoding": "bzip2"}),
        ("a.nii", {"voxels": np.where(MASK, 2035, np.nan).astype(">f4")[..., None]}),
        ("a.nii", {"affine": np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE, "unit": "meter"}),
    ],
)
def test_surface_is_in_ras_millimeters(tmp_path, name, options):
    surface = read_segmentation(write_volume(tmp_path / name, **options))
    assert compute_ellipsoid_distances(surface.vertices.numpy() - OFFSET, RADII).mean() < 0.25


@pytest.mark.parametrize("name", ["aseg.mgh", "aseg.mgz"])
def test_mgh_with_label_intent_equals_plain_file(tmp_path, name):
    """FreeSurfer stores an intent code in the higher bytes of the version."""
    image = nibabel.MGHImage(LABELS, AFFINE)
    data = (1 << 8 | 1).to_bytes(4) + image.to_bytes()[4:]
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("z") else data)
    volume = read_label_volume(tmp_path / name)
    expected = read_label_volume(write_volume(tmp_path / "plain.nii"))
    assert np.array_equal(volume.labels, expected.labels)
    np.testing.assert_allclose(volume.affine, expected.affine, atol=1e-4)


def test_parts_are_unions_of_labels(tmp_path):
    path = write_volume(tmp_path / "a.nii")
    parts = read_segmentation(path, {"core": 3, "whole": [3, 2]}).split_parts()
    volumes = [float(compute_cone_volumes(part).sum()) for part in parts.values()]
    assert volumes == pytest.approx([2 * (LABELS == 3).sum(), 2 * MASK.sum()], rel=1e-3)
    assert torch.equal(read_segmentation(path, [3]).vertices, parts["core"].vertices)


def test_parcellation_with_many_labels_is_accepted(tmp_path):
    regions = np.ravel_multi_index(np.indices(MASK.shape) // 3, (10, 10, 10)) + 1
    read_segmentation(write_volume(tmp_path / "a.nii", (regions * MASK).astype(np.int16)))


def test_large_island_is_reported(tmp_path, caplog):
    voxels = LABELS.copy()
    voxels[:4, :4, :3] = 1
    read_segmentation(write_volume(tmp_path / "a.nii", voxels))
    assert "3% of its voxels in islands" in caplog.text


def test_cut_at_image_border_is_reported(tmp_path, caplog):
    read_segmentation(write_volume(tmp_path / "a.nii", LABELS[find_bounding_box(LABELS)]))
    assert not caplog.text
    read_segmentation(write_volume(tmp_path / "a.nii", LABELS[:, : LABELS.shape[1] * 2 // 3]))
    assert "is cut by the image's border" in caplog.text


@pytest.mark.parametrize(
    ("qform_scale", "warning"),
    [((1, 1, 1), None), ((-1, 1, 1), "mirror images"), ((1, 1, 1.2), "different voxel sizes")],
)
def test_sform_is_used_and_compared_with_qform(tmp_path, qform_scale, warning):
    image = nibabel.Nifti1Image(LABELS, AFFINE)
    image.header.set_qform(AFFINE @ np.diag([*qform_scale, 1]), code=1)
    image.header["xyzt_units"] = 58  # Millimeters, and an invalid unit of time.
    nibabel.Nifti1Image(LABELS, None, image.header).to_filename(tmp_path / "a.nii")
    header = read_label_volume(tmp_path / "a.nii").header
    np.testing.assert_allclose(header.affine, AFFINE, atol=1e-5)
    assert [warning in text for text in header.warnings] == [True] * bool(warning)


@pytest.mark.parametrize(("key", "unit"), [("space units", "microns"), ("units", "um")])
def test_nrrd_unit_is_converted(tmp_path, key, unit):
    nrrd.write(str(tmp_path / "a.nrrd"), LABELS, {"spacings": [20] * 3, key: [unit] * 3})
    affine = read_label_volume(tmp_path / "a.nrrd").affine
    np.testing.assert_allclose(affine.diagonal()[:3], 0.02)


@pytest.mark.parametrize(
    ("voxels", "labels", "message"),
    [
        (0 * LABELS, None, "is empty"),
        (LABELS, [3, 1], "needs label 1, which is missing; the file has labels 2, 3$"),
        (LABELS, [0], "expected positive integers"),
        (LABELS, "3", "expected positive integers"),
        ((NOISE.max() == NOISE).astype(np.uint8), None, "has 1 voxels"),
        (BLURRED, None, "is a probability map"),
        ((255 * BLURRED).astype(np.uint8), None, "scaled probability map"),
        (500 * NOISE, None, "is an intensity image"),
        ((20 * NOISE + 90 * MASK).astype(np.uint8), None, "is an intensity image"),
        (MASK.astype(np.int16) - 1000, None, "is an intensity image"),
        (np.stack([LABELS, LABELS], -1), None, "one 3D label map"),
    ],
)
def test_invalid_volume_has_specific_message(tmp_path, voxels, labels, message):
    with pytest.raises(InputError, match=message):
        read_segmentation(write_volume(tmp_path / "a.nii.gz", voxels), labels)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.mgz", "a.nrrd"])
def test_truncated_file_is_refused(tmp_path, name):
    path = write_volume(tmp_path / name)
    path.write_bytes(path.read_bytes()[:-120])
    with pytest.raises(InputError, match=f"{name}: cannot be read as a label volume"):
        read_segmentation(path)


def test_oversized_volume_is_refused_from_header(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    headers = {
        "a.nii.gz": gzip.compress(header.binaryblock + bytes(4)),
        "a.mgh": np.array([1, 2000, 2000, 2000, 1], ">i4").tobytes(),
        "a.nrrd": b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2000 2000 2000\nencoding: raw\n\n",
    }
    for name, content in headers.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=r"limit of 1,073,741,824 voxels \(2000 x 2000 x 2000"):
            read_segmentation(tmp_path / name)
