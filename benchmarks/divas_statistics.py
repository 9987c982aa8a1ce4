"""Check DIVAS over many seeds: python benchmarks/divas_statistics.py [CHECK ...]

The checks are agreement (with the R package), ranks, nuisance, reproduction, jackstraw and
surfaces.
"""

import logging
import sys
from itertools import product
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import numpy as np
from helpers.divas_cases import (
    compute_max_angle,
    get_ranks,
    load_reference_case,
    load_reference_result,
    simulate_blocks,
    simulate_independent_blocks,
    simulate_nuisance_blocks,
)
from helpers.divas_surfaces import simulate_surface_blocks
from helpers.meshes import sphere

from torchfos import DIVAS

DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
RANKS = {"ABC": 2, "AB": 1, "BC": 2, "A": 1, "B": 1, "C": 2}
TRAIT_COUNTS = {"A": 80, "B": 150, "C": 300}


def check_agreement():
    """Print the largest differences from the R package, and the angles between score spaces."""
    for case in ("orth", "oblique", "toy", "covid"):
        blocks, parameters, _ = load_reference_case(DATA_DIRECTORY, case)
        summaries, scores = load_reference_result(DATA_DIRECTORY, case)
        divas = DIVAS(**parameters).fit(blocks)
        actual = [
            (b.initial_rank, b.filtered_rank, b.score_bound, b.loading_bound)
            for b in divas.blocks_.values()
        ]
        expected = [(b["initial_rank"], b["filtered_rank"], b["phi"], b["psi"]) for b in summaries]
        initial, filtered, *bounds = np.abs(np.subtract(actual, expected)).max(0)
        print(
            f"{case}: initial ranks {initial:g}, filtered {filtered:g}, bounds {max(bounds):.2f}°"
        )
        for names, result in divas.scores_.items():
            angle, rank = compute_max_angle(result, scores[names]), scores[names].shape[1]
            print(f"  {'+'.join(names):6} rank {result.shape[1]} against {rank}, {angle:.2f}°")


def check_ranks(seeds=200):
    recovered = sharing = components = 0
    for seed in range(seeds):
        divas = DIVAS(random_state=seed)
        blocks, true_scores = simulate_blocks(RANKS, TRAIT_COUNTS, 100, seed)
        recovered += divas.fit(blocks).ranks_ == get_ranks(true_scores)
        # Scores drawn for each block alone, and weak: wider bounds overlap more often by chance.
        independent_blocks = simulate_independent_blocks(5, TRAIT_COUNTS, 200, seed, (1, 6))
        sharing += any(len(names) > 1 for names in divas.fit(independent_blocks).ranks_)
        components += len(divas.fit(simulate_blocks({}, TRAIT_COUNTS, 100, seed)[0]).ranks_)
    print(f"planted ranks recovered: {recovered} of {seeds}")
    print(f"independent blocks that share anything: {sharing} of {seeds}")
    print(f"blocks of noise with a component: {components} of {len(TRAIT_COUNTS) * seeds}")


def check_nuisance(seeds=200):
    """Print error rates on independent blocks, and the recovery of one shared direction."""
    print("nuisance            called shared  called correlated  recovered")
    divas = DIVAS(n_bootstrap=20, n_permutations=19)
    for nuisance in ("none", "heavy tails, site"):
        rows = []
        for seed in range(seeds):
            blocks, covariates = simulate_nuisance_blocks(nuisance, seed)
            divas.set_params(random_state=seed).fit(blocks, covariates=covariates)
            is_shared = divas.compute_rank_p_values().get(("A", "B"), 1) <= 0.05
            is_correlated = divas.compute_correlations()["A", "B"].p_values[0] <= 0.05
            blocks, covariates = simulate_nuisance_blocks(nuisance, seed, shared_rank=1)
            divas.fit(blocks, covariates=covariates)
            rows.append((is_shared, is_correlated, divas.ranks_.get(("A", "B")) == 1))
        print(
            f"{nuisance:20}", "{:12}{:19}{:11}".format(*np.sum(rows, 0)), f"of {seeds}", flush=True
        )


