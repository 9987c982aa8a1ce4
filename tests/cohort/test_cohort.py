import numpy as np
import pandas as pd
import pytest
import pyvista as pv
import torch
from helpers.studies import get_input_error_message, make_subject_surface, make_thickness
from scipy.spatial.transform import Rotation

from torchfos import Cohort, Surface
from torchfos.cohort.metadata import parse_covariates

IDS = list("abcdef")
MESH = make_subject_surface()
FACES = MESH.faces.numpy()


@pytest.fixture
def vertices():
    """Six subjects with different poses and sizes."""
    rotations = Rotation.random(6, rng=0).as_matrix()
    return np.stack(
        [
            (1 + i) * make_subject_surface(seed=i).vertices.numpy() @ rotations[i] + 50 * i
            for i in range(6)
        ]
    )


@pytest.fixture
def values():
    return np.stack([make_thickness(i) for i in range(6)])


def test_arguments_are_normalized_without_copies(vertices, values):
    cohort = Cohort(
        FACES.astype(">i4"),
        vertices,
        maps={"thickness": values},
        labels=pd.Series(["AD", "CN", np.nan, "AD", "CN", "AD"], index=range(6, 0, -1)),
        ids=[1, 2, 3, 3, 4, 5],
        groups=["x", "y", "x", "y", None, None],
        covariates={"age": torch.arange(6), "site": list("ababab")},
        mask=np.arange(120) % 2,
        atlas=np.arange(120) // 50,
    )
    assert (len(cohort), cohort.faces.dtype, cohort.parts) == (6, torch.int64, {"surface": 120})
    assert np.shares_memory(cohort.maps["thickness"].numpy(), values)
    assert list(cohort.labels) == ["AD", "CN", None, "AD", "CN", "AD"]
    assert list(pd.factorize(cohort.groups)[0]) == [0, 0, 0, 0, 1, 2]  # Subject 3 links x and y.
    assert list(map(str, cohort.covariates.dtypes)) == ["float64", "category"]
    assert (cohort.mask.sum(), cohort.atlas.names, cohort.atlas.regions[0]) == (60, ("1", "2"), -1)
    assert cohort.notes[-1] == "without a label, and so not classified in a fit: 3"

    subset = cohort.subset([4, 1])
    assert (subset.ids, list(subset.labels), list(subset.covariates["age"])) == (
        ["4", "2"],
        ["CN"] * 2,
        [4, 1],
    )
    np.testing.assert_array_equal(subset.vertices, vertices[[4, 1]])
    np.testing.assert_array_equal(cohort.subset(np.arange(6) > 3).maps["thickness"], values[4:])


def test_repeated_ids_form_groups(values):
    assert Cohort(template=MESH, maps={"a": values}, ids=IDS).groups is None
    assert list(Cohort(template=MESH, maps={"a": values}, ids=list("aabcda")).groups) == list(
        "aabcda"
    )


def test_constant_or_missing_vertices_are_excluded(values):
    values[::2, :10], values[1::2, :10], values[:, 10], values[:, 11] = 0, np.nan, np.nan, 2.5
    values[0, 12] = 0  # A zero in one subject is a value.
    cohort = Cohort(FACES, template=MESH.vertices, maps={"a": values})
    assert cohort.find_used_vertices("a").tolist() == [False] * 12 + [True] * 108
    assert "12 vertices" in cohort.notes[0]
    single_subject = Cohort(template=MESH, maps={"a": values[1:2]})
    assert single_subject.find_used_vertices("a").tolist() == [False] * 11 + [True] * 109
    duplicates = Cohort(template=MESH, maps={"a": values[[0, 0]]})
    assert "same in every subject" in get_input_error_message(duplicates.find_used_vertices, "a")


@pytest.mark.parametrize("missing_value", [np.nan, np.inf])
def test_nonfinite_values_name_the_subject(values, missing_value):
    values[2, [5, 9]] = missing_value
    message = get_input_error_message(Cohort, template=MESH, maps={"depth": values}, ids=IDS)
    assert message.startswith("subject c: map 'depth' is NaN or infinite at 2 vertices")
    assert "mask" in message
    assert "\n" not in message
    masked = Cohort(template=MESH, maps={"depth": values}, mask=np.arange(120) > 9)
    assert masked.find_used_vertices("depth").sum() == 110


@pytest.mark.parametrize("row", [0, 4])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda shape: np.random.default_rng(0).permutation(shape), "lost correspondence"),
        (
            lambda shape: np.where(shape == shape.max(), np.nan, shape),
            "NaN or infinite coordinates",
        ),
        (lambda shape: 0 * shape, "all its vertices at one point"),
    ],
)
def test_invalid_mesh_names_the_subject(vertices, row, change, cause):
    vertices[row] = change(vertices[row])
    message = get_input_error_message(Cohort, FACES, vertices, ids=IDS)
    assert message.startswith(f"subject {IDS[row]}:")
    assert cause in message
    assert "\n" not in message


