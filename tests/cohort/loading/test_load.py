import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import torch
from helpers.sample_files import SURFACE_WRITERS, write_annot, write_cifti, write_label
from helpers.studies import (
    get_input_error_message,
    make_null_arrays,
    make_subject_surface,
    make_thickness,
    write_study,
)

from torchfos import Cohort, Surface
from torchfos.cohort.loading.load import read_study_data
from torchfos.cohort.loading.scan_reader import ScanReader
from torchfos.config.loader import load_study_config
from torchfos.io.tables.table import read_table
from torchfos.io.writers import write_map, write_surface

SIZES = {"left": 120, "right": 90}
SURFACE_PATTERNS = {side: f"{{id}}.{side}.surf.gii" for side in SIZES}


def write_parts(directory, **keys):
    """Write a study whose hemispheres differ in size."""
    for row in range(6):
        for side, size in SIZES.items():
            mesh = make_subject_surface(size, row)
            translated = Surface(mesh.vertices + (size - 105), mesh.faces)
            write_surface(directory / f"s{row}.{side}.surf.gii", translated, part=side)
            write_map(directory / f"s{row}.{side}.shape.gii", make_thickness(row, size), part=side)
    return write_study(directory, **{"surfaces": SURFACE_PATTERNS, "maps": None} | keys)


def test_rows_are_joined_to_files_by_id(tmp_path):
    path = write_study(
        tmp_path,
        covariates=["age", "site"],
        categorical="site",
        groups="family",
        validation={"split": "set"},
    )
    rows = ["s4;AD;70,5;1;f;train", "s0;MCI;71;2;f;test", "s2;n/a;72;1;g;train"]
    (tmp_path / "subjects.csv").write_text("\n".join(["id;group;age;site;family;set", *rows]))
    cohort = Cohort.from_study(path)
    assert (cohort.ids, list(cohort.labels)) == (["s4", "s0", "s2"], ["AD", "MCI", None])
    assert cohort.covariates.to_dict("list") == {"age": [70.5, 71, 72], "site": ["1", "2", "1"]}
    assert (list(cohort.groups), list(cohort.split)) == (
        ["f", "f", "g"],
        ["train", "test", "train"],
    )
    for row, seed in enumerate((4, 0, 2)):
        assert torch.equal(cohort.vertices[row], make_subject_surface(seed=seed).vertices)
        np.testing.assert_array_equal(cohort.maps["thickness"][row], make_thickness(seed))
    assert "no row for 3 files" in cohort.notes[-1]


@pytest.mark.parametrize(
    ("cells", "labels"), [("0 1.0 1", [0, 1, 1]), ("07 7 7", ["07", "7", "7"])]
)
def test_labels_become_integers_only_if_lossless(tmp_path, cells, labels):
    path = write_study(tmp_path, make_null_arrays(3))
    rows = [f"s{row},{cell}" for row, cell in enumerate(cells.split())]
    (tmp_path / "subjects.csv").write_text("\n".join(["id,group", *rows]))
    assert Cohort.from_study(path).labels.tolist() == labels


def test_invalid_ids_are_reported_together(tmp_path):
    path = write_study(tmp_path, maps=None)
    (tmp_path / "s5.surf.gii").rename(tmp_path / "sub-0050772.surf.gii")
    (tmp_path / "subjects.csv").write_text("id,group\ns0,AD\n50772,CN\ns1,AD\ns0,AD\ns9,AD\n")
    near_match, missing_file, duplicate = get_input_error_message(
        Cohort.from_study, path
    ).splitlines()
    assert near_match.startswith("subject 50772")
    assert f"did you mean {tmp_path}/sub-0050772.surf.gii" in near_match
    assert missing_file == f"subject s9: {tmp_path}/s9.surf.gii: no such file"
    assert "lines 2, 5 are duplicates: subject s0" in duplicate


def test_repeated_scans_are_one_group(tmp_path):
    path = write_study(tmp_path, make_null_arrays(3), surfaces="{file}", maps=None, label=None)
    (tmp_path / "subjects.csv").write_text(
        f"id,file\na,s0.surf.gii\nb,s1.surf.gii\na,{tmp_path}/s2.surf.gii\n"
    )
    assert list(Cohort.from_study(path).groups) == ["a", "b", "a"]


