"""PLY meshes, with their vertex properties as arrays.

VTK's reader would split vertices at texture seams, drop other properties, and return part of a
truncated file.
"""

import struct
from dataclasses import dataclass, field

import numpy as np

from torchfos.io.files import InputFile
from torchfos.io.formats.mesh_data import MeshData, VertexArray, check_counts
from torchfos.io.formats.obj_off import check_last_face_complete, parse_polygon_rows
from torchfos.mesh.polygons import triangulate_polygons, triangulate_strips

_STRUCT_CODES = {
    name: code
    for code, names in {
        "b": "char int8",
        "B": "uchar uint8",
        "h": "short int16",
        "H": "ushort uint16",
        "i": "int int32",
        "I": "uint uint32",
        "q": "int64",
        "Q": "uint64",
        "f": "float float32",
        "d": "double float64",
    }.items()
    for name in names.split()
}
_BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}

# A scalar property is an (n,) array; a list is its (n,) sizes and its concatenated items.
type PropertyValues = dict[str, tuple[np.ndarray, ...]]


@dataclass
class _Element:
    count: int
    # The struct code of each property; for a list, that of its size and then of its items.
    properties: dict[str, str] = field(default_factory=dict)


def parse_ply(file: InputFile) -> MeshData:
    """Parse an ASCII or binary PLY file."""
    header, terminator, _ = file.data[: 2**16].partition(b"end_header")
    if not (header.startswith(b"ply") and terminator):
        raise ValueError("no PLY header")
    byte_order, elements = _parse_header(header.decode("latin-1"))
    check_counts(
        file.path, elements["vertex"].count, max(element.count for element in elements.values())
    )
    offset = file.data.index(b"\n", len(header)) + 1
    lines = [] if byte_order else list(filter(bytes.strip, file.data[offset:].splitlines()))
    values = {}
    for name, element in elements.items():
        if not element.count:
            continue
        if byte_order:
            values[name], offset = _parse_binary_element(element, byte_order, file.data, offset)
        else:
            values[name], lines = (
                _parse_ascii_element(element, lines[: element.count]),
                lines[element.count :],
            )
    if lines or (byte_order and file.data[offset:].strip()):
        raise ValueError("more data than the header declares")

    vertices = np.stack([values["vertex"].pop(axis)[0] for axis in "xyz"], 1)
    arrays = [VertexArray(name, *data) for name, data in values["vertex"].items() if len(data) == 1]
    face_properties = values.get("face", {})
    polygons = face_properties.get("vertex_indices") or face_properties.get("vertex_index")
    faces = (
        triangulate_polygons(*(part.astype(np.int64) for part in polygons)) if polygons else None
    )
    if not byte_order:
        check_last_face_complete(file, faces)
    if strips := values.get("tristrips", {}).get("vertex_indices"):
        triangles = _triangulate_strip_lists(*(part.astype(np.int64) for part in strips))
        faces = triangles if faces is None else np.concatenate([faces, triangles])
    return MeshData(file.path, vertices, faces, arrays)


def _triangulate_strip_lists(sizes: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return the (f, 3) triangles of lists of strips, in which -1 ends a strip."""
    if sizes.sum() != len(items):
        raise ValueError("a strip has fewer vertices than it declares")
    items = np.insert(items, sizes.cumsum(), -1)
    return triangulate_strips(np.diff(np.flatnonzero(items < 0), prepend=-1) - 1, items[items >= 0])


def _parse_header(header: str) -> tuple[str, dict[str, _Element]]:
    byte_order, elements = "", {}
    for line in header.splitlines():
        match line.split():
            case ["format", type_name, _]:
                byte_order = _BYTE_ORDERS[type_name]
            case ["element", name, count]:
                elements[name] = element = _Element(int(count))
                if element.count < 0:
                    raise ValueError("negative count in the header")
            case ["property", "list", *types, name] | ["property", *types, name]:
                element.properties[name] = "".join(_STRUCT_CODES[type_name] for type_name in types)
    return byte_order, elements


def _parse_ascii_element(element: _Element, lines: list[bytes]) -> PropertyValues:
    if len(lines) < element.count:
        raise ValueError("fewer lines than the header declares")
    if all(len(codes) == 1 for codes in element.properties.values()):
        columns = np.loadtxt(lines, ndmin=2, comments=None).T
        return {
            name: (column.astype(np.float32) if code == "f" else column,)
            for (name, code), column in zip(element.properties.items(), columns, strict=True)
        }
    rows = [line.split() for line in lines]
    for name, codes in element.properties.items():
        if name.startswith("vertex_ind"):
            return {name: parse_polygon_rows(rows)}
        rows = [row[1 + (int(row[0]) if len(codes) == 2 else 0) :] for row in rows]
    return {}


def _parse_binary_element(
    element: _Element, byte_order: str, data: bytes, offset: int
) -> tuple[PropertyValues, int]:
    """Return an element's values and its end offset."""
    # Fast path: every record has the layout of the first, so all are read at once.
    first_record, end = _unpack_record(element, byte_order, data, offset)
    layout = np.dtype(
        [
            (f"{name} {index}", byte_order + code, (len(part),))
            for name, parts in first_record.items()
            for index, (code, part) in enumerate(zip(element.properties[name], parts, strict=True))
        ]
    )
    if offset + element.count * layout.itemsize <= len(data):
        table = np.frombuffer(data, layout, element.count, offset)
        values = {
            name: tuple(table[f"{name} {index}"].ravel() for index in range(len(parts)))
            for name, parts in first_record.items()
        }
        if all(len(parts) == 1 or (parts[0] == parts[0][0]).all() for parts in values.values()):
            return values, offset + table.nbytes
    columns = {name: [list(part) for part in parts] for name, parts in first_record.items()}
    for _ in range(element.count - 1):
        record, end = _unpack_record(element, byte_order, data, end)
        for name, parts in record.items():
            for column, part in zip(columns[name], parts, strict=True):
                column += part
    return {name: tuple(map(np.array, parts)) for name, parts in columns.items()}, end


def _unpack_record(
    element: _Element, byte_order: str, data: bytes, offset: int
) -> tuple[dict[str, list[tuple]], int]:
    record: dict[str, list[tuple]] = {}
    for name, codes in element.properties.items():
        record[name], count = [], 1
        for code in codes:
            layout = f"{byte_order}{count}{code}"
            record[name].append(items := struct.unpack_from(layout, data, offset))
            offset += struct.calcsize(layout)
            count = items[0] if items else 0
    return record, offset
