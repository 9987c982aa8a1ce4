"""Valid files of less common layouts, as other programs write them."""

import base64
import re
import struct
from xml.etree import ElementTree

import nibabel as nib
import numpy as np
import pytest
import pyvista as pv
from helpers.sample_files import SURFACE_WRITERS, write_cifti
from helpers.studies import get_input_error_message, make_subject_surface
from helpers.workbench import run_workbench
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from vtkmodules.vtkIOMINC import vtkMNIObjectWriter

from torchfos import InputError, read_map, read_surface
from torchfos.cohort.loading.file_reader import build_label_mask
from torchfos.io.formats.registry import read_mesh_data
from torchfos.io.maps import select_array
from torchfos.io.writers import write_map, write_surface
from torchfos.mesh.atlas import as_atlas, as_mask
from torchfos.report.figures import encode_figure

MESH = make_subject_surface(40)
VERTICES, FACES = MESH.vertices.numpy(), MESH.faces.numpy()
SEEDED = settings(max_examples=30, deadline=None, derandomize=True, database=None)


def format_gifti_array(values, intent, order="C", encoding="ASCII", values_per_line=3):
    is_float = values.dtype.kind == "f"
    flat = values.astype(">f4" if is_float else ">i4").ravel(order)
    lines = (
        flat[start : start + values_per_line] for start in range(0, len(flat), values_per_line)
    )
    text = "\n".join(" ".join(map(str, line)) for line in lines)
    sizes = " ".join(f'Dim{axis}="{size}"' for axis, size in enumerate(values.shape))
    return (
        f'<DataArray Intent="NIFTI_INTENT_{intent}" Encoding="{encoding}" Endian="BigEndian" '
        f'DataType="NIFTI_TYPE_{"FLOAT" if is_float else "INT"}32" Dimensionality="{values.ndim}" '
        f'ArrayIndexingOrder="{"Row" if order == "C" else "Column"}MajorOrder" {sizes}><Data>'
        f"{text if encoding == 'ASCII' else base64.b64encode(flat).decode()}</Data></DataArray>"
    )


def write_gifti_arrays(path, *arrays):
    header = f'<?xml version="1.0"?><GIFTI Version="1.0" NumberOfDataArrays="{len(arrays)}">'
    path.write_text(f"{header}{''.join(arrays)}</GIFTI>")
    return path


@SEEDED
@given(st.sampled_from("CF"), st.sampled_from(["ASCII", "Base64Binary"]), st.integers(1, 9))
def test_gifti_is_read_in_any_order_and_line_length(tmp_path_factory, order, encoding, width):
    path = write_gifti_arrays(
        tmp_path_factory.getbasetemp() / "any.surf.gii",
        format_gifti_array(VERTICES, "POINTSET", order, encoding, width),
        format_gifti_array(FACES, "TRIANGLE", order, encoding, width),
    )
    np.testing.assert_array_equal(read_surface(path).vertices, VERTICES)
    np.testing.assert_array_equal(read_surface(path).faces, FACES)


def test_column_major_ascii_gifti_equals_workbench(tmp_path):
    path = write_gifti_arrays(tmp_path / "a.func.gii", format_gifti_array(VERTICES, "NONE", "F"))
    expected = np.array(run_workbench("-metric-stats", path, "-reduce", "MAX").split(), float)
    np.testing.assert_allclose([read_map(path, n).max() for n in (1, 2, 3)], expected, rtol=1e-5)


@SEEDED
@given(st.permutations(range(9)), st.sampled_from([3, 9]))
def test_gifti_node_index_scatters_values(tmp_path_factory, permutation, listed_count):
    indices = np.array(permutation[:listed_count])
    path = write_gifti_arrays(
        tmp_path_factory.getbasetemp() / "any.func.gii",
        format_gifti_array(indices, "NODE_INDEX"),
        format_gifti_array(indices + 0.5, "NONE"),
    )
    values = select_array(
        read_mesh_data(path), None, ["surface"], 9 if indices.max() > 2 else None
    ).values
    expected = np.where(np.isin(np.arange(9), indices), np.arange(9) + 0.5, np.nan)
    np.testing.assert_array_equal(values, expected[: 9 if indices.max() > 2 else 3])


