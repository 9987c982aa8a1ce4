"""OBJ (Wavefront and MNI), OFF and FreeSurfer ASCII meshes.

VTK's readers would renumber an OBJ's vertices, and it has none for the others.
"""

import re
import struct
from itertools import chain

import numpy as np

from torchfos.io.files import InputFile
from torchfos.io.formats.mesh_data import MeshData, check_counts
from torchfos.mesh.polygons import triangulate_polygons


def parse_obj(file: InputFile) -> MeshData:
    """Parse a Wavefront or MNI `.obj` file."""
    if file.data.startswith(b"p") and b"\0" in file.data[:25]:
        return _parse_binary_mni(file)
    is_mni = re.match(rb"\s*P\s+[\d.]", file.data)
    mesh_data = _parse_mni(file) if is_mni else _parse_wavefront(file)
    check_last_face_complete(file, mesh_data.faces)
    return mesh_data


def _parse_wavefront(file: InputFile) -> MeshData:
    # Texture and normal indices follow a slash.
    data = re.sub(rb"/\S*", b"", re.sub(rb"#.*|\\\r?\n", b" ", file.data))
    vertex_lines, polygons, preceding_vertex_counts = [], [], []
    for line in data.splitlines():
        key, *rest = line.split(None, 1) or [b""]
        if key == b"v":
            vertex_lines.append(rest[0])
        elif key == b"f":
            polygons.append(rest[0].split())
            preceding_vertex_counts.append(len(vertex_lines))
    if not vertex_lines:
        raise ValueError("no vertices")
    check_counts(file.path, len(vertex_lines), len(polygons))
    sizes = np.array(list(map(len, polygons)), np.int64)
    corners = np.array(list(map(int, chain.from_iterable(polygons))), np.int64)
    # A negative index is relative to the most recent vertex.
    corners += np.where(
        corners < 0, np.repeat(np.array(preceding_vertex_counts, np.int64), sizes), -1
    )
    faces = triangulate_polygons(sizes, corners)
    _check_faces_complete(file, faces, len(vertex_lines))
    return MeshData(file.path, _parse_positions(vertex_lines), faces)


def _check_faces_complete(file: InputFile, faces: np.ndarray, vertex_count: int) -> None:
    """Reject a Wavefront file, which has no counts, if it shows several signs of truncation.

    Mesh editors leave unused vertices too, so these alone are no evidence.
    """
    is_unused = np.isin(np.arange(vertex_count), faces, invert=True)
    is_unterminated = not file.data.endswith((b"\n", b"\r"))
    if not (is_unused.any() if is_unterminated else is_unused[-1] and is_unused.mean() > 0.1):
        return
    edges = np.sort(np.stack([faces, np.roll(faces, 1, 1)], 2).reshape(-1, 2))
    if (np.unique(edges, axis=0, return_counts=True)[1] == 1).any():
        raise ValueError(
            f"it appears truncated: the mesh is open, {is_unused.sum():,} of {vertex_count:,} "
            f"vertices are unused{', and its last line is unterminated' * is_unterminated}; if it "
            "is complete, save it as PLY"
        )


