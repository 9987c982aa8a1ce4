"""A few GPU jobs under CUDA's device rules; `--simulate-gpu` runs all of test_gpu.py so."""

import numpy as np
import pytest
import torch
from helpers.meshes import make_asymmetric_surface
from helpers.simulated_gpu import simulate_gpu
from helpers.studies import make_cohort_arrays

import torchfos


@pytest.mark.parametrize(
    "operation",
    [
        lambda tensor: tensor + torch.ones(3),
        lambda tensor: np.asarray(tensor[1:]),
        lambda tensor: torch.ones(3)[tensor.long()],
        lambda tensor: torch.rand(3, device=tensor.device, generator=torch.Generator()),
    ],
)
def test_violation_is_reported(operation):
    with pytest.raises(AssertionError, match="test_simulated_gpu"), simulate_gpu():
        operation(torch.ones(3).cuda())


def test_default_device_follows_cuda_rules():
    cohort = torchfos.Cohort(**make_cohort_arrays(12, 40))
    validation = {"folds": 3, "repeats": 1, "permutations": 3, "bootstraps": 2}
    surfaces = make_asymmetric_surface(60), make_asymmetric_surface(70, bulge=0.2)
    with simulate_gpu():
        model = torchfos.fit(cohort, positive="AD", validation=validation)
        model.trajectory(1.0)
        assert (model.space.backend.name, model.space.device.type) == ("triton", "cuda")
        assert torchfos.register(*surfaces).quality.status == "ok"
