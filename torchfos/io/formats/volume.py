"""Label volumes: NIfTI, MGH and NRRD, read in slabs so that only the labels stay in memory."""

import gzip
import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
lazy import nibabel
lazy import nrrd
lazy from nibabel.freesurfer import mghformat

from torchfos.base.chunking import iterate_chunks
from torchfos.base.errors import InputError
from torchfos.base.limits import MAX_VOXELS, check_limit
from torchfos.io.files import FilePath, InputFile
from torchfos.mesh.isosurface import find_bounding_box

VOLUME_SUFFIXES = (".nii", ".nii.gz", ".mgh", ".mgz", ".nrrd")

_INTEGER_TOLERANCE = 0.01  # Labels that were stored with a scale factor are not exact.
_MAX_LABEL = 2**31 - 1
_MILLIMETERS_PER_UNIT = {
    name: scale
    for scale, names in {
        1000: "m meter metre",
        10: "cm centimeter centimetre",
        1: "mm millimeter millimetre",
        1e-3: "um micron micrometer micrometre",
        1e-6: "nm nanometer nanometre",
    }.items()
    for name in names.split()
}
_NIFTI_UNITS = {1: "m", 3: "um"}
_NRRD_SIGNS = {
    "left-posterior-superior": (-1, -1, 1),
    "lps": (-1, -1, 1),
    "left-anterior-superior": (-1, 1, 1),
    "las": (-1, 1, 1),
    "3d-left-handed": (-1, 1, 1),
}
# An image is no label map if it has this many values, and most do not form regions.
_MIN_INTENSITY_COUNT, _MIN_COHERENCE = 16, 0.3


@dataclass(frozen=True, eq=False)
class VolumeHeader:
    """What a file says about its voxels.

    Attributes
    ----------
    affine : (4, 4) array
        From the file's indices to RAS world coordinates, in millimeters.
    warnings : list of str
        Where `affine` is ambiguous.
    segment_labels : dict of int
        The label of each segment that was given a name in 3D Slicer.
    """

    affine: np.ndarray
    warnings: list[str] = field(default_factory=list)
    segment_labels: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class LabelVolume:
    """The bounding box of a volume's nonzero voxels.

    Attributes
    ----------
    labels : (i, j, k) integer array
    affine : (4, 4) array
        From indices of `labels` to RAS world coordinates, in millimeters.
    borders : list of (axis, index)
        The faces of the box that lie on the image's border; the index is 0 or -1.
    header : VolumeHeader
    """

    labels: np.ndarray
    affine: np.ndarray
    borders: list[tuple[int, int]]
    header: VolumeHeader


def read_label_volume(path: FilePath) -> LabelVolume:
    """Read a label map; an empty volume, a probability map and an intensity image are refused."""
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if not path.name.lower().endswith(VOLUME_SUFFIXES):
        raise InputError(
            f"{path}: is not a label volume; its name must end in {', '.join(VOLUME_SUFFIXES)}"
        )
    open_volume = _open_nrrd if path.suffix.lower() == ".nrrd" else _open_with_nibabel
    with InputFile(path, b"").wrap_parse_errors("a label volume"), open_volume(path) as opened:
        voxels, header = opened
        affine = header.affine.copy()
        if not (np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3):
            raise InputError(f"{path}: its voxel-to-world affine is singular or not finite")
        labels = _convert_to_labels(voxels, path)
    if not labels.any():
        raise InputError(f"{path}: the segmentation is empty: all voxels are 0")
    box = find_bounding_box(labels)
    _check_label_coherence(labels[box], path)
    affine[:3, 3] += affine[:3, :3] @ [axis.start for axis in box]
    borders = [(axis, 0) for axis in range(3) if box[axis].start == 0]
    borders += [(axis, -1) for axis in range(3) if box[axis].stop == labels.shape[axis]]
    return LabelVolume(labels[box], affine, borders, header)


def _check_shape(shape: tuple[int, ...], path: Path) -> None:
    dimensions = " x ".join(map(str, shape))
    check_limit(math.prod(map(int, shape)), MAX_VOXELS, f"voxels ({dimensions})", path)
    if len(shape) < 3 or min(shape[:3]) < 2 or math.prod(shape[3:]) != 1:
        raise InputError(
            f"{path}: has shape {dimensions}, but a segmentation is one 3D label map; save each "
            "frame, channel or layer of overlapping segments as a file of its own"
        )


