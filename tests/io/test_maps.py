import nibabel as nib
import numpy as np
import pytest
import torch
from helpers.sample_files import MAP_WRITERS, write_cifti
from helpers.studies import get_input_error_message, make_thickness
from hypothesis import given, settings
from hypothesis import strategies as st

from torchfos import read_map
from torchfos.mesh.structures import infer_hemisphere, infer_structure

VALUES = make_thickness(0, 60)


@pytest.mark.parametrize("name", MAP_WRITERS)
def test_map_round_trips_in_each_format(tmp_path, name):
    values = np.where(np.arange(60) == 3, np.nan, VALUES)
    MAP_WRITERS[name](tmp_path / name, values)
    np.testing.assert_array_equal(read_map(tmp_path / name), values)


def test_cifti_values_are_scattered_by_structure(tmp_path):
    left, right = np.arange(10) % 3 > 0, np.arange(8) > 2
    stored = np.arange(11, dtype=np.float32)
    path = tmp_path / "two.dscalar.nii"
    write_cifti(
        path, {"myelin": -stored, "depth": stored}, {"CortexRight": right, "CortexLeft": left}
    )
    expected = np.full(18, np.nan)
    expected[10:][right], expected[:10][left] = stored[:5], stored[5:]
    np.testing.assert_array_equal(read_map(path, "depth"), expected)
    np.testing.assert_array_equal(read_map(path, 1, part="rh"), -expected[10:])
    assert "contains 2 maps ('myelin', 'depth')" in get_input_error_message(read_map, path)
    assert "did you mean 'myelin'" in get_input_error_message(read_map, path, "Myelin")
    assert "no structure for the part 'stem'" in get_input_error_message(
        read_map, path, 1, part="stem"
    )


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.floats(allow_infinity=False), min_size=2, max_size=9),
    st.sampled_from(["\n", "\r\n", " ", ",", ", ", "\t", ";"]),
    st.sampled_from(["nan", "NaN", "NA", "n/a", '""']),
    st.sampled_from(["", "\ufeff", "# made by hand\n"]),
)
def test_text_map_is_read_in_any_layout(tmp_path_factory, values, separator, missing, prefix):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    text = separator.join(missing if np.isnan(value) else repr(value) for value in values)
    path.write_bytes((prefix + (text.replace(".", ",") if separator == ";" else text)).encode())
    np.testing.assert_array_equal(read_map(path), values)


def test_ambiguous_decimal_commas_are_rejected(tmp_path):
    (tmp_path / "a.csv").write_text("3,13\n2,5\n")
    assert "may be decimal separators" in get_input_error_message(read_map, tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("text", "array", "expected"),
    [
        ("\t1.5\n\t2.5\n", None, [1.5, 2.5]),
        ("1.5,2.5,\n", None, [1.5, 2.5]),
        ("1 inf 3\n", None, [1, np.inf, 3]),
        ("a;b\n1,125;2\n3;4\n", "a", [1.125, 3]),
        ("a,mean b\n1,2\n,4\n", "mean b", [2, 4]),
        ('"a"\n1\n""\n3\n', "a", [1, np.nan, 3]),
    ],
)
def test_text_map_cells_keep_their_rows(tmp_path, text, array, expected):
    (tmp_path / "a.txt").write_text(text)
    np.testing.assert_array_equal(read_map(tmp_path / "a.txt", array), expected)


def test_pickled_array_is_rejected(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}, {}]))
    assert "allow_pickle" in get_input_error_message(read_map, tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("name", "hemisphere", "structure"),
    [
        ("lh", "Left", "CortexLeft"),
        ("R", "Right", "CortexRight"),
        ("CORTEX_LEFT", "Left", "CortexLeft"),
        ("ThalamusRight", "Right", "ThalamusRight"),
        ("left ventricle", "Left", "Other"),
        ("brainstem", None, "BrainStem"),
        ("surface", None, "Other"),
    ],
)
def test_structure_is_inferred_from_part_name(name, hemisphere, structure):
    assert (infer_hemisphere(name), infer_structure(name)) == (hemisphere, structure)


def test_five_formats_of_one_map_agree(shared_data):
    maps = [
        read_map(path).double()
        for path in (shared_data / "formats/same_map_five_formats").iterdir()
    ]
    cortex = torch.stack(maps).isfinite().all(0)
    assert len(maps) == 5
    assert cortex.sum() > 29_000
    for values in maps:
        np.testing.assert_allclose(values[cortex], maps[0][cortex], atol=3e-7)


def test_real_maps_agree_with_nibabel(shared_data):
    formats = shared_data / "formats"
    for path in (formats / "cifti").iterdir():
        image = nib.load(path)
        for name, span, model in image.header.get_axis(1).iter_structures():
            for row in range(image.shape[0]) if "CORTEX" in name else ():
                values = read_map(path, row + 1, part=name)
                np.testing.assert_array_equal(values[model.vertex], image.get_fdata()[row, span])
                assert (len(values), values.isfinite().sum()) == (model.nvertices[name], len(model))
    for name in (
        "example_texture",
        "gzipbase64",
        "label",
        "rh.aparc.annot",
        "rh.shape.curv",
        "task.func",
    ):
        arrays = nib.load(path := formats / f"gifti/{name}.gii").darrays
        np.testing.assert_array_equal(read_map(path, len(arrays)), arrays[-1].data.ravel())
    path = formats / "freesurfer/lh.curv.fwhm10.fsaverage.mgz"
    np.testing.assert_array_equal(read_map(path), nib.load(path).get_fdata().ravel())
    for name in ("test.mgz", "tiny.mgh"):
        assert "is a volume" in get_input_error_message(read_map, formats / "freesurfer" / name)