def check_reproduction(seeds=20, n=50, rank=20, p=600):
    """Print how often independent blocks of high rank overlap, and pass each test."""
    print("subjects     overlap  called shared  called correlated  reproduced")
    for distribution in ("heavy tails", "skew", "normal"):
        rows = []
        for seed in range(seeds):
            rng, fits = np.random.default_rng(seed), []
            loadings = rng.normal(size=(2, rank, p)) / np.arange(1, rank + 1)[:, None] ** 0.5
            for _ in range(2):
                scales = (
                    np.sqrt(3 / rng.chisquare(3, (n, 1))) if distribution == "heavy tails" else 1
                )
                scores = rng.normal(size=(2, n, rank))
                scores = np.exp(scores) / 2 if distribution == "skew" else scores
                blocks = scales * (scores @ loadings + rng.normal(size=(2, n, p)))
                divas = DIVAS(n_bootstrap=20, n_permutations=19, xi=0.5, random_state=seed)
                fits.append(divas.fit(dict(zip("AB", blocks, strict=True))))
            p_value = fits[1].compute_rank_p_values().get(("A", "B"), 1)
            is_correlated = fits[1].compute_correlations()["A", "B"].p_values[0] <= 0.05
            agreements = fits[0].compare(fits[1]).get(("A", "B"), {}).values()
            is_reproduced = any(agreement.reproduced for agreement in agreements)
            rows.append(
                (("A", "B") in fits[1].ranks_, p_value <= 0.05, is_correlated, is_reproduced)
            )
        print(
            f"{distribution:11}",
            "{:8}{:15}{:19}{:12}".format(*np.sum(rows, 0)),
            f"of {seeds}",
            flush=True,
        )


def check_jackstraw():
    """Four fifths of the traits are null. `fixed` is the paper's test, on unchanged scores."""
    print("traits  tests  family-wise error  power  error with fixed scores")
    for p, seeds in ((30, 800), (45, 800), (3591, 150)):
        null_fraction, rows = int(0.8 * p), []
        for seed in range(seeds):
            ranks, traits = {"AB": 1, "A": 2}, {"A": p, "B": 100}
            blocks, _ = simulate_blocks(ranks, traits, 375, seed, (1.5, 3), null_fraction=0.8)
            divas = DIVAS(random_state=seed, n_bootstrap=20, n_permutations=19).fit(blocks)
            tests = divas.run_all_jackstraws("A")
            with mock.compute_bump(
                "torchfos.divas.jackstraw._compute_self_influence", return_value=0
            ):
                fixed = divas.run_all_jackstraws("A")
            rows += [
                (
                    actual[:null_fraction].any(),
                    actual[null_fraction:].mean(),
                    fixed[key].significant[:null_fraction].any(),
                )
                for key, test in tests.items()
                for actual in [test.significant]
            ]
        error, power, fixed_error = np.mean(rows, axis=0)
        print(f"{p:6}{len(rows):7}{error:19.3f}{power:7.2f}{fixed_error:25.3f}", flush=True)


def check_surfaces(seeds=100):
    """Shape and thickness with smooth noise, and a table. Null vertices lie far from the patch."""
    print("width  smooth  found alone  independent blocks that share  family-wise error")
    is_null = sphere(300).vertices.numpy()[:, 1] < 0
    for width, smooth in product((0.15, 0.5), (["shape", "thickness"], [])):
        rows = []
        for seed in range(seeds if smooth else seeds // 5):
            scores = np.random.default_rng((seed, 1)).normal(size=(3, 100))
            fits = []
            for block_scores in (scores[[0, 0, 0]], scores):
                _, shapes, thickness, table = simulate_surface_blocks(
                    block_scores, seed, width=width
                )
                blocks = {"shape": shapes.reshape(100, -1), "thickness": thickness, "table": table}
                fits.append(DIVAS(smooth=smooth, n_bootstrap=40, random_state=seed).fit(blocks))
            shared = [{c: r for c, r in fit.ranks_.items() if len(c) > 1} for fit in fits]
            names = tuple(blocks)
            result = names in shared[0]
            error = result and fits[0].jackstraw(names, "thickness").significant[is_null].any()
            rows.append((shared[0] == {names: 1}, bool(shared[1]), error))
        counts = (f"{count} of {len(rows)}" for count in np.sum(rows, 0))
        print(f"{width:5}{bool(smooth)!s:>8}", "{:>12}{:>31}{:>19}".format(*counts), flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    checks = {
        check.__name__.removeprefix("check_"): check
        for check in (
            check_agreement,
            check_ranks,
            check_nuisance,
            check_reproduction,
            check_jackstraw,
            check_surfaces,
        )
    }
    for name in sys.argv[1:] or checks:
        checks[name]()
