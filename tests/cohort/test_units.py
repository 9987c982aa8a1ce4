"""The units that a study states or its files imply."""

import pytest

from torchfos import InputError
from torchfos.cohort.units import read_study_units
from torchfos.config.loader import load_study_config


def read_units(**keys):
    return read_study_units(load_study_config({"subjects": "s.csv", **keys}), ["age", "visit"])


def test_freesurfer_files_imply_units_unless_stated():
    maps = {
        "a": "{id}/lh.thickness.fwhm10.fsaverage.mgh",
        "b": "{id}/lh.area",
        "c": "{id}.thickness",
    }
    maps["d"] = "{id}/lh.thickness.zscore.mgh"
    units = read_units(template="t.gii", maps=maps, units={"b": "cm²"})
    assert units == {"a": "mm", "b": "cm²"}
    units = read_units(freesurfer={"folder": "fs", "maps": ["volume", "sulc"]}, time="visit")
    assert units == {"volume": "mm³", "time": "visit"}


def test_misspelled_name_is_rejected():
    with pytest.raises(InputError, match=r"'lenght' is not .* .did you mean 'length'"):
        read_units(surfaces="{id}.gii", units={"lenght": "cm"})


def test_length_of_segmentations_is_millimeters():
    with pytest.raises(InputError, match=r"`segmentations` is read in mm"):
        read_units(segmentations="{id}.nii", units={"length": "cm"})
