"""GIFTI surfaces, maps and labels."""

import base64
import io
import math
import re
import zlib
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from nibabel.gifti.parse_gifti_fast import GiftiImageParser
from nibabel.gifti.util import array_index_order_codes, gifti_encoding_codes, gifti_endian_codes
from nibabel.nifti1 import data_type_codes, intent_codes

from torchfos.base.limits import MAX_MESH_BYTES, check_limit
from torchfos.io.files import InputFile
from torchfos.io.formats.mesh_data import MeshData, VertexArray, check_counts, split_columns

_POINTS, _TRIANGLES, _LABELS, _NODES = (
    intent_codes.code[name] for name in ("pointset", "triangle", "label", "node index")
)
_ASCII, _COMPRESSED = (gifti_encoding_codes.code[name] for name in ("ASCII", "B64GZ"))


class _BoundedParser(GiftiImageParser):
    """nibabel's parser, with decompression limited to each array's declared size.

    It also reads ASCII data as one sequence; nibabel lets line breaks override the index order.
    `payloads` are the texts that `_extract_payloads` removed from the XML.
    """

    def __init__(self, payloads: list[str]) -> None:
        super().__init__(buffer_size=2**20, mmap=False)
        self.payloads = payloads
        self.total_byte_count = 0
        self.encoded_chunks: list[str] | None = None

    def StartElementHandler(self, name: str, attrs: dict[str, str]) -> None:
        super().StartElementHandler(name, attrs)
        if name == "Data":
            order = gifti_endian_codes.byteorder[self.da.endian]
            data_type: Any = data_type_codes.dtype[self.da.datatype]
            self.dtype = data_type.newbyteorder(order)
            self.byte_count = abs(math.prod(self.da.dims)) * self.dtype.itemsize
            self.total_byte_count += self.byte_count
            check_limit(
                self.total_byte_count, MAX_MESH_BYTES, "bytes when decompressed", self.fname
            )
            self.encoded_chunks = [] if self.da.encoding in (_ASCII, _COMPRESSED) else None
            if "Payload" in attrs:
                self.CharacterDataHandler(self.payloads[int(attrs["Payload"])])

    def CharacterDataHandler(self, data: str) -> None:
        if self.encoded_chunks is None:
            super().CharacterDataHandler(data)
        else:
            self.encoded_chunks.append(data)

    def EndElementHandler(self, name: str) -> None:
        encoded_chunks, self.encoded_chunks = self.encoded_chunks, None
        if encoded_chunks is None:
            super().EndElementHandler(name)
            return
        text = "".join(encoded_chunks)
        if self.da.encoding == _ASCII:
            values = np.array(text.split(), np.float64).astype(self.dtype)
            if values.nbytes != self.byte_count:
                raise ValueError("an array does not have its declared size")
        else:
            decompress = _decompress_faces if self.da.intent == _TRIANGLES else _decompress_array
            values = np.frombuffer(decompress(text, self.byte_count), self.dtype)
        order: Any = array_index_order_codes.npcode[self.da.ind_ord]
        self.da.data = values.reshape(self.da.dims, order=order)
        self.write_to = None


def _extract_payloads(data: bytes) -> tuple[bytes, list[str]]:
    """Return the XML in which plain `Data` elements refer to their text by index, and the texts.

    expat would take longer to scan the texts than zlib takes to decompress them, and hold the GIL.
    """
    payloads: list[str] = []

    def replace_element(match: re.Match[bytes]) -> bytes:
        if "&" in (text := match[1].decode("latin-1")):
            return match[0]
        payloads.append(text)
        return b'<Data Payload="%d"/>' % (len(payloads) - 1)

    return re.sub(rb"<Data>([^<]++)</Data>", replace_element, data), payloads


def _decompress_array(text: str, byte_count: int) -> bytes:
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Writers use zlib or gzip headers.
    data = decompressor.decompress(base64.b64decode(text), byte_count + 1)
    if len(data) != byte_count or not decompressor.eof:
        raise ValueError("an array does not have its declared size")
    return data


# The files of a cohort repeat the same faces.
_decompress_faces = lru_cache(maxsize=4)(_decompress_array)


def parse_gifti(file: InputFile) -> MeshData:
    """Parse the mesh and the data arrays of a GIFTI file."""
    xml, payloads = _extract_payloads(file.data)
    stream = io.BytesIO(xml)
    stream.name = str(file.path)  # External data is resolved relative to the file.
    parser = _BoundedParser(payloads)
    parser.parse(fptr=stream)
    if (image := parser.img) is None:
        raise ValueError("no GIFTI element")
    regions = {label.key: getattr(label, "label", "") for label in image.labeltable.labels}
    mesh_arrays: dict[object, np.ndarray] = {}
    arrays = []
    for array in image.darrays:
        name = array.meta.get("Name", "")
        if array.intent in (_POINTS, _TRIANGLES, _NODES):
            mesh_arrays.setdefault(array.intent, array.data)
        elif array.intent == _LABELS:
            arrays.append(VertexArray(name, array.data.ravel(), regions))
        else:
            arrays += split_columns(
                name, array.data.ravel() if len(array.data) == 1 else array.data
            )
    metadata = [image.meta, *(array.meta for array in image.darrays)]
    structure = next(
        filter(None, (meta.get("AnatomicalStructurePrimary") for meta in metadata)), ""
    )
    mesh_data = MeshData(
        file.path, mesh_arrays.get(_POINTS), mesh_arrays.get(_TRIANGLES), arrays, structure
    )
    if _NODES in mesh_arrays:
        return _scatter_arrays(mesh_data, mesh_arrays[_NODES].ravel().astype(np.int64))
    return mesh_data


def _scatter_arrays(mesh_data: MeshData, node_indices: np.ndarray) -> MeshData:
    """Move each value to its vertex in the (m,) `node_indices`; other vertices get NaN."""
    if node_indices.min() < 0 or len(np.unique(node_indices)) < len(node_indices):
        raise ValueError("the node index has negative or repeated entries")
    check_counts(mesh_data.path, vertex_count := int(node_indices.max()) + 1)
    byte_count = 4 * vertex_count * len(mesh_data.arrays)
    check_limit(byte_count, MAX_MESH_BYTES, "bytes of values", mesh_data.path)
    if not mesh_data.arrays:
        return replace(mesh_data, vertex_indices=node_indices)
    arrays = []
    for array in mesh_data.arrays:
        if len(array.values) != len(node_indices):
            raise ValueError("an array and the node index differ in length")
        values = np.full(vertex_count, np.nan, np.result_type(array.values, np.float32))
        values[node_indices] = array.values
        arrays.append(replace(array, values=values))
    # An index of every vertex states the vertex count, so it must not fit a larger mesh.
    return replace(mesh_data, arrays=arrays, is_sparse=len(node_indices) < vertex_count)