@contextmanager
def _open_with_nibabel(path: Path) -> Iterator[tuple[Any, VolumeHeader]]:
    """Yield an array proxy that reads forward through one open stream, and the header."""
    with path.open("rb") as raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        is_nifti = path.name.lower().endswith((".nii", ".nii.gz"))
        yield (_open_nifti if is_nifti else _open_mgh)(stream, path)
        stream.seek(0, io.SEEK_END)  # This verifies a gzip stream's checksum.


def _open_nifti(stream: Any, path: Path) -> tuple[Any, VolumeHeader]:
    is_version_2 = nibabel.Nifti2Header.may_contain_header(stream.read(540))
    image_class: Any = nibabel.Nifti2Image if is_version_2 else nibabel.Nifti1Image
    stream.seek(0)
    header = image_class.header_class.from_fileobj(stream)
    _check_shape(header.get_data_shape(), path)
    # `get_xyzt_units` fails on an invalid code for the unit of time.
    scale = _MILLIMETERS_PER_UNIT[_NIFTI_UNITS.get(int(header["xyzt_units"]) % 8, "mm")]
    stream.seek(0)
    image = image_class.from_stream(stream)
    affine = np.diag([*[scale] * 3, 1.0]) @ image.affine
    return image.dataobj, VolumeHeader(affine, _compare_nifti_affines(header))


def _open_mgh(stream: Any, path: Path) -> tuple[Any, VolumeHeader]:
    """nibabel's loader refuses an intent code, and decompresses all voxels to reach the footer."""
    byte_count = mghformat.header_dtype.itemsize
    data = stream.read(byte_count).ljust(byte_count, b"\0")
    if data[3] != 1:  # The lowest byte of the version.
        raise ValueError("it has no MGH header")
    header = mghformat.MGHHeader(data, check=False)
    _check_shape(header.get_data_shape(), path)
    affine = header.get_affine().astype(np.float64)
    return nibabel.arrayproxy.ArrayProxy(stream, header), VolumeHeader(affine)


def _compare_nifti_affines(header: Any) -> list[str]:
    """Return a warning if the header allows another shape than the sform, or else qform, gives."""
    if not (header["sform_code"] or header["qform_code"]):
        return ["the header has no sform or qform, so the surface may be mirrored"]
    if not (header["sform_code"] and header["qform_code"]):
        return []
    sform, (qform_sign, *qform_spacing) = header.get_sform()[:3, :3], header["pixdim"][:4]
    if np.linalg.det(sform) * (qform_sign or 1) < 0:
        return ["the header's sform and qform are mirror images; the sform is used"]
    if not np.allclose(np.linalg.norm(sform, axis=0), qform_spacing, rtol=0.01, atol=0):
        return ["the header's sform and qform have different voxel sizes; the sform is used"]
    return []


def _parse_nrrd_header(header: dict[str, Any], path: Path) -> VolumeHeader:
    affine, warnings = np.eye(4), []
    if "space directions" in header:
        affine[:3, :3] = np.transpose(header["space directions"][:3])
    elif "spacings" in header:
        affine[:3, :3] = np.diag(header["spacings"][:3])
        warnings.append("the header has no `space directions`, so the surface may be mirrored")
    else:
        raise InputError(f"{path}: has no voxel size (`space directions` or `spacings`)")
    affine[:3, 3] = header.get("space origin", 0)
    unit = (header.get("space units") or header.get("units") or [""])[0] or "mm"
    if not (scale := _MILLIMETERS_PER_UNIT.get(unit.lower().removesuffix("s"))):
        warnings.append(f"the header's unit of length, '{unit}', is unknown and is taken as mm")
    signs = _NRRD_SIGNS.get(header.get("space", "").lower(), (1, 1, 1))
    affine[:3] *= (scale or 1) * np.array(signs)[:, None]
    segment_labels = {
        name: int(header[label_key])
        for key, name in header.items()
        if (match := re.fullmatch(r"(Segment\d+)_Name", key))
        and (label_key := f"{match[1]}_LabelValue") in header
        and not re.fullmatch(r"Segment_\d+", name)  # A default name.
    }
    return VolumeHeader(affine, warnings, segment_labels)


