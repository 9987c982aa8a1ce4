import pytest
import torch

from torchfos.estimators.bootstrap import compute_sign_stability


@pytest.mark.parametrize("resample_count", [4, 30])
def test_sign_stability_equals_definition(resample_count):
    """With more resamples than the 12 subjects, the subjects are transformed instead."""
    rng = torch.Generator().manual_seed(0)
    features, matrix, weights, estimate = (
        torch.randn(shape, generator=rng, dtype=torch.float64)
        for shape in ((12, 7, 3), (7, 7), (12, resample_count, 2), (2, 7, 3))
    )
    actual = compute_sign_stability(features, weights, estimate, lambda fields: matrix @ fields)
    products = torch.einsum("nrk,uv,nvd,kud->rku", weights, matrix, features, estimate)
    torch.testing.assert_close(actual, (products > 0).double().mean(0))
