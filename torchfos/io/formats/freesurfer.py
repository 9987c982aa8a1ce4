"""FreeSurfer's surfaces, curv and MGH maps, annotations and labels."""

import io
import math
import struct

import numpy as np
from nibabel import freesurfer
from nibabel.freesurfer.mghformat import MGHHeader

from torchfos.io.files import InputFile
from torchfos.io.formats.mesh_data import MeshData, VertexArray, check_counts, split_volume_frames


def parse_surface(file: InputFile) -> MeshData:
    """Parse a binary triangle surface such as `lh.white`."""
    stream = io.BytesIO(file.data)
    stream.readline(), stream.readline()  # The creator's comment, in any encoding.
    vertex_count, face_count = _read_integers(stream, 2).tolist()
    check_counts(file.path, vertex_count, face_count)
    vertices = np.frombuffer(_read_bytes(stream, 12 * vertex_count), ">f4").astype(np.float32)
    faces = _read_integers(stream, 3 * face_count)
    return MeshData(file.path, vertices.reshape(-1, 3), faces.reshape(-1, 3))


def parse_quad_surface(file: InputFile) -> MeshData:
    """Parse a binary quadrangle surface such as `lh.orig.nofix`."""
    vertex_count, quad_count, byte_count = _parse_quad_header(file.data)
    check_counts(file.path, vertex_count, 2 * quad_count)
    if len(file.data) < byte_count:
        raise EOFError
    with file.use_uncompressed_path() as path:
        vertices, faces = freesurfer.read_geometry(path)
    return MeshData(file.path, vertices.astype(np.float32), faces)


def is_quad_surface(data: bytes) -> bool:
    """Distinguish a quadrangle surface from a curv map, which has the same magic bytes."""
    *_, byte_count = _parse_quad_header(data)
    has_one_value_per_vertex = data[11:15] == b"\0\0\0\1"
    return len(data) == byte_count or (len(data) > byte_count and not has_one_value_per_vertex)


def _parse_quad_header(data: bytes) -> tuple[int, int, int]:
    """Return the vertex count, the quadrangle count, and the file size that they imply."""
    vertex_count, quad_count = int.from_bytes(data[3:6]), int.from_bytes(data[6:9])
    vertex_size = 6 if data[2] == 0xFF else 12
    return vertex_count, quad_count, 9 + vertex_size * vertex_count + 12 * quad_count


def parse_curv(file: InputFile) -> MeshData:
    """Parse a curv map such as `lh.thickness`."""
    (vertex_count,) = struct.unpack_from(">i", file.data, 3)
    check_counts(file.path, vertex_count)
    with file.use_uncompressed_path() as path:
        values = freesurfer.read_morph_data(path)
    if len(values) != vertex_count:
        raise ValueError(f"expected {vertex_count:,} values, found {len(values):,}")
    return MeshData(file.path, arrays=[VertexArray("", values)])


def parse_mgh(file: InputFile) -> MeshData:
    """Parse an MGH or MGZ map."""
    version, *shape = struct.unpack_from(">5i", file.data)
    if version & 0xFF != 1:  # The higher bytes are an intent code.
        raise ValueError("no MGH header")
    if not 0 < math.prod(shape) < len(file.data):
        raise ValueError("less data than the header declares")
    stream = io.BytesIO(file.data)
    volume = MGHHeader.from_fileobj(stream, check=False).data_from_fileobj(stream)
    return MeshData(file.path, arrays=split_volume_frames(file.path, volume))


def parse_annot(file: InputFile) -> MeshData:
    """Parse an annotation such as `lh.aparc.annot`.

    nibabel would lose the index of each name in a color table with gaps in its numbering.
    """
    stream = io.BytesIO(file.data)
    check_counts(file.path, vertex_count := _read_integer(stream))
    vertex_indices, vertex_colors = _read_integers(stream, 2 * vertex_count).reshape(-1, 2).T
    if np.array_equal(np.sort(vertex_indices), np.arange(vertex_count)):
        vertex_colors = vertex_colors[vertex_indices.argsort()]
    if stream.tell() == len(file.data) or not _read_integer(stream):
        raise ValueError("it has no color table")
    # Version 1 starts with its entry count, and version 2 with -2.
    if has_indices := (entry_count := _read_integer(stream)) < 0:
        _read_integer(stream)
    _read_string(stream)
    regions, code_by_color = {}, dict[int, int]()
    for position in range(_read_integer(stream) if has_indices else entry_count):
        code = _read_integer(stream) if has_indices else position
        regions[code] = _read_string(stream)
        red, green, blue, _ = _read_integers(stream, 4).tolist()
        color = red + (green << 8) + (blue << 16)
        code_by_color[color] = min(code, code_by_color.get(color, code))  # As in FreeSurfer.
    colors, color_indices = np.unique(vertex_colors, return_inverse=True)
    codes = np.array([code_by_color.get(color, -1) for color in colors.tolist()], np.int64)
    return MeshData(file.path, arrays=[VertexArray("", codes[color_indices], regions)])


def parse_label(file: InputFile) -> MeshData:
    """Parse a vertex set such as `lh.cortex.label`."""
    _, vertex_count, *lines = filter(bytes.strip, file.data.splitlines())
    if not lines or len(lines) != int(vertex_count) or len(lines[-1].split()) != 5:
        raise ValueError(f"expected {int(vertex_count):,} vertices, found {len(lines):,}")
    return MeshData(file.path, vertex_indices=np.loadtxt(lines, np.int64, usecols=0, ndmin=1))


def _read_bytes(stream: io.BytesIO, byte_count: int) -> bytes:
    if len(data := stream.read(byte_count)) != byte_count:
        raise EOFError
    return data


def _read_integers(stream: io.BytesIO, count: int) -> np.ndarray:
    return np.frombuffer(_read_bytes(stream, 4 * count), ">i4").astype(np.int64)


def _read_integer(stream: io.BytesIO) -> int:
    return int.from_bytes(_read_bytes(stream, 4), signed=True)


def _read_string(stream: io.BytesIO) -> str:
    data = _read_bytes(stream, _read_integer(stream))
    return data.partition(b"\0")[0].decode(errors="replace")
