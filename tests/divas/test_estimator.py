import doctest

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.divas_cases import (
    compute_max_angle,
    get_ranks,
    load_reference_case,
    load_reference_result,
    simulate_blocks,
    simulate_independent_blocks,
)

import torchfos.divas.estimator
from torchfos import DIVAS, InputError
from torchfos.divas import estimator
from torchfos.divas.reconstruction import reconstruct_components
from torchfos.divas.signal_extraction import CenteredBlock

RANKS = {"ABC": 2, "AB": 1, "BC": 2, "A": 1, "C": 2}
TRAIT_COUNTS = {"A": 40, "B": 150, "C": 300}


def fit_quickly(blocks, **parameters):
    return DIVAS(n_bootstrap=60, n_permutations=19, **parameters).fit(blocks)


@pytest.fixture(scope="module")
def simulated_fit():
    blocks, true_scores = simulate_blocks(RANKS, TRAIT_COUNTS, 100, 0)
    return blocks, true_scores, DIVAS().fit(blocks)


@pytest.mark.parametrize(("case", "degrees"), [("orth", 0.1), ("oblique", 0.1), ("toy", 3)])
def test_simulated_cases_match_r_package(shared_data, case, degrees):
    blocks, parameters, _ = load_reference_case(shared_data, case)
    summaries, scores = load_reference_result(shared_data, case)
    divas = DIVAS(**parameters).fit(blocks)
    assert divas.ranks_ == get_ranks(scores)
    for actual, expected in zip(divas.blocks_.values(), summaries, strict=True):
        assert actual.initial_rank == expected["initial_rank"]
        assert actual.score_bound == pytest.approx(expected["phi"], abs=0.5)
        assert actual.loading_bound == pytest.approx(expected["psi"], abs=0.5)
    assert max(compute_max_angle(divas.scores_[c], scores[c]) for c in scores) < degrees


def test_covid_case_matches_r_package(shared_data):
    summaries, scores = load_reference_result(shared_data, "covid")
    blocks, parameters, _ = load_reference_case(shared_data, "covid")
    divas = DIVAS(**parameters).fit(blocks)
    for actual, expected in zip(divas.blocks_.values(), summaries, strict=True):
        assert actual.initial_rank == expected["initial_rank"]
        assert actual.filtered_rank == pytest.approx(expected["filtered_rank"], abs=1)
    assert divas.ranks_ == pytest.approx(get_ranks(scores), abs=2)
    assert compute_max_angle(divas.scores_["0", "1", "2"], scores["0", "1", "2"]) < 5


def test_hcp_case_recovers_true_ranks(shared_data):
    blocks, parameters, ranks = load_reference_case(shared_data, "hcp")
    assert DIVAS(n_bootstrap=20, **parameters).fit(blocks).ranks_ == ranks


@pytest.mark.parametrize("seed", range(10))
def test_fit_recovers_true_ranks(seed):
    blocks, true_scores = simulate_blocks(RANKS, TRAIT_COUNTS, 100, seed)
    divas = fit_quickly(blocks, random_state=seed, center_subjects=seed % 2)
    assert divas.ranks_ == get_ranks(true_scores)
    assert max(compute_max_angle(divas.scores_[c], true_scores[c]) for c in true_scores) < 12


@pytest.mark.parametrize("seed", range(5))
def test_independent_blocks_have_only_individual_ranks(seed):
    blocks = simulate_independent_blocks(5, TRAIT_COUNTS, 200, seed)
    divas = fit_quickly(blocks | simulate_blocks({}, {"N": 90}, 200, seed)[0])
    assert divas.ranks_ == {(name,): 5 for name in TRAIT_COUNTS}
    assert divas.blocks_["N"].filtered_rank == divas.blocks_["N"].final_rank == 0
    assert divas.shares()["N"] == divas.run_all_jackstraws("N") == {}