def _parse_binary_mni(file: InputFile) -> MeshData:
    """Parse the fields of `_parse_mni` as 4-byte words, in the byte order of the writer's CPU."""
    byte_order = min("<>", key=lambda order: struct.unpack_from(f"{order}I", file.data, 21))
    words = np.frombuffer(file.data, f"{byte_order}i4", (len(file.data) - 1) // 4, offset=1)
    check_counts(file.path, vertex_count := int(words[5]))
    offset = 25 + 24 * vertex_count
    face_count, color_flag = struct.unpack_from(f"{byte_order}ii", file.data, offset)
    check_counts(file.path, vertex_count, face_count)
    start = 8 + 6 * vertex_count + (1, face_count, vertex_count)[color_flag]
    vertices = words[6 : 6 + 3 * vertex_count].view(f"{byte_order}f4").astype(np.float32)
    faces = _triangulate_mni_polygons(words[start:].astype(np.int64), face_count)
    return MeshData(file.path, vertices.reshape(-1, 3), faces)


def _triangulate_mni_polygons(integers: np.ndarray, face_count: int) -> np.ndarray:
    """Return the triangles of `face_count` end offsets that are followed by the corners."""
    ends, corners = integers[:face_count], integers[face_count:]
    if len(ends) < face_count or len(corners) < ends.max(initial=0):
        raise EOFError
    return triangulate_polygons(np.diff(ends, prepend=0), corners)


def _parse_mni(file: InputFile) -> MeshData:
    # P, five surface properties, s; s points; s normals; f; a color flag; colors; ends; corners.
    *header, rest = file.data.split(None, 7)
    check_counts(file.path, vertex_count := int(header[6]))
    tokens = rest.split()
    face_count, color_flag = map(int, tokens[6 * vertex_count : 6 * vertex_count + 2])
    check_counts(file.path, vertex_count, face_count)
    start = 6 * vertex_count + 2 + 4 * (1, face_count, vertex_count)[color_flag]
    integers = np.array(list(map(int, tokens[start:])), np.int64)
    faces = _triangulate_mni_polygons(integers, face_count)
    return MeshData(
        file.path, np.array(tokens[: 3 * vertex_count], np.float64).reshape(-1, 3), faces
    )


def parse_off(file: InputFile) -> MeshData:
    """Parse an OFF file."""
    data = re.sub(rb"\A\s*(ST)?C?N?OFF", b"", re.sub(rb"#.*", b"", file.data))
    vertex_lines, polygons = _split_sections(file, data)
    faces = triangulate_polygons(*parse_polygon_rows([line.split() for line in polygons]))
    check_last_face_complete(file, faces)
    return MeshData(file.path, _parse_positions(vertex_lines), faces)


def parse_asc(file: InputFile) -> MeshData:
    """Parse a FreeSurfer ASCII surface."""
    vertex_lines, triangles = _split_sections(file, file.data.partition(b"\n")[2])
    faces = np.loadtxt(triangles, np.int64, usecols=range(4), ndmin=2)[:, :3]
    return MeshData(file.path, _parse_positions(vertex_lines), faces)


def _split_sections(file: InputFile, data: bytes) -> tuple[list[bytes], list[bytes]]:
    """Return the vertex lines and the face lines that follow a line with their counts."""
    header, *lines = filter(bytes.strip, data.splitlines())
    vertex_count, face_count = map(int, header.split()[:2])
    check_counts(file.path, vertex_count, face_count)
    if not (vertex_count and face_count) or len(lines) != vertex_count + face_count:
        raise ValueError(
            f"found {len(lines):,} lines for {vertex_count:,} vertices and {face_count:,} faces"
        )
    return lines[:vertex_count], lines[vertex_count:]


def _parse_positions(lines: list[bytes]) -> np.ndarray:
    return np.loadtxt(lines, usecols=range(3), ndmin=2, comments=None)


def parse_polygon_rows(rows: list[list[bytes]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sizes and concatenated corners of rows of the form `size corner corner ...`."""
    sizes = [int(row[0]) for row in rows]
    corners = chain.from_iterable(row[1 : size + 1] for row, size in zip(rows, sizes, strict=True))
    return np.array(sizes, np.int64), np.array(list(map(int, corners)), np.int64)


def check_last_face_complete(file: InputFile, faces: np.ndarray | None) -> None:
    """Reject text that is truncated inside its last vertex index.

    The remaining digits denote an unrelated vertex, which belongs to other faces and shares no edge
    with the other two corners.
    """
    if faces is None or not len(faces) or file.data[-1:].isspace():
        return
    *other_corners, last_corner = faces[-1]
    adjacent_faces = faces[:-1][(faces[:-1] == last_corner).any(1)]
    if last_corner in other_corners or (
        len(adjacent_faces) and not np.isin(other_corners, adjacent_faces).any()
    ):
        raise ValueError("the file ends inside a face")
