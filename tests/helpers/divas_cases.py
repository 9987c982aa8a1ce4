"""Blocks with known scores, for the tests and benchmarks of DIVAS."""

import json
import runpy

import numpy as np
from scipy.linalg import subspace_angles


def simulate_blocks(ranks, trait_counts, n, seed, strength=(3, 6), null_fraction=0.0):
    """Return blocks of unit noise plus orthogonal scores, and those scores by collection.

    `ranks` is keyed by strings of one-letter block names, `trait_counts` by name. Singular values
    span `strength` times the largest of the noise. The first `null_fraction` of traits is noise.
    """
    rng = np.random.default_rng(seed)
    frame = rng.normal(size=(n, sum(ranks.values())))
    frame = np.linalg.qr(frame - frame.mean(0)).Q
    columns = np.split(frame, np.cumsum(list(ranks.values()))[:-1], axis=1) if ranks else []
    true_scores = {tuple(names): scores for names, scores in zip(ranks, columns, strict=True)}
    blocks = {}
    for name, p in trait_counts.items():
        scores = np.hstack([frame[:, :0], *(s for c, s in true_scores.items() if name in c)])
        values = rng.permutation(np.geomspace(*strength, scores.shape[1])) * (p**0.5 + n**0.5)
        null_count = int(null_fraction * p)
        loadings = np.linalg.qr(rng.normal(size=(p - null_count, scores.shape[1]))).Q
        blocks[name] = rng.normal(size=(n, p))
        blocks[name][:, null_count:] += (scores * values) @ loadings.T
    return blocks, true_scores


def simulate_independent_blocks(rank, trait_counts, n, seed, strength=(3, 6)):
    """Return blocks whose scores are sampled independently, each of the same `rank`."""
    return {
        name: simulate_blocks({name: rank}, {name: p}, n, (seed, index), strength)[0][name]
        for index, (name, p) in enumerate(trait_counts.items())
    }


def simulate_nuisance_blocks(nuisance, seed, shared_rank=0, n=120, trait_counts=(200, 60)):
    """Return blocks A and B with three individual scores each, and each subject's site.

    The `nuisance` affects the same subjects in both blocks: a site offset, heavy tails, noisy
    subjects, a row of zeros or rows of -999. The scores may also be skewed.
    """
    rng, sites, blocks = np.random.default_rng(seed), np.arange(n) % 3, {}
    shared_scores = rng.normal(size=(n, shared_rank))
    scales = np.sqrt(3 / rng.chisquare(3, (n, 1))) if "heavy tails" in nuisance else 1
    for name, p in zip("AB", trait_counts, strict=True):
        scores, noise = rng.normal(size=(n, 3)), rng.normal(size=(n, p))
        scores = np.hstack([shared_scores, np.exp(scores) / 2 if "skew" in nuisance else scores])
        noise[:5] *= 3 if "noisy" in nuisance else 1
        block = 10 + scales * (scores @ rng.normal(0, 0.5, (scores.shape[1], p)) + noise)
        block += rng.normal(size=(3, p))[sites] * ("site" in nuisance)
        if "zeros" in nuisance:
            block[3] = 0
        if "-999" in nuisance:
            block[3:8] = -999
        blocks[name] = block
    return blocks, {"site": sites.astype(str)} if "site" in nuisance else None


def get_ranks(scores):
    return {names: matrix.shape[1] for names, matrix in scores.items()}


def compute_max_angle(first, second):
    """Return the largest principal angle between two column spaces, in degrees."""
    return np.degrees(subspace_angles(first, second).max())


def load_reference_case(data_directory, name):
    """Return the blocks ('0', '1', ...), the parameters and any true ranks of a reference case."""
    directory = data_directory / "divas-reference"
    if name == "covid":
        with np.load(directory / "covid_input.npz") as archive:
            matrices = [archive[key] for key in ("proteomics", "metabolomics", "sc_protein")]
        true_scores, parameters = {}, {}
    else:
        matrices, true_scores, options = runpy.run_path(directory / "make_cases.py")["make"](name)
        parameters = {"center": False, "xi": options["xi"]}
    blocks = {str(index): matrix.T for index, matrix in enumerate(matrices)}
    parameters |= {"robust": False, "standardize": False}  # The R package has neither.
    return blocks, parameters, {tuple(map(str, c)): r for c, r in get_ranks(true_scores).items()}


def load_reference_result(data_directory, name):
    """Return the R package's summary of each block, and its scores by collection."""
    directory = data_directory / "divas-reference"
    summary = json.loads((directory / f"{name}_R.json").read_text())
    with np.load(directory / f"{name}_R.npz") as archive:
        scores = {tuple(names): archive[f"scores_{names}"] for names in summary["ranks"]}
    return summary["blocks"], scores