def test_fit_is_invariant_to_units_offsets_constant_traits_and_row_order(simulated_fit):
    blocks, _, divas = simulated_fit
    order = np.random.default_rng(1).permutation(100)
    transformed_blocks = {
        "A": torch.tensor(blocks["A"][order] * 1e-9),
        "B": np.hstack([blocks["B"][order] + 1e4, np.full((100, 400), 0.1)]),
        "C": pd.DataFrame(blocks["C"][order] * 1e12),
    }
    other_fit = DIVAS().fit(transformed_blocks)
    assert other_fit.ranks_ == divas.ranks_
    for names, scores in divas.scores_.items():
        assert compute_max_angle(other_fit.scores_[names], scores[order]) < 1e-4
    assert other_fit.blocks_["A"].noise == pytest.approx(1e-9, rel=0.1)


def test_fitted_attributes_match_dense_definitions(simulated_fit):
    blocks, true_scores, divas = simulated_fit
    collections = [names for names in divas.ranks_ if "B" in names]
    scores = np.hstack([divas.scores_[names] for names in collections])
    loadings = np.hstack([divas.loadings_[names]["B"] for names in collections])
    data = blocks["B"] - blocks["B"].mean(0)
    assert np.allclose(loadings.T, np.linalg.lstsq(scores, data)[0])
    components = np.array(
        [divas.scores_[names] @ divas.loadings_[names]["B"].T for names in collections]
    )
    squares = (components**2).sum((1, 2))
    assert np.allclose(list(divas.shares()["B"].values()), squares / squares.sum())
    assert np.allclose(
        list(divas.shares("signal")["B"].values()), squares / (components.sum(0) ** 2).sum()
    )

    estimated = np.linalg.svd(data)[0][:, :5]
    true = np.hstack([true_scores[names] for names in collections])
    for names, diagnostics in divas.diagnostics_.items():
        angles = diagnostics.scores["B"]
        for j, direction in enumerate(divas.scores_[names].T[..., None]):
            assert angles.observed[j] == pytest.approx(compute_max_angle(direction, estimated))
            assert angles.lower[j] <= compute_max_angle(direction, true) <= angles.upper[j]
        assert np.allclose(diagnostics.enc, 1 / (divas.scores_[names] ** 4).sum(0))
    squared = loadings[:, 0] ** 2
    ect = 100 * squared.sum() ** 2 / (squared**2).sum() / 150
    assert divas.diagnostics_[collections[0]].ect["B"][0] == pytest.approx(ect)
    assert np.all(np.diff(np.linalg.norm(blocks["C"].T @ divas.scores_["C",], axis=0)) < 0)


def test_dependent_scores_get_minimum_norm_loadings():
    data = torch.randn(20, 6, generator=torch.Generator().manual_seed(0)).double()
    score = torch.eye(20).double()[:, :1]
    blocks = [CenteredBlock(name, data, 6, (False, False)) for name in "ABC"]
    components = reconstruct_components(blocks, {(0, 1): score, (0, 2): score})
    assert torch.allclose(components[0, 1].loadings[0].abs()[:, 0], data[0].abs() / 2)


def test_null_ranks_reproduce_only_chance_overlap(simulated_fit):
    null_ranks = simulated_fit[2].chance_ranks(5)
    assert all(not ranks.any() for names, ranks in null_ranks.items() if len(names) > 1)
    assert (null_ranks["B",] == 5).all()
    high_rank_blocks = {
        b: simulate_blocks({b: 18}, {b: 60}, 40, ord(b), (2.5, 9))[0][b] for b in "AB"
    }
    divas = fit_quickly(high_rank_blocks, xi=0.5, noise={"A": 1, "B": 1})
    assert divas.ranks_["A", "B"] == pytest.approx(divas.chance_ranks(6)["A", "B"].mean(), abs=1.5)


def test_compare_detects_permuted_traits():
    blocks, _ = simulate_blocks({"AB": 2, "B": 1}, {"A": 200, "B": 90}, 200, 0)
    first = fit_quickly({name: block[:100] for name, block in blocks.items()})
    second = fit_quickly({"B": blocks["B"][100:], "A": blocks["A"][100:, ::-1]})
    agreement = first.compare(second)["A", "B"]
    assert agreement["B"].reproduced
    assert not agreement["A"].reproduced
    expected = compute_max_angle(first.loadings_["A", "B"]["B"], second.loadings_["B", "A"]["B"])
    assert agreement["B"].angles[-1] == pytest.approx(expected)


