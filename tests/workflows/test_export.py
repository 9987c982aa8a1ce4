import numpy as np
import pandas as pd
import pytest
import pyvista as pv
from helpers.cli import run_cli
from helpers.studies import make_null_arrays, write_study

from torchfos.workflows.export import _choose_filenames


def test_export_has_own_coordinates_and_region_means(tmp_path):
    arrays = make_null_arrays(3)
    arrays["vertices"][1] = 1.2 * arrays["vertices"][1] + 40
    regions = np.arange(120) // 40
    arrays["maps"]["thickness"] = [10.0 + regions * row for row in range(3)]
    np.savetxt(tmp_path / "atlas.txt", regions, "%d")
    assert run_cli("export", write_study(tmp_path, arrays, label=None, atlas="atlas.txt")) == 0
    output_directory = tmp_path / "run" / "export"
    mesh = pv.read(output_directory / "s1.vtp")
    assert mesh.points == pytest.approx(arrays["vertices"][1].numpy())
    assert mesh["thickness"] == pytest.approx(10 + regions)
    features = pd.read_csv(output_directory / "features.csv")
    assert [features.volume[1], features.area[1]] == pytest.approx([mesh.volume, mesh.area], 1e-4)
    means = pd.read_csv(output_directory / "regions.thickness.csv", index_col="id")
    assert means.to_numpy() == pytest.approx(np.array([[10, 10], [11, 12], [12, 14]]))
    areas = pd.read_csv(output_directory / "region_areas.csv", index_col="id")
    assert areas.loc["s1"].sum() / mesh.area == pytest.approx(2 / 3, abs=0.1)
    archive = np.load(output_directory / "features.npz")
    momenta = pd.read_csv(output_directory / "momenta.csv")
    assert momenta.v7_y.to_numpy() == pytest.approx(archive["momenta"][:, 7, 1], abs=1e-6)
    assert archive["gram.shape"].shape == (3, 3)


def test_filenames_are_unique_and_stay_in_directory():
    filenames = _choose_filenames(["a.1", "A.1", "a.1", "../b"])
    assert filenames == ["a.1.vtp", "A.1~2.vtp", "a.1~3.vtp", "_._b.vtp"]
