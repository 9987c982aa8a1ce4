"""CIFTI maps and labels, and maps stored as a NIfTI volume of one row."""

import io
import math
from xml.etree import ElementTree

import numpy as np
from nibabel import Nifti1Header, Nifti2Header

from torchfos.base.errors import InputError
from torchfos.base.limits import MAX_MESH_BYTES, check_limit
from torchfos.io.files import InputFile
from torchfos.io.formats.mesh_data import MeshData, VertexArray, check_counts, split_volume_frames

_CIFTI_EXTENSION = 32


def parse_nifti(file: InputFile) -> MeshData:
    """Parse the arrays of a `.nii` file."""
    stream = io.BytesIO(file.data)
    header_class = (
        Nifti2Header if Nifti2Header.may_contain_header(file.data[:540]) else Nifti1Header
    )
    if not header_class.may_contain_header(file.data[:540]):
        raise ValueError("no NIfTI header")
    header = header_class.from_fileobj(stream, check=False)
    byte_count = math.prod(header.get_data_shape()) * header.get_data_dtype().itemsize
    if not 0 < byte_count <= len(file.data) - header.get_data_offset():
        raise ValueError("less data than the header declares")
    data = header.data_from_fileobj(stream)
    for extension in header.extensions:
        if extension.get_code() == _CIFTI_EXTENSION:
            # nibabel's CIFTI classes would dominate the time to load a cohort.
            xml = ElementTree.fromstring(extension.content.rstrip(b"\0"))
            return _expand_cifti_matrix(file, data.reshape(data.shape[4:]), xml)
    return MeshData(file.path, arrays=split_volume_frames(file.path, data))


def _expand_cifti_matrix(file: InputFile, matrix: np.ndarray, xml: ElementTree.Element) -> MeshData:
    """Scatter a (maps, grayordinates) matrix to all vertices, with NaN at omitted ones."""
    axes = {axis.get("AppliesToMatrixDimension"): axis for axis in xml.iter("MatrixIndicesMap")}
    models = {
        model.attrib["BrainStructure"].removeprefix("CIFTI_STRUCTURE_"): model
        for model in axes.get("1", [])
        if model.get("ModelType") == "CIFTI_MODEL_TYPE_SURFACE"
    }
    if matrix.ndim != 2 or not models or xml.get("Version", "").startswith("1"):
        raise InputError(
            f"{file.path}: is not a CIFTI-2 file of maps on vertices (dscalar, dlabel or dtseries)"
        )
    sizes = {name: int(models[name].attrib["SurfaceNumberOfVertices"]) for name in sorted(models)}
    check_counts(file.path, vertex_count := sum(sizes.values()))
    check_limit(4 * vertex_count * len(matrix), MAX_MESH_BYTES, "bytes of values", file.path)
    values = np.full((len(matrix), vertex_count), np.nan, np.result_type(matrix, np.float32))
    start = 0
    for name, size in sizes.items():
        offset, count = (int(models[name].attrib[key]) for key in ("IndexOffset", "IndexCount"))
        vertices = np.array(models[name].findtext("VertexIndices", "").split(), np.uint32)
        values[:, start : start + size][:, vertices] = matrix[:, offset : offset + count]
        start += size

    named_maps = axes["0"].findall("NamedMap")
    arrays = [VertexArray("", row) for row in values]
    for index, entry in enumerate(named_maps):
        regions = {int(label.attrib["Key"]): label.text or "" for label in entry.iter("Label")}
        name = entry.findtext("MapName", "").strip()
        arrays[index] = VertexArray(name, values[index], regions or None)
    return MeshData(file.path, arrays=arrays, structures=sizes)