def test_cifti_structures_are_matched_by_name(tmp_path):
    names = ["HIPPOCAMPUS_LEFT", "HIPPOCAMPUS_RIGHT", "DIENCEPHALON_VENTRAL_LEFT"]
    masks = dict.fromkeys(names, np.ones(4, bool))
    write_cifti(path := tmp_path / "a.dscalar.nii", {"a": np.repeat([1.0, 2, 3], 4)}, masks)
    # nibabel does not know the dentate. The padding preserves the offsets.
    data = path.read_bytes().replace(b'DIENCEPHALON_VENTRAL_LEFT"', b'HIPPOCAMPUS_DENTATE_LEFT" ')
    path.write_bytes(data)
    expected = {"hippocampus_left": 1, "L_Hipp": 1, "right": 2, "left_dentate": 3}
    expected["CIFTI_STRUCTURE_HIPPOCAMPUS_DENTATE_LEFT"] = 3
    assert {part: read_map(path, part=part).mean() for part in expected} == expected
    for part in ("left", "right_dentate", "left_ventricle"):
        assert "has no structure" in get_input_error_message(read_map, path, part=part)


def encode_annot(vertex_colors, entries):
    """Encode a version 2 annotation; `entries` has a name and a gray level for each index."""

    def encode_string(text):
        return struct.pack(">i", len(text) + 1) + text.encode() + b"\0"

    data = struct.pack(">i", len(vertex_colors))
    data += b"".join(struct.pack(">ii", *pair) for pair in enumerate(vertex_colors))
    data += struct.pack(">iii", 1, -2, max(entries) + 1) + encode_string("lut.txt")
    return (
        data
        + struct.pack(">i", len(entries))
        + b"".join(
            struct.pack(">i", index) + encode_string(name) + struct.pack(">4i", gray, gray, gray, 0)
            for index, (name, gray) in entries.items()
        )
    )


@SEEDED
@given(
    st.dictionaries(st.integers(1, 2000), st.integers(1, 3), min_size=1, max_size=5),
    st.sampled_from(["", " ", "_"]),
)
def test_annot_vertex_gets_the_first_name_of_its_color(tmp_path_factory, gray_by_index, suffix):
    entries = {index: (f"r{index}{suffix}", gray) for index, gray in sorted(gray_by_index.items())}
    path = tmp_path_factory.getbasetemp() / "any.annot"
    colors = [0x010101 * gray for gray in range(4)]
    path.write_bytes(encode_annot(colors, {0: ("Unknown ", 0)} | entries))
    (array,) = read_mesh_data(path).arrays
    atlas = as_atlas(array.values, array.regions)
    expected = [
        next((name.strip() for name, level in entries.values() if level == gray), None)
        for gray in range(4)
    ]
    assert [atlas.names[index] if index >= 0 else None for index in atlas.regions] == expected
    assert as_mask(array.values, array.regions).tolist() == list(map(bool, expected))


