"""Appendix B, on a sphere."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers.meshes import sphere
from scipy.stats import norm

from torchfos import InputError
from torchfos.config.loader import load_config
from torchfos.evaluation.simulation import MapSimulator, SimulationConfig
from torchfos.evaluation.simulation_runner import run_simulations
from torchfos.io.writers import write_surface
from torchfos.mesh.fem import build_mass_matrix

CONFIG = Path(__file__).parents[2] / "configs" / "appendix-b.yaml"
SPHERE = sphere(120)
SKIPPED_METHODS = {"forest": 0, "SVM": 0, "network": 0}


@pytest.fixture(scope="module")
def simulator():
    config = load_config(CONFIG, SimulationConfig).model_copy(
        update={"fewer_repeats": SKIPPED_METHODS}
    )
    return MapSimulator(SPHERE, config)


def run_setting(simulator, *setting):
    return pd.DataFrame(simulator.run_repeat(*setting, 0)).set_index("method")


def test_linear_methods_converge_to_bayes_classifier(simulator, monkeypatch):
    monkeypatch.setitem(simulator.config.fewer_repeats, "FQDA", 0)
    small_sample, large_sample = (run_setting(simulator, "equal", 0.6, size) for size in (32, 1024))
    assert large_sample.auc["Bayes"] == pytest.approx(norm.cdf(0.6 * 2.5 / 2**0.5), abs=0.01)
    assert (large_sample.auc["Bayes"] - large_sample.auc).between(0, 0.02).all()
    assert (large_sample.error < small_sample.error)[["FLDA", "FPCA+LDA", "ridge"]].all()
    assert large_sample.error["FLDA"] < 0.4


def test_fqda_outperforms_flda_under_unequal_covariances(simulator):
    auc = run_setting(simulator, "unequal", 0.4, 256).auc
    assert auc["Bayes"] > auc["FQDA"]
    assert auc["FQDA"] > auc["FLDA"] + 0.05


def test_true_direction_has_zero_error(simulator):
    true_direction = simulator.mean / simulator.deviations**2 @ simulator.eigenfunctions
    coef = build_mass_matrix(SPHERE).to_dense().numpy() @ true_direction
    errors = [
        simulator.compute_error(*pair) for pair in [("FLDA", 3 * coef), ("ridge", -true_direction)]
    ]
    np.testing.assert_allclose(errors, [0, 4], atol=1e-9)


def test_runner_writes_output_files(tmp_path):
    write_surface(tmp_path / "ball.surf.gii", SPHERE)
    config = tmp_path / "config.yaml"
    keys = {"mesh": "ball.surf.gii", "output": "out", "sizes": [16], "strengths": [0.5]}
    keys |= {"test_size": 50, "repeats": 2, "fewer_repeats": SKIPPED_METHODS | {"SVM": 1}}
    config.write_text(yaml.safe_dump(keys))
    assert "mean error" in run_simulations(config)
    counts = pd.read_csv(tmp_path / "out" / "appendix-b.csv").method.value_counts()
    assert (counts["FLDA"], counts["SVM"], "forest" in counts) == (4, 2, False)
    assert len(list((tmp_path / "out").glob("*.png"))) == 3
    config.write_text(yaml.safe_dump(keys | {"modes": 500}))
    with pytest.raises(InputError, match="cannot give 501 eigenvalues"):
        run_simulations(config)