def test_parts_are_joined_in_the_order_of_the_surfaces(tmp_path):
    masks = {"CortexLeft": np.arange(120) >= 5, "CortexRight": np.arange(90) >= 7}
    for row in range(6):
        write_cifti(
            tmp_path / f"s{row}.dscalar.nii",
            {"a": np.zeros(198), "b": row + np.arange(198.0)},
            masks,
        )
    maps = {
        "thickness": {side: f"{{id}}.{side}.shape.gii" for side in SIZES},
        "b": {"file": "{id}.dscalar.nii", "array": "b"},
    }
    cohort = Cohort.from_study(
        write_parts(tmp_path, surfaces=dict(reversed(SURFACE_PATTERNS.items())), maps=maps)
    )
    assert list(cohort.parts.items()) == [("right", 90), ("left", 120)]
    assert torch.equal(
        cohort.faces, torch.cat([make_subject_surface(90).faces, make_subject_surface().faces + 90])
    )
    np.testing.assert_array_equal(
        cohort.maps["thickness"][2], [*make_thickness(2, 90), *make_thickness(2)]
    )
    assert cohort.maps["b"][3, [7, 95]].tolist() == [3 + 115, 3]
    assert cohort.find_used_vertices("b").sum() == 198


def test_single_subject_surface_equals_the_cohorts(tmp_path):
    config = load_study_config(write_parts(tmp_path))
    surface = ScanReader(config, read_table(config.subjects)).read_surface(4)
    expected = Cohort.from_study(config).geometry.surfaces[4]
    assert torch.equal(surface.vertices, expected.vertices)
    assert surface.parts == expected.parts == SIZES


def test_class_errors_are_reported_with_file_errors(tmp_path):
    config = load_study_config(write_study(tmp_path, label={"column": "group", "positive": "ADD"}))
    (tmp_path / "s1.surf.gii").unlink()
    message = get_input_error_message(read_study_data, config, select_outcome=True)
    class_error, file_error = message.splitlines()
    assert "did you mean 'AD'" in class_error
    assert file_error == f"subject s1: {tmp_path}/s1.surf.gii: no such file"


def test_swapped_hemispheres_are_reported(tmp_path):
    path = write_parts(
        tmp_path, surfaces={"left": SURFACE_PATTERNS["right"], "right": SURFACE_PATTERNS["left"]}
    )
    assert "s0.right.surf.gii: has the structure CortexRight" in get_input_error_message(
        Cohort.from_study, path
    )
    path = write_study(tmp_path, surfaces=dict.fromkeys(SIZES, "{id}.surf.gii"), maps=None)
    assert "is given for two parts" in get_input_error_message(Cohort.from_study, path)


def write_gifti_labels(path, codes, names):
    table = nib.gifti.GiftiLabelTable()
    for key, name in enumerate(names):
        table.labels.append(label := nib.gifti.GiftiLabel(key))
        label.label = name
    arrays = [nib.gifti.GiftiDataArray(codes.astype(np.int32), "label")]
    nib.save(nib.GiftiImage(labeltable=table, darrays=arrays), path)


def write_dlabel(path, codes, names):
    table = {key: (name, (0, 0, 0, 1)) for key, name in enumerate(names)}
    model = nib.cifti2.BrainModelAxis.from_mask(np.ones(len(codes)), "CortexLeft")
    nib.save(
        nib.Cifti2Image(
            codes[None].astype(np.float32), (nib.cifti2.LabelAxis(["a"], table), model)
        ),
        path,
    )


@pytest.mark.parametrize(
    ("name", "write", "regions"),
    [
        ("lh.a.annot", write_annot, ("front", "back")),
        ("a.label.gii", write_gifti_labels, ("front", "back")),
        ("a.dlabel.nii", write_dlabel, ("front", "back")),
        ("a.txt", lambda path, codes, _: np.savetxt(path, codes), ("1", "2")),
        ("lh.a.label", lambda path, codes, _: write_label(path, codes.nonzero()[0]), ("1",)),
    ],
)
def test_region_files_are_read_in_each_format(tmp_path, name, write, regions):
    codes = np.arange(120) // 40
    write(tmp_path / name, codes, ["Medial_wall", "front", "back"])
    cohort = Cohort.from_study(write_study(tmp_path, mask=name, atlas=name))
    assert (cohort.mask.tolist(), cohort.atlas.names) == (list(codes > 0), regions)
    assert cohort.atlas.regions.tolist() == list(np.minimum(codes, len(regions)) - 1)


def test_region_names_are_prefixed_by_part(tmp_path):
    for side, size in SIZES.items():
        write_annot(tmp_path / f"{side}.annot", np.arange(size) % 2, ["unknown", "insula"])
    atlas = Cohort.from_study(write_parts(tmp_path, atlas={s: f"{s}.annot" for s in SIZES})).atlas
    assert atlas.names == ("left insula", "right insula")
    assert atlas.regions[118:122].tolist() == [-1, 0, -1, 1]