@SEEDED
@given(
    st.lists(st.integers(0, 200), min_size=1, max_size=30),
    st.sampled_from([" ", "  ", "\t"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.booleans(),
)
def test_label_gives_the_mask_of_its_vertices(
    tmp_path_factory, indices, gap, newline, is_terminated
):
    rows = [gap.join([str(index), "-1.5", "2.25", "3e1", "0.0000"]) for index in indices]
    lines = ["#!ascii label  , from subject 7 vox2ras=TkReg", str(len(indices)), *rows]
    path = tmp_path_factory.mktemp("label") / "lh.a.label"
    path.write_bytes((newline.join(lines) + newline * is_terminated).encode())
    label = read_mesh_data(path)
    assert label.vertex_indices.tolist() == indices
    assert np.flatnonzero(build_label_mask(label, 201)).tolist() == sorted(set(indices))
    with pytest.raises(InputError, match="a label of another mesh"):
        build_label_mask(label, max(indices))
    path.write_bytes(newline.join(lines[:-1]).encode())
    with pytest.raises(InputError, match=f"expected {len(indices)} vertices"):
        read_mesh_data(path)


@pytest.mark.parametrize(
    "replacement", [rb"<Data>\1</Data>", rb"<Data>&#13;\1</Data>", rb"<Data ><![CDATA[\1]]></Data>"]
)
def test_gifti_data_may_use_any_xml_syntax(tmp_path, replacement):
    values = np.random.default_rng(0).normal(size=(2, 50)).astype(np.float32)
    write_map(path := tmp_path / "a.shape.gii", {"a": values[0], "b": values[1]})
    data = re.sub(rb"<Data>(.*?)</Data>", replacement, path.read_bytes(), count=1)
    path.write_bytes(data.replace(b"<DataArray", b"<!-- <Data>AAAA</Data> --><DataArray"))
    assert np.array_equal([array.values for array in read_mesh_data(path).arrays], values)


def test_real_medial_wall_labels_mask_the_wall(shared_data):
    path = shared_data / "formats/cifti/Conte69.parcellations_VGD11b.6k_fs_LR.dlabel.nii"
    array = read_mesh_data(path).arrays[2]
    mask = as_mask(array.values, array.regions)
    assert 0.85 < mask.float().mean() < 0.95
    assert {array.regions[int(code)] for code in np.unique(array.values[mask])} == {"???"}


@SEEDED
@given(st.integers(7, 20), st.integers(1, 6), st.integers(0, 3), st.sampled_from(["mgh", "nii"]))
def test_reshaped_volume_with_intent_is_a_map(tmp_path_factory, width, depth, intent, suffix):
    frames = np.arange(2 * width * depth, dtype=np.float32).reshape(2, -1)
    image_class = nib.MGHImage if suffix == "mgh" else nib.Nifti1Image
    path = tmp_path_factory.getbasetemp() / f"any.{suffix}"
    image_class(frames.T.reshape(width, 1, depth, 2, order="F"), np.eye(4)).to_filename(path)
    if suffix == "mgh":
        path.write_bytes(struct.pack(">i", intent << 8 | 1) + path.read_bytes()[4:])
    np.testing.assert_array_equal(read_map(path, 2), frames[1])


@pytest.mark.parametrize(("magic", "dtype", "scale"), [(0xFD, ">f4", 1), (0xFF, ">i2", 100)])
def test_freesurfer_quad_surface_is_read(tmp_path, magic, dtype, scale):
    square = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])
    header = b"".join(number.to_bytes(3) for number in (0xFFFF00 | magic, 4, 1))
    quad = b"".join(index.to_bytes(3) for index in range(4))
    (tmp_path / "lh.orig").write_bytes(header + (scale * square).astype(dtype).tobytes() + quad)
    surface = read_surface(tmp_path / "lh.orig")
    np.testing.assert_array_equal(surface.vertices, square)
    assert surface.faces.tolist() == [[0, 1, 3], [2, 3, 1]]


def test_binary_mni_obj_is_read(tmp_path):
    mesh, path = pv.PolyData.from_regular_faces(VERTICES, FACES), tmp_path / "a.obj"
    vtkMNIObjectWriter(input_data=mesh, file_name=str(path), file_type=2).Write()
    assert path.read_bytes().startswith(b"p")
    np.testing.assert_array_equal(read_surface(path).vertices, VERTICES)
    np.testing.assert_array_equal(read_surface(path).faces, FACES)
    path.write_bytes(path.read_bytes()[:-9])
    assert "truncated" in get_input_error_message(read_surface, path)


@pytest.mark.parametrize("index", [0, 17, 40])
@pytest.mark.parametrize("ending", ["\n", ""])
def test_obj_with_unused_vertex_is_read(tmp_path, index, ending):
    vertices, path = np.insert(VERTICES, index, 9, 0), tmp_path / "a.obj"
    SURFACE_WRITERS["wavefront.OBJ"](path, vertices, FACES + (index <= FACES))
    path.write_text(path.read_text().strip() + ending)
    with pytest.warns(UserWarning, match="1 unused vertex"):
        np.testing.assert_array_equal(read_surface(path).vertices.float(), vertices)


