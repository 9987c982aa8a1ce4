import gzip

import nibabel as nib
import numpy as np
import pytest
import pyvista as pv
from helpers.sample_files import SURFACE_WRITERS, encode_ply
from helpers.studies import get_input_error_message, make_subject_surface
from hypothesis import given, settings
from hypothesis import strategies as st

from torchfos import InputError, Surface, read_map, read_surface
from torchfos.io.writers import write_map, write_surface
from torchfos.mesh.geometry import compute_face_normals

MESH = make_subject_surface(60)
VERTICES, FACES = MESH.vertices.numpy(), MESH.faces.numpy()


@pytest.mark.parametrize("name", SURFACE_WRITERS)
def test_each_format_keeps_its_vertex_order(tmp_path, name):
    SURFACE_WRITERS[name](tmp_path / name, VERTICES, FACES)
    surface = read_surface(tmp_path / name)
    vertices, faces = surface.vertices.numpy(), surface.faces.numpy()
    assert vertices.shape == VERTICES.shape
    np.testing.assert_allclose(vertices[faces], VERTICES[FACES], atol=1e-4)
    if not name.endswith(".stl"):
        np.testing.assert_array_equal(faces, FACES)


def test_vtk_triangulation_is_independent_of_geometry(tmp_path):
    square = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]], float)
    for shear in (-0.9, 0.9):  # VTK itself would choose the shorter diagonal.
        pv.PolyData(square + shear * square[:, [1]] * [1, 0, 0], [4, 0, 1, 2, 3]).save(
            tmp_path / "quad.vtk"
        )
        assert read_surface(tmp_path / "quad.vtk").faces.tolist() == [[0, 1, 2], [0, 2, 3]]
    pv.PolyData(square, strips=[4, 0, 1, 3, 2]).save(tmp_path / "strip.vtp")
    strip = read_surface(tmp_path / "strip.vtp")
    assert compute_face_normals(strip.vertices, strip.faces).tolist() == [[0, 0, 0.5]] * 2


@st.composite
def draw_polygon_mesh(draw):
    vertex_count = draw(st.integers(6, 12))
    corners = st.lists(st.integers(0, vertex_count - 1), min_size=3, max_size=6, unique=True)
    polygons = draw(st.lists(corners, max_size=8))
    polygons.insert(draw(st.integers(0, len(polygons))), list(range(vertex_count)))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    scale = 10.0 ** draw(st.integers(-6, 6))
    return (scale * rng.normal(size=(vertex_count, 3))).astype(np.float32), polygons


def format_mesh_lines(format_name, vertices, polygons, use_variant):
    points = [" ".join(map(repr, row)) for row in vertices.tolist()]
    if format_name == "off":
        faces = [
            f"{len(polygon)}  {' '.join(map(str, polygon))} 0.5 0.5 0.5" for polygon in polygons
        ]
        return ["OFF", "# comment", "", f"{len(points)} {len(faces)} 0", *points, *faces]
    if format_name == "obj":
        shift = -len(points) if use_variant else 1
        faces = [
            "f " + "\t".join(f"{corner + shift}/1/1" for corner in polygon) for polygon in polygons
        ]
        return [
            "o mesh",
            *(f"v {point} # a point" for point in points),
            "vt 0 0",
            "vn 0 0 1",
            "",
            *faces,
        ]
    ends = np.cumsum([len(polygon) for polygon in polygons])
    colors = ["2", *["1 1 1 1"] * len(points)] if use_variant else ["1", *["1 1 1 1"] * len(ends)]
    numbers = [" ".join(map(str, row)) for row in (ends, *polygons)]
    return [
        f"P 0.3 0.3 0.4 10 1 {len(points)}",
        *points,
        *points,
        str(len(ends)),
        *colors,
        *numbers,
    ]


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    draw_polygon_mesh(),
    st.sampled_from(["off", "obj", "mni", "ascii", "binary_little_endian", "binary_big_endian"]),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
)
def test_parsers_triangulate_arbitrary_polygons(
    tmp_path_factory, mesh, format_name, newline, use_variant
):
    vertices, polygons = mesh
    directory = tmp_path_factory.getbasetemp()
    if format_name in ("off", "obj", "mni"):
        path = directory / f"any.{'off' if format_name == 'off' else 'obj'}"
        path.write_bytes(
            (
                newline.join(format_mesh_lines(format_name, vertices, polygons, use_variant))
                + newline
            ).encode()
        )
    else:
        (path := directory / "any.ply").write_bytes(
            encode_ply(vertices, polygons, format_name, vertices[:, 1])
        )
        np.testing.assert_array_equal(read_map(path, "thickness"), vertices[:, 1])
    surface = read_surface(path)
    fans = [
        [polygon[0], polygon[i], polygon[i + 1]]
        for polygon in polygons
        for i in range(1, len(polygon) - 1)
    ]
    np.testing.assert_array_equal(surface.vertices, vertices)
    assert surface.faces.tolist() == fans