def test_common_mesh_defects_are_noted_if_few_and_rejected_if_many(vertices, values):
    first, second, _ = FACES[0]
    vertices[3, first] = vertices[3, second]
    assert (
        "subject 3 has 2 zero-area faces (numbered from 0: 0," in Cohort(FACES, vertices).notes[0]
    )
    notes = Cohort(FACES, template=vertices[3], maps={"a": values}).notes
    assert "template: has 2 zero-area faces" in notes[0]
    arguments = {"template": MESH.vertices, "maps": {"a": values}}
    faces_with_hole = FACES[(FACES >= 30).all(1)]
    assert "30 unused vertices" in get_input_error_message(Cohort, faces_with_hole, **arguments)
    assert not Cohort(faces_with_hole, **arguments, mask=np.arange(120) >= 30).notes


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"maps": {"a": np.ones((120, 6))}}, "subjects are rows"),
        ({"maps": {"a": np.ones((5, 120))}}, "6 in vertices, 5 in map 'a'"),
        ({"maps": {"a": [np.ones(120)] * 5 + [np.ones(119)]}}, "(119,) in row 5"),
        ({"maps": {"a": np.full((6, 120), "x")}}, "not an array of numbers"),
        ({"maps": {"a": np.full((6, 120), np.nan)}}, "only missing values"),
        ({"maps": np.ones((6, 120))}, "give a dict"),
        ({"labels": [0, 1]}, "labels: must have one value for each of 6"),
        ({"labels": ["AD", "ad", "CN", "CN", "AD", "CN"]}, "'AD' (0, 4) beside 'ad' (1)"),
        ({"covariates": {"age": [1, 2, np.nan, 4, 5, 6]}}, "'age': is missing for 1 subject (2)"),
        ({"covariates": {"age": [1, 2, "old", 4, 5, 6]}}, "mixes numbers and text"),
        ({"mask": np.zeros(120)}, "leaves no vertex"),
        ({"mask": np.arange(5)}, "each of 120 vertices"),
        ({"atlas": np.linspace(0, 1, 120)}, "has fractions"),
        ({"parts": {"left": 60, "right": 50}}, "sum to 110"),
        ({"parts": {"left": 60, "right": 60}}, "joins two parts"),
        ({"faces": FACES + 1}, "numbered from 0"),
        ({"faces": None}, "give `faces`"),
        ({"vertices": MESH.vertices}, "(subjects, vertices, 3)"),
        ({"template": make_subject_surface(100)}, "is not the subjects' mesh"),
        ({"surfaces": [MESH]}, "not both"),
    ],
)
def test_invalid_arguments_are_rejected(vertices, arguments, cause):
    assert cause in get_input_error_message(
        Cohort, **{"faces": FACES, "vertices": vertices} | arguments
    )


def test_size_limits_are_enforced():
    oversized_maps = {"a": torch.ones(1, 120).expand(200_001, -1)}
    assert "limit of 200,000 subjects" in get_input_error_message(
        Cohort, template=MESH, maps=oversized_maps
    )
    assert "limit of 2,000,000 vertices" in get_input_error_message(
        Cohort, FACES, torch.ones(1, 1, 3).expand(1, 2_000_001, 3)
    )


def test_independent_meshes_have_per_subject_maps():
    surfaces = [make_subject_surface(90), (MESH.vertices, FACES)]
    cohort = Cohort(surfaces=surfaces, maps={"a": [make_thickness(0, 90), make_thickness(1)]})
    assert (cohort.vertices, cohort.faces) == (None, None)
    assert cohort.subset([1]).surfaces[0].parts == {"surface": 120}
    assert "subject 0: map 'a' has shape (120,)" in get_input_error_message(
        Cohort, surfaces=surfaces, maps={"a": [make_thickness(1)] * 2}
    )
    assert "needs a `template`" in get_input_error_message(
        Cohort, surfaces=surfaces, mask=np.ones(90)
    )


def test_pyvista_meshes_are_accepted(vertices):
    meshes = [pv.PolyData.from_regular_faces(shape, FACES) for shape in vertices]
    cohort = Cohort(vertices=meshes, template=meshes[0])
    np.testing.assert_array_equal(cohort.vertices, vertices)
    np.testing.assert_array_equal(cohort.faces, FACES)
    assert isinstance(Cohort(surfaces=meshes).surfaces[5], Surface)


def test_nilearn_images_are_accepted(values):
    from nilearn.surface import InMemoryMesh, SurfaceImage

    meshes = {"left": make_subject_surface(70), "right": make_subject_surface(50)}
    mesh = {side: InMemoryMesh(m.vertices.numpy(), m.faces.numpy()) for side, m in meshes.items()}

    def make_image(data):
        return SurfaceImage(mesh, {"right": data[70:], "left": data[:70]})

    for maps in (make_image(values.T), [make_image(row) for row in values]):
        cohort = Cohort(maps={"a": maps}, mask=make_image(np.arange(120) > 9))
        np.testing.assert_array_equal(cohort.maps["a"], values)
        np.testing.assert_array_equal(cohort.template.faces[-96:], meshes["right"].faces + 70)
        assert (cohort.parts, cohort.mask.sum()) == ({"left": 70, "right": 50}, 110)


@pytest.mark.parametrize("pattern", ["{} y", "{}.5%", "2020-03-{}", "{}/03/2020"])
def test_quantity_written_as_text_is_not_a_category(pattern):
    ids, values = list("abcdefghij"), [pattern.format(number) for number in range(10, 20)]
    with pytest.raises(ValueError, match="quantities or dates as text"):
        parse_covariates({"age": values}, ids)
    assert parse_covariates({"age": pd.Categorical(values)}, ids).age.nunique() == 10
    assert (
        parse_covariates({"site": [f"site {value}" for value in values]}, ids).site.nunique() == 10
    )