def test_ply_strips_are_triangulated(tmp_path):
    (tmp_path / "a.ply").write_text(
        "ply\nformat ascii 1.0\nelement vertex 5\nproperty float x\nproperty float y\n"
        "property float z\nelement tristrips 1\nproperty list int int vertex_indices\nend_header\n"
        "0 0 0\n1 0 0\n0 1 0\n1 1 0\n0 2 0\n9 0 1 2 3 3 -1 2 3 4\n"
    )
    assert read_surface(tmp_path / "a.ply").faces.tolist() == [[0, 1, 2], [2, 1, 3], [2, 3, 4]]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_vtk_point_arrays_keep_their_values(tmp_path, newline):
    SURFACE_WRITERS["old.vtk"](path := tmp_path / "a.vtk", VERTICES, FACES)
    text = path.read_text() + f"CELL_DATA {len(FACES)}\nPOINT_DATA 40\n"
    text += "SCALARS a float 1\nLOOKUP_TABLE default\n" + "1\n" * 40
    path.write_text(text + "COLOR_SCALARS b 1\n" + "2.4321\n" * 40, newline=newline)
    assert (read_map(path, "a") == 1).all()
    np.testing.assert_allclose(read_map(path, "b"), 2.4321, rtol=1e-6)


@pytest.mark.parametrize("name", ["old.vtk", "text.ply", "wavefront.OBJ", "binary.stl", "text.vtp"])
def test_lps_file_is_converted_to_ras(tmp_path, name):
    lps_vertices, path = VERTICES * np.float32([-1, -1, 1]), tmp_path / name
    SURFACE_WRITERS[name](path, lps_vertices, FACES)
    data, comment = path.read_bytes(), b"3D Slicer output. SPACE=LPS"
    if name == "text.vtp":
        mesh = pv.PolyData.from_regular_faces(lps_vertices, FACES)
        mesh.field_data["SPACE"] = ["LPS"]
        mesh.save(path)
    else:
        path.write_bytes(
            {
                "old.vtk": data.replace(b"mesh", comment),
                "text.ply": data.replace(b"element", b"comment SPACE=LPS\nelement", 1),
                "wavefront.OBJ": b"# " + comment + b"\n" + data,
                "binary.stl": comment.ljust(80) + data[80:],
            }[name]
        )
    surface = read_surface(path)
    np.testing.assert_allclose(surface.vertices[surface.faces], VERTICES[FACES], atol=1e-4)


@pytest.mark.filterwarnings("ignore:Glyph")
def test_control_characters_leave_xml_well_formed(tmp_path):
    arrays, figure = {"a\x0bb": VERTICES[:, 0]}, Figure()
    write_map(tmp_path / "a.shape.gii", arrays)
    write_surface(tmp_path / "a.vtp", MESH, arrays)
    figure.text(0.5, 0.5, "a\x0bb")
    for data in (encode_figure(figure, "svg"), *(path.read_bytes() for path in tmp_path.iterdir())):
        ElementTree.fromstring(data)
        assert b"a b" in data


@pytest.mark.parametrize(
    ("part", "structure"),
    [("lh", "CortexLeft"), ("right_hipp", "HippocampusRight"), ("left_dentate", "Other")],
)
def test_workbench_reads_written_files(tmp_path, part, structure):
    write_surface(tmp_path / "a.surf.gii", MESH, part=part)
    write_map(tmp_path / "a.shape.gii", {"t <value>": VERTICES[:, 0], "v": VERTICES}, part=part)
    surface_text, map_text = (
        run_workbench("-file-information", tmp_path / name)
        for name in ("a.surf.gii", "a.shape.gii")
    )
    for text in (surface_text, map_text):
        assert re.search(rf"Structure:\s+{structure}\s", text)
        assert re.search(r"Number of Vertices:\s+40\s", text)
    assert re.search(r"Normal Vectors Correct:\s+true", surface_text)
    assert re.search(r"Number of Maps:\s+4\s.*t <value>", map_text, re.DOTALL)