@contextmanager
def _open_nrrd(path: Path) -> Iterator[tuple[Any, VolumeHeader]]:
    """Yield the voxels and the header."""
    with path.open("rb") as stream:
        header = nrrd.read_header(stream)
        _check_shape(tuple(header["sizes"]), path)
        if "data file" in header or "datafile" in header:
            raise InputError(f"{path}: has its voxels in another file; save it as one NRRD file")
        parsed_header = _parse_nrrd_header(header, path)
        if header["encoding"] not in ("raw", "gzip", "gz") or any("skip" in key for key in header):
            yield nrrd.read_data(header, stream), parsed_header
            return
        # pynrrd holds two copies of all voxels, so it only supplies their type.
        one_voxel = {"dimension": 1, "sizes": np.array([1]), "encoding": "raw"}
        dtype = nrrd.read_data(header | one_voxel, io.BytesIO(bytes(8))).dtype
        data: Any = stream if header["encoding"] == "raw" else gzip.GzipFile(fileobj=stream)
        layout = tuple(header["sizes"].tolist()), dtype, data.tell()
        yield nibabel.arrayproxy.ArrayProxy(data, layout), parsed_header
        data.seek(0, io.SEEK_END)


def _convert_to_labels(voxels: Any, path: Path) -> np.ndarray:
    """Return (i, j, k) `voxels` in the smallest unsigned type. NaN is background."""
    shape = tuple(map(int, voxels.shape[:3]))
    labels = np.zeros(shape, np.uint8, order="F")
    is_fractional, minimum, maximum = False, 0.0, 0.0
    for slab in iterate_chunks(shape[2], shape[0] * shape[1]):
        values = np.asarray(voxels[:, :, slab]).reshape(*shape[:2], -1)
        if values.dtype.kind == "f":
            values = np.where(np.isnan(values), 0, values)
        minimum, maximum = min(minimum, float(values.min())), max(maximum, float(values.max()))
        if minimum < -_INTEGER_TOLERANCE or maximum > _MAX_LABEL:
            raise InputError(
                f"{path}: has values from {minimum:g} to {maximum:g}, so it is an intensity image "
                "or a distance map; a label map has integers from 0"
            )
        if values.dtype.kind == "f":
            errors = values - (values := values.round())
            is_fractional |= bool(np.abs(errors).max() > _INTEGER_TOLERANCE)
        labels = labels.astype(np.min_scalar_type(round(maximum)), copy=False)
        labels[:, :, slab] = values
    if is_fractional and maximum <= 1 + _INTEGER_TOLERANCE:
        raise InputError(
            f"{path}: has fractional values between 0 and 1, so it is a probability map; "
            "threshold it (for example at 0.5) to get a label map"
        )
    if is_fractional:
        raise InputError(
            f"{path}: has fractional values up to {maximum:g}, so it is an intensity image, or a "
            "label map that was not resampled with nearest-neighbor interpolation"
        )
    return labels


def _check_label_coherence(labels: np.ndarray, path: Path) -> None:
    """Refuse integer images in which a typical value's voxels are not adjacent to each other."""
    sample = labels[:, :, :: math.ceil(labels.size / 2**21)]
    values = np.unique(sample)
    if len(values) < _MIN_INTENSITY_COUNT:
        return
    indices = np.searchsorted(values, sample)
    counts = np.bincount(indices.ravel())
    # The lesser of two axes, as a smooth image is constant along its level sets.
    first, second = (
        np.bincount(rows[1:][rows[1:] == rows[:-1]], minlength=len(values)) / counts
        for rows in (indices, indices.swapaxes(0, 1))
    )
    if np.median(np.minimum(first, second)) < _MIN_COHERENCE:
        raise InputError(
            f"{path}: has {len(values):,} or more distinct values that do not form regions, so it "
            "is an intensity image or a scaled probability map, not a label map"
        )
