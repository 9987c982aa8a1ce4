"""Blocks whose noise is correlated between traits."""

import numpy as np
import pytest
import torch
from helpers.divas_cases import compute_max_angle
from helpers.divas_surfaces import simulate_surface_blocks

from torchfos import DIVAS, InputError
from torchfos.divas.noise import estimate_equivalent_white_noise


@pytest.mark.parametrize("traits", [40, 600])
def test_equivalent_white_noise_ignores_duplicate_traits(traits):
    rng = np.random.default_rng(0)
    block = rng.normal(size=(200, traits)) + rng.normal(size=(200, 2)) @ rng.normal(
        size=(2, traits)
    )
    values = torch.linalg.svdvals(torch.tensor(block.repeat(5, 1)))[: min(200, traits)]
    assert estimate_equivalent_white_noise(values, 200) == pytest.approx((traits, 5), rel=0.1)


def test_smooth_noise_model_prevents_false_shared_ranks():
    def has_shared_rank(seed, smooth):
        scores = np.random.default_rng((seed, 1)).normal(size=(3, 60))
        _, shapes, thickness, table = simulate_surface_blocks(scores, seed, width=0.4)
        blocks = {"S": shapes.reshape(60, -1), "T": thickness, "C": table}
        divas = DIVAS(smooth=smooth, n_bootstrap=20).fit(blocks)
        assert not smooth or divas.blocks_["T"].noise == pytest.approx(0.03, rel=0.25)
        return any(len(names) > 1 for names in divas.ranks_)

    assert not any(has_shared_rank(seed, ["S", "T"]) for seed in range(8))
    assert has_shared_rank(0, [])


@pytest.mark.parametrize("shape", [(10, 3), (4, 50), (30, 30)])
@pytest.mark.parametrize("noise", [0, 0.001])
def test_small_smooth_block_recovers_rank_one_score(shape, noise):
    rng = np.random.default_rng(0)
    score, loading = map(rng.standard_normal, shape)
    block = np.outer(score, loading) + noise * rng.normal(size=shape)
    divas = DIVAS(smooth=["A"], n_bootstrap=20).fit({"A": block})
    assert divas.ranks_ == {("A",): 1}
    assert compute_max_angle(divas.scores_["A",], (score - score.mean())[:, None]) < 0.5


@pytest.mark.parametrize("shape", [(3, 1), (10, 2), (30, 30)])
def test_smooth_block_of_pure_noise_has_rank_zero(shape):
    block = np.random.default_rng(0).normal(size=shape)
    assert DIVAS(smooth=["A"], n_bootstrap=20).fit({"A": block}).ranks_ == {}


@pytest.mark.parametrize("parameters", [{"smooth": ["B"]}, {"smooth": ["A"], "noise": {"A": 1}}])
def test_invalid_smooth_parameter_raises_input_error(parameters):
    with pytest.raises(InputError, match="smooth: '"):
        DIVAS(**parameters).fit({"A": np.eye(5)})