def test_point_arrays_equal_map_files(tmp_path):
    cohort = Cohort.from_study(
        write_study(tmp_path, surfaces=None, template=["s0.surf.gii", "s1.surf.gii"])
    )
    assert cohort.vertices is None
    assert cohort.maps["thickness"].shape == (6, 120)
    assert torch.equal(
        cohort.template.vertices,
        (make_subject_surface(seed=0).vertices + make_subject_surface(seed=1).vertices) / 2,
    )
    for row in range(6):
        write_surface(
            tmp_path / f"s{row}.vtp",
            make_subject_surface(seed=row),
            {"a": make_thickness(9), "b": make_thickness(row)},
        )
    arrays = Cohort.from_study(
        write_study(tmp_path, surfaces="{id}.vtp", maps={"depth": {"array": "b"}})
    )
    assert torch.equal(arrays.maps["depth"], cohort.maps["thickness"])


@pytest.mark.parametrize("row", [0, 3])
def test_minority_mesh_is_rejected(tmp_path, row):
    path = write_study(tmp_path, maps=None)
    write_surface(tmp_path / f"s{row}.surf.gii", make_subject_surface(100))
    message = get_input_error_message(Cohort.from_study, path)
    assert message.startswith(
        f"subject s{row}: {tmp_path}/s{row}.surf.gii: has 100 vertices, against 120"
    )
    write_surface(tmp_path / f"s{row}.surf.gii", permute_vertices(make_subject_surface(), 0))
    assert f"s{row}.surf.gii: has other faces than 5 subjects" in get_input_error_message(
        Cohort.from_study, path
    )
    write_surface(
        tmp_path / f"s{row}.surf.gii",
        Surface(make_subject_surface().vertices, make_subject_surface().faces.flip(0).roll(1, 1)),
    )
    assert Cohort.from_study(path).vertices is not None  # The same faces in another order.


def permute_vertices(mesh, seed):
    order = np.random.default_rng(seed).permutation(len(mesh.vertices))
    return Surface(mesh.vertices[order], np.argsort(order)[mesh.faces])


def test_native_surfaces_require_native_maps(tmp_path):
    path = write_study(tmp_path)
    for row in range(6):
        write_surface(tmp_path / f"s{row}.surf.gii", permute_vertices(make_subject_surface(), row))
    assert "equal vertex counts but different faces" in get_input_error_message(
        Cohort.from_study, path
    )
    for row in range(6):
        write_surface(tmp_path / f"s{row}.surf.gii", make_subject_surface(130 + row))
    message = get_input_error_message(Cohort.from_study, path)
    assert "s5.thickness.shape.gii: has 120 values" in message
    assert "-surface-resample" in message
    for row in range(6):
        write_map(tmp_path / f"s{row}.thickness.shape.gii", make_thickness(row, 130 + row))
    cohort = Cohort.from_study(path)
    assert [len(values) for values in cohort.maps["thickness"]] == list(range(130, 136))
    assert cohort.vertices is None
    assert torch.equal(cohort.surfaces[4].faces, make_subject_surface(134).faces)
    study = load_study_config(path).model_dump() | {"registration": {"data_term": "landmarks"}}
    assert "has 131 vertices, against 130" in get_input_error_message(Cohort.from_study, study)


def test_lost_correspondence_is_rejected_for_landmarks(tmp_path):
    path = write_study(tmp_path)
    write_surface(
        tmp_path / "s2.surf.gii",
        Surface(permute_vertices(make_subject_surface(), 0).vertices, make_subject_surface().faces),
    )
    assert (
        f"subject s2: {tmp_path}/s2.surf.gii: has lost correspondence"
        in get_input_error_message(Cohort.from_study, path)
    )
    varifold_study = load_study_config(path).model_dump() | {
        "registration": {"data_term": "varifold"},
        "accept": ["s2"],  # As a surface, it is crumpled.
    }
    assert len(Cohort.from_study(varifold_study).surfaces) == 6


def test_map_on_stl_surface_is_rejected(tmp_path):
    for row in range(6):
        SURFACE_WRITERS["binary.stl"](
            tmp_path / f"s{row}.stl",
            make_subject_surface(seed=row).vertices.numpy(),
            make_subject_surface().faces.numpy(),
        )
    assert len(Cohort.from_study(write_study(tmp_path, surfaces="{id}.stl", maps=None))) == 6
    assert "STL does not keep the order" in get_input_error_message(
        Cohort.from_study, write_study(tmp_path, surfaces="{id}.stl")
    )


def test_reading_a_study_imports_only_the_libraries_it_needs(tmp_path):
    paths = [tmp_path / "maps", tmp_path / "surfaces"]
    for path in paths:
        path.mkdir()
    maps_study = write_study(paths[0], surfaces=None, template="s0.surf.gii")
    script = f"""
import sys, torchfos
from torchfos.workflows.summary import describe_study
torchfos.Cohort.from_study({str(maps_study)!r})
print({{"numba", "scipy.sparse", "scipy.spatial", "pandas"}} & set(sys.modules))
describe_study({str(write_study(paths[1], label=None))!r})
unused = {{"pyvista", "vtkmodules", "nilearn", "openpyxl", "matplotlib", "sklearn", "scipy.stats"}}
print(unused & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n" * 2
