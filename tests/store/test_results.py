"""The serializers of `findings.npz`, against files that format 1 stored."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from torchfos.store.atomic import CorruptFileError
from torchfos.store.results import read_fit_result, serialize_metrics, write_fit_result


@pytest.fixture(params=["landmarks", "varifold"])
def result_path(request, tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("format-1.zip")) as archive:
        archive.extractall(tmp_path)
    return tmp_path / request.param / "findings.npz"


def load_arrays(path):
    with np.load(path) as archive:
        return dict(archive)


def assert_contains(actual, expected):
    """Later versions add keys to JSON objects, but change none."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def assert_round_trip(path):
    expected = load_arrays(path)
    write_fit_result(path, read_fit_result(path))
    actual = load_arrays(path)
    assert actual.keys() == expected.keys()
    assert_contains(*(json.loads(arrays.pop("about").item()) for arrays in (actual, expected)))
    for key, array in expected.items():
        np.testing.assert_array_equal(actual[key], array, err_msg=key, strict=True)


def test_round_trip_preserves_content(result_path):
    assert_round_trip(result_path)


def test_round_trip_preserves_optional_content(result_path):
    """Maps alone, with sites, non-finite tuning errors and no resampling, on two components."""
    arrays = load_arrays(result_path)
    document = json.loads(arrays["about"].item())
    metadata = document["facts"]
    document["blocks"], site_metrics = ["thickness"], metadata["metrics"]["alone"]["thickness"]
    metadata["metrics"] |= {"p_value": None, "permutations": 0, "size_alone": None}
    metadata |= {"tested_auc": None, "registration": None}
    metadata["settings"]["validation"]["bootstraps"] = 0
    metadata["tuning"]["errors"][0][0] = None
    metadata["design"]["sites"] = [
        {"name": "a", "positives": 1, "negatives": 0, "metrics": None},
        {"name": "b", "positives": 2, "negatives": 3, "metrics": site_metrics},
    ]
    fields = ("direction", "mean", "difference", "statistic", "pattern")
    block = {f"0.{field}": arrays[f"1.{field}"] for field in fields}
    removed_prefixes = ("0.", "1.", "misfits.", "anatomy.ends")
    arrays = {key: array for key, array in arrays.items() if not key.startswith(removed_prefixes)}
    arrays["scores.null"], arrays["about"] = np.empty(0), json.dumps(document).encode()
    arrays["anatomy.pieces"][::2], arrays["anatomy.piece_names"] = 1, ["piece 1", "piece 2"]
    np.savez(result_path, **arrays, **block)
    assert_round_trip(result_path)
    assert list(read_fit_result(result_path).surface.mesh.parts) == ["surface"]


def test_metrics_match_metrics_file(result_path):
    expected = json.loads(result_path.with_name("metrics.json").read_bytes())
    metrics = read_fit_result(result_path).metrics
    assert_contains(serialize_metrics(metrics), expected | {"testable": True, "target": None})
    assert metrics.class_names == ["C", "AD"]
    assert metrics.size_metrics.auc == expected["size_alone"]["auc"]
    assert metrics.covariate_metrics.auc == expected["covariates_alone"]["auc"]


def test_missing_array_raises_error(result_path):
    arrays = load_arrays(result_path)
    for missing_key in arrays:
        np.savez(result_path, **{key: arrays[key] for key in arrays.keys() - {missing_key}})
        with pytest.raises(CorruptFileError, match=f"missing key '{missing_key}'"):
            read_fit_result(result_path)


@pytest.mark.parametrize("key", ["pace", "held_out", "size_alone", "tested_auc"])
def test_missing_json_key_raises_error(result_path, key):
    arrays = load_arrays(result_path)
    arrays["about"] = arrays["about"].item().replace(f'"{key}"'.encode(), b'"renamed"')
    np.savez(result_path, **arrays)
    with pytest.raises(CorruptFileError, match=f"missing key '{key}'"):
        read_fit_result(result_path)


def test_modules_of_status_command_do_not_import_torch():
    script = (
        "import sys, torchfos.results.metrics, torchfos.store.run_directory; "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