def test_principal_components_match_fit_of_original_block(simulated_fit):
    blocks, _, divas = simulated_fit
    left, values, _ = np.linalg.svd(blocks["C"] - blocks["C"].mean(0), full_matrices=False)
    other_fit = DIVAS().fit(blocks | {"C": (left * values)[:, :-1]}, rotated_from={"C": 300})
    assert other_fit.ranks_ == divas.ranks_
    assert other_fit.blocks_["C"].score_bound == pytest.approx(divas.blocks_["C"].score_bound, 1e-4)


def test_noiseless_blocks_fit_with_note():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(50, 3))
    blocks = {
        "A": scores[:, :2] @ rng.normal(size=(2, 30)),
        "B": scores[:, 1:] @ rng.normal(size=(2, 80)),
    }
    divas = fit_quickly(blocks)
    assert divas.ranks_ == {("A", "B"): 1, ("A",): 1, ("B",): 1}
    assert divas.notes_[0].startswith("A: has rank 2 of a possible 30, so it is treated as free")


def test_dependent_scores_are_noted(monkeypatch):
    score = torch.eye(20).double()[:, :1]
    monkeypatch.setattr(estimator, "find_scores", lambda _: {(0, 1): score, (0, 2): score})
    values = np.random.default_rng(0).normal(size=(3, 20, 6))
    (note,) = fit_quickly(dict(zip("ABC", values, strict=True))).notes_
    assert note.startswith("A: its scores are linearly dependent")


def test_random_inputs_give_finite_orthonormal_results():
    rng = np.random.default_rng(0)
    for _ in range(40):
        n, rank = rng.choice([3, 5, 20, 90]), rng.integers(1, 12)
        scores = rng.normal(size=(n, rank)) * 10 ** rng.uniform(-1, rng.uniform(0, 4), rank)
        blocks = {
            name: scores @ rng.normal(size=(rank, p)) + rng.normal(size=(n, p))
            for name, p in zip("ABC", rng.choice([1, 2, 7, 60, 500], 3), strict=True)
        }
        divas = DIVAS(n_bootstrap=20, center=rng.random() < 0.5).fit(blocks)
        for names, scores in divas.scores_.items():
            assert np.allclose(scores.T @ scores, np.eye(divas.ranks_[names]), atol=1e-6)
            assert np.isfinite(divas.diagnostics_[names].loadings[names[0]].upper).all()


VALID_BLOCK = np.random.default_rng(0).normal(size=(20, 8))


@pytest.mark.parametrize(
    ("second", "parameters", "message"),
    [
        (VALID_BLOCK.T, {}, "is one transposed"),
        (VALID_BLOCK[:, :0], {}, "'B' is empty"),
        (VALID_BLOCK[:, 0], {}, "subjects as rows"),
        (np.ones((20, 4)), {}, "all of its traits are constant"),
        (np.where(VALID_BLOCK[3, 2] == VALID_BLOCK, np.nan, VALID_BLOCK), {}, "row 3, column 2"),
        (pd.DataFrame(VALID_BLOCK).assign(site="Oslo"), {}, "non-numeric.*Oslo"),
        (pd.DataFrame(VALID_BLOCK)[::-1], {}, "different order"),
        (torch.zeros(1, 1).expand(30_000, 30_000), {}, "at most 20,000"),
        (VALID_BLOCK, {"n_permutations": 5}, "the minimum is 19"),
        (VALID_BLOCK, {"standardize": {"b": True}}, "standardize: 'b'"),
        (VALID_BLOCK, {"xi": 0.6}, "xi is 0.6"),
        (VALID_BLOCK, {"noise": {"b": 1}}, "one of the blocks"),
    ],
)
def test_invalid_input_raises_input_error(second, parameters, message):
    with pytest.raises(InputError, match=message):
        DIVAS(**parameters).fit({"A": pd.DataFrame(VALID_BLOCK), "B": second})


def test_docstring_example_passes():
    assert doctest.testmod(torchfos.divas.estimator) == (0, 4)