def test_mesh_defects_are_reported(tmp_path):
    faces = np.vstack([FACES, [[3, 3, 5]]])
    write_surface(tmp_path / "a.gii", Surface(np.vstack([VERTICES, [[9, 9, 9]]]), faces))
    with pytest.warns(UserWarning) as recorded_warnings:
        read_surface(tmp_path / "a.gii")
    assert f"1 zero-area face (numbered from 0: {len(FACES)})" in str(recorded_warnings[0].message)
    assert "1 unused vertex (numbered from 0: 60)" in str(recorded_warnings[1].message)

    write_surface(
        tmp_path / "b.gii", Surface(np.where(np.arange(60)[:, None] == 7, np.nan, VERTICES), FACES)
    )
    assert (
        "b.gii: has NaN or infinite coordinates at 1 vertex (numbered from 0: 7)"
        in get_input_error_message(read_surface, tmp_path / "b.gii")
    )


def test_written_gifti_conforms_to_the_standard(tmp_path):
    write_surface(tmp_path / "a.surf.gii", Surface(VERTICES.astype(float), FACES), part="rh")
    points, triangles = nib.load(tmp_path / "a.surf.gii").darrays
    assert (points.data.dtype, triangles.data.dtype) == (np.float32, np.int32)
    assert (points.intent, triangles.intent) == (1008, 1009)
    assert points.meta["AnatomicalStructurePrimary"] == "CortexRight"
    np.testing.assert_array_equal(points.data[triangles.data], VERTICES[FACES])

    maps = {"a<b": np.arange(60), "field": MESH.vertices.double()}
    write_map(tmp_path / "a.shape.gii", maps, part="left_hippocampus")
    image = nib.load(tmp_path / "a.shape.gii")
    assert image.meta["AnatomicalStructurePrimary"] == "HippocampusLeft"
    assert [a.meta["Name"] for a in image.darrays] == ["a<b", "field x", "field y", "field z"]
    assert {(a.data.dtype.name, a.intent) for a in image.darrays} == {("float32", 2005)}
    np.testing.assert_array_equal(image.darrays[2].data, VERTICES[:, 1])


def test_written_vtp_reads_back_in_pyvista(tmp_path):
    write_surface(tmp_path / "a.vtp", MESH, {"depth": VERTICES[:, 2], "field": MESH.vertices})
    mesh = pv.read(tmp_path / "a.vtp")
    np.testing.assert_array_equal(mesh.points[mesh.regular_faces], VERTICES[FACES])
    np.testing.assert_array_equal(mesh["field"], VERTICES)
    np.testing.assert_array_equal(read_map(tmp_path / "a.vtp", "depth"), VERTICES[:, 2])


def compute_area(surface):
    return float(compute_face_normals(surface.vertices, surface.faces).norm(dim=1).sum())


@pytest.mark.filterwarnings("ignore:.*(zero-area|unused)")
def test_real_surfaces_agree_with_other_readers(shared_data):
    formats = shared_data / "formats"
    directories = ("vtk", "vtp", "ply", "stl", "obj_wavefront")
    for path in (path for name in directories for path in (formats / name).iterdir()):
        surface = read_surface(path)
        if path.name in ("fuze_ascii.ply", "negative_indices.obj"):
            continue  # VTK misreads these; they are compared below.
        with pv.vtk_verbosity("off"):
            mesh = pv.read(path)
        assert compute_area(surface) == pytest.approx(mesh.area, rel=0.01), path
        if path.suffix in (".vtk", ".vtp"):
            np.testing.assert_array_equal(surface.vertices, mesh.points)
    pairs = [
        ("ply/fuze_ascii.ply", "ply/fuze.ply"),
        ("freesurfer/fsa5_lh.obj", "vtk/fsa5_lh.vtk"),
        ("gifti/external.gii.gz", "gifti/external.gii"),
        ("off/cube.off", "vtk/cube.vtk"),
    ]
    for actual, other in ((read_surface(formats / a), read_surface(formats / b)) for a, b in pairs):
        np.testing.assert_allclose(actual.vertices, other.vertices, atol=1e-4)
        np.testing.assert_array_equal(actual.faces, other.faces)
    cube = read_surface(formats / "obj_wavefront/negative_indices.obj")
    assert compute_area(cube) == 24

    for path in (formats / "gifti").glob("*.gii"):
        if len(pair := nib.load(path).agg_data(("pointset", "triangle"))[0]) and path.stem not in (
            "ascii_flat_data",
            "base64bin",
        ):
            np.testing.assert_array_equal(read_surface(path).vertices, pair)
    with pytest.raises(InputError, match="there are 10 vertices"):
        read_surface(formats / "gifti/base64bin.gii")

    brain = read_surface(formats / "obj_mni/brain-surface.obj.gz")
    with gzip.open(formats / "obj_mni/brain-surface.obj.gz", "rt") as lines:
        np.testing.assert_array_equal(brain.vertices, np.loadtxt(lines, skiprows=1, max_rows=81924))
    assert len(brain.faces) == 2 * 81924 - 8  # Two closed hemispheres, by Euler's formula.
