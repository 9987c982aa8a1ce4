import numpy as np
import pytest
import torch

from torchfos.stats.covariates import Covariates, Residualizer

ROWS = np.arange(80)


@pytest.mark.parametrize(
    "values",
    [
        np.array([0.8, 1.0, 1.2])[ROWS % 3],
        np.repeat([1.5, 3, 4, 7], [60, 4, 4, 12]),
        ROWS % 4 + 1.0,
    ],
)
def test_any_effect_of_a_number_with_few_values_is_removed(values):
    indices = np.unique(values, return_inverse=True)[1]
    effects = torch.tensor([0.0, 1, -1, 0.5]).double()[indices, None]
    assert Residualizer(Covariates({"voxel_size": values}), np.ones(80))(effects).abs().max() < 1e-8


def test_dose_that_is_mostly_zero_has_a_curved_effect():
    doses = (ROWS - 59.0).clip(0)
    effects = torch.from_numpy(np.sin(doses / 7))[:, None]
    assert Residualizer(Covariates({"dose": doses}), np.ones(80))(effects).abs().max() < 0.1
