"""Writers of each mesh and map format, independent of the code under test."""

import gzip
import struct

import nibabel as nib
import numpy as np
import pyvista as pv
from nibabel import cifti2, freesurfer, gifti


def _format_lines(array, prefix="", suffix=""):
    return "".join(f"{prefix}{' '.join(map(repr, row))}{suffix}\n" for row in array.tolist())


def _write_gifti(path, arrays, encoding="B64GZ"):
    arrays = [gifti.GiftiDataArray(data, intent, encoding=encoding) for data, intent in arrays]
    nib.save(gifti.GiftiImage(darrays=arrays), path)


def _list_mesh_arrays(vertices, faces):
    return [(vertices, "pointset"), (faces.astype(np.int32), "triangle")]


def _make_pyvista_writer(binary):
    def write_mesh(path, vertices, faces):
        pv.PolyData.from_regular_faces(vertices, faces).save(path, binary=binary)

    return write_mesh


def _write_version_3_vtk(path, vertices, faces):
    header = "# vtk DataFile Version 3.0\nmesh\nASCII\nDATASET POLYDATA\n"
    cells = f"POLYGONS {len(faces)} {4 * len(faces)}\n{_format_lines(faces, '3 ')}"
    path.write_text(f"{header}POINTS {len(vertices)} float\n{_format_lines(vertices)}{cells}")


def _write_mni_obj(path, vertices, faces):
    ends = " ".join(str(3 * (face + 1)) for face in range(len(faces)))
    body = f"{_format_lines(vertices)}\n{_format_lines(0 * vertices)}\n"
    body += f"{len(faces)}\n0 1 1 1 1\n\n{ends}\n\n{_format_lines(faces)}"
    path.write_text(f"P 0.3 0.3 0.4 10 1 {len(vertices)}\n{body}")


def _write_freesurfer_ascii(path, vertices, faces):
    body = _format_lines(vertices, suffix=" 0") + _format_lines(faces, suffix=" 0")
    path.write_text(f"#!ascii version\n{len(vertices)} {len(faces)}\n{body}")


def _write_off(path, vertices, faces):
    body = _format_lines(vertices) + _format_lines(faces, "3 ")
    path.write_text(f"OFF\n{len(vertices)} {len(faces)} 0\n{body}")


def _write_wavefront_obj(path, vertices, faces):
    corners = (
        " ".join(f"{corner + 1}//{index + 1}" for corner in face)
        for index, face in enumerate(faces)
    )
    normals = _format_lines(np.ones((len(faces), 3)), "vn ")
    path.write_text(
        _format_lines(vertices, "v ") + normals + "".join(f"f {face}\n" for face in corners)
    )


def encode_ply(vertices, polygons, kind, values):
    """Encode a PLY file with a `thickness` property, and scalars around each face's list."""
    header = (
        f"ply\nformat {kind} 1.0\ncomment made for a test\nelement vertex {len(vertices)}\n"
        "property float x\nproperty float y\nproperty float z\nproperty double thickness\n"
        f"element face {len(polygons)}\nproperty uchar flag\n"
        "property list uchar int vertex_indices\nproperty short region\nend_header\n"
    ).encode()
    points = [(*row, value) for row, value in zip(vertices.tolist(), values.tolist(), strict=True)]
    faces = [(7, len(polygon), *map(int, polygon), 1) for polygon in polygons]
    if kind == "ascii":
        return header + "".join(" ".join(map(repr, row)) + "\n" for row in points + faces).encode()
    byte_order = "<" if "little" in kind else ">"
    records = [struct.pack(f"{byte_order}fffd", *row) for row in points]
    records += [struct.pack(f"{byte_order}BB{row[1]}ih", *row) for row in faces]
    return header + b"".join(records)


def _make_gzip_writer(write):
    def write_gzipped(path, *arguments):
        write(uncompressed_path := path.with_suffix(""), *arguments)
        path.write_bytes(gzip.compress(uncompressed_path.read_bytes()))

    return write_gzipped


#: By file name: write(path, float32 vertices, faces).
SURFACE_WRITERS = {
    "packed.surf.gii": lambda path, vertices, faces: _write_gifti(
        path, _list_mesh_arrays(vertices, faces)
    ),
    "plain.surf.gii": lambda path, vertices, faces: _write_gifti(
        path, _list_mesh_arrays(vertices, faces), "B64BIN"
    ),
    "text.surf.gii": lambda path, vertices, faces: _write_gifti(
        path, _list_mesh_arrays(vertices, faces), "ASCII"
    ),
    "lh.white": freesurfer.write_geometry,
    "lh.pial.gz": _make_gzip_writer(freesurfer.write_geometry),
    "freesurfer.obj": freesurfer.write_geometry,
    "lh.white.asc": _write_freesurfer_ascii,
    "binary.vtk": _make_pyvista_writer(True),
    "text.vtk": _make_pyvista_writer(False),
    "old.vtk": _write_version_3_vtk,
    "grid.vtk": lambda path, vertices, faces: pv.UnstructuredGrid(
        {pv.CellType.TRIANGLE: faces}, vertices
    ).save(path),
    "binary.vtp": _make_pyvista_writer(True),
    "text.vtp": _make_pyvista_writer(False),
    "zipped.vtp.gz": _make_gzip_writer(_make_pyvista_writer(True)),
    "binary.ply": _make_pyvista_writer(True),
    "text.ply": _make_pyvista_writer(False),
    "big.ply": lambda path, vertices, faces: path.write_bytes(
        encode_ply(vertices, faces, "binary_big_endian", vertices[:, 0])
    ),
    "wavefront.OBJ": _write_wavefront_obj,
    "mni.obj": _write_mni_obj,
    "mesh.off": _write_off,
    "binary.stl": _make_pyvista_writer(True),
    "text.stl": _make_pyvista_writer(False),
}


def write_cifti(path, maps, masks):
    """Write `maps`, whose values are at the vertices in each structure's boolean mask."""
    models = [cifti2.BrainModelAxis.from_mask(mask, name) for name, mask in masks.items()]
    axes = (cifti2.ScalarAxis(list(maps)), sum(models[1:], models[0]))
    nib.save(cifti2.Cifti2Image(np.stack(list(maps.values())), axes), path)


def _make_volume_writer(image_class):
    return lambda path, values: nib.save(image_class(values.reshape(-1, 1, 1), np.eye(4)), path)


#: By file name: write(path, float32 values).
MAP_WRITERS = {
    "map.shape.gii": lambda path, values: _write_gifti(path, [(values, "shape")]),
    "lh.thickness": freesurfer.write_morph_data,
    "map.mgh": _make_volume_writer(nib.MGHImage),
    "map.mgz": _make_volume_writer(nib.MGHImage),
    "map.nii.gz": _make_volume_writer(nib.Nifti1Image),
    "map.dscalar.nii": lambda path, values: write_cifti(
        path, {"a": values}, {"CortexLeft": np.ones(len(values), bool)}
    ),
    "map.npy": np.save,
    "column.txt": np.savetxt,
    "row.csv": lambda path, values: np.savetxt(path, values[None], delimiter=","),
    "named.csv": lambda path, values: np.savetxt(path, values, header="thickness", comments=""),
}


def write_annot(path, codes, names):
    colors = np.array([[10 * index + 5, 3, 200 - index, 0] for index in range(len(names))])
    freesurfer.write_annot(path, codes, colors, names)


def write_label(path, vertex_indices):
    rows = "".join(f"{index} 0.0 0.0 0.0 0.0\n" for index in vertex_indices)
    path.write_text(f"#!ascii label\n{len(vertex_indices)}\n{rows}")
