"""Error rates and power under confounded designs: `python benchmarks/designs.py`.

Each design is simulated without an effect, and with one on a patch. The oracle fits the same
classifier to the same planted cohorts, but knows the design: it averages each person's scans,
divides by the true noise scale, has the true confounder as its only covariate, and gets only the
informative map. `--coverage` instead compares the AUC's interval with the final model's AUC on
4,000 new subjects.

A test rejects at p <= 0.05, which is its exact level with 39 permutations. With fewer than 19, the
permutations of all cohorts of a row are pooled into one null distribution. That estimates FQDA's
rates at a fraction of the cost: `--kind fqda --permutations 4`.
"""

import argparse
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.spatial import ConvexHull

from torchfos.estimators.analysis import analyze_blocks
from torchfos.estimators.blocks.map_block import MapBlock
from torchfos.estimators.options import ClassifierOptions
from torchfos.mesh.spectrum import compute_spectrum
from torchfos.mesh.surface import Surface
from torchfos.stats.covariates import Covariates
from torchfos.stats.design import Design
from torchfos.stats.glm import GlmBlock, fit_vertex_tests
from torchfos.stats.glm_design import Factor, build_glm_design
from torchfos.stats.metrics import compute_aucs
from torchfos.stats.options import InferenceOptions, ValidationOptions
from torchfos.stats.outcome import BinaryOutcome

POINTS = np.random.default_rng(0).normal(size=(150, 3))
POINTS /= np.linalg.norm(POINTS, axis=1, keepdims=True)
SPHERE = Surface(POINTS, ConvexHull(POINTS).simplices)
MODES = compute_spectrum(SPHERE, 36)[1].numpy()
PATCH = np.exp(-np.square(POINTS - POINTS[0]).sum(1) / 0.3)
ALPHA = 0.05
PERSON_COUNT = 80
ROWS = np.arange(PERSON_COUNT)


class LinearCovariates(Covariates):
    knots = property(lambda self: {})


@dataclass
class Truth:
    """A design, with a value per person. `people` has the person of each scan."""

    labels: np.ndarray
    design: Design = field(default_factory=Design)
    confounder: np.ndarray | None = None
    scales: np.ndarray = field(default_factory=lambda: np.ones(PERSON_COUNT))
    people: np.ndarray = field(default_factory=ROWS.copy)
    map_count: int = 1


def simulate_noise(rng, row_count):
    """Return smooth variation between subjects, and white noise."""
    smooth = rng.normal(size=(row_count, len(MODES))) / np.arange(1, len(MODES) + 1) ** 0.5 @ MODES
    return smooth + rng.normal(0, 0.5, smooth.shape)


def simulate_older_patients(rng):
    ages = rng.normal(size=PERSON_COUNT) + 1.5 * (labels := ROWS < 40)
    return Truth(labels, Design(covariates=Covariates({"age": ages})), ages)


def simulate_curved_age(rng):
    """Equal mean ages with unequal spread; the maps change only above the mean."""
    ages = rng.normal(0, np.where(labels := ROWS < 40, 0.6, 1.4))
    design = Design(covariates=Covariates({"age": ages}))
    return Truth(labels, design, np.logaddexp(0, 3 * ages) / 1.5)


def simulate_sites(rng):
    """Two sites that differ in mean, variance and their fraction of patients."""
    labels = rng.random(PERSON_COUNT) < 0.25 + 0.5 * (sites := ROWS % 2)
    design = Design(covariates=Covariates({}, {"site": sites}))
    return Truth(labels, design, 2.0 * sites, 0.8 + 0.5 * sites)


def simulate_small_sites(rng):
    """Two sites of 34 and three of 4, each left out in turn."""
    return Truth(ROWS % 2 == 0, Design(sites=np.repeat(np.arange(5), [34, 34, 4, 4, 4])))


def simulate_scan_counts(rng):
    """Patients have two or three scans, and controls one."""
    people = ROWS.repeat(np.where(labels := ROWS < 40, rng.integers(2, 4, PERSON_COUNT), 1))
    return Truth(labels, Design(people), people=people)


def simulate_unequal_variances(rng):
    """20 patients vary 1.5 times as much as 60 controls. That is a real effect for FQDA."""
    return Truth(ROWS < 20, scales=np.where(ROWS < 20, 1.35, 0.9))


SIMULATORS = {
    "older-patients": simulate_older_patients,
    "curved-age": simulate_curved_age,
    "sites": simulate_sites,
    "small-sites": simulate_small_sites,
    "scan-counts": simulate_scan_counts,
    "variances": simulate_unequal_variances,
    "three-maps": lambda rng: Truth(ROWS < 40, map_count=3),
}


def simulate_maps(rng, truth, effect):
    """Return each map's (scans, s) values, and the oracle's (people, s) values."""
    signal = effect * truth.labels[:, None] * PATCH
    offsets = 0 * signal
    if truth.confounder is not None:
        offsets = 0.5 * truth.confounder[:, None] * simulate_noise(rng, 1)
    maps = []
    for index in range(truth.map_count):
        values = truth.scales[:, None] * simulate_noise(rng, PERSON_COUNT) + offsets
        values += signal * (index == 0)
        maps.append(values[truth.people] + 0.2 * simulate_noise(rng, len(truth.people)))
    means = np.stack([maps[0][truth.people == person].mean(0) for person in ROWS])
    return maps, (means - offsets) / truth.scales[:, None]


def analyze_maps(maps, labels, design, kind, validation):
    blocks = {f"map {index}": MapBlock(SPHERE, values) for index, values in enumerate(maps)}
    return analyze_blocks(
        blocks, BinaryOutcome(labels), design, ClassifierOptions(kind), validation
    )


def measure_cohort(maps, labels, design, options, seed):
    """Return the AUC, whether its interval covers 0.5, the test, and the maps' least p-value."""
    validation = ValidationOptions(5, 1, options.permutations, 0, seed)
    result = analyze_maps(maps, labels, design, options.kind, validation)
    map_p_value = np.nan
    if options.kind == "flda":  # The tests at each vertex do not depend on the classifier.
        glm_design = build_glm_design([Factor("label", 1.0 * labels)], design, len(labels))
        blocks = [GlmBlock(str(i), torch.from_numpy(x), glm_design) for i, x in enumerate(maps)]
        inference = InferenceOptions(permutation_count=options.permutations, seed=seed)
        tests = fit_vertex_tests(blocks, SPHERE, inference).values()
        map_p_value = min(test.p_value.min() for test in tests)
    low, high = result.metrics.auc_interval
    return result.metrics.auc, low <= 0.5 <= high, result.permutation_test, map_p_value


def iterate_measurements(name, options, seed):
    """Yield the measurements of one design's null cohort, its planted cohort and the oracle."""
    truth = SIMULATORS[name](rng := np.random.default_rng(seed))
    arguments = truth.labels[truth.people], truth.design, options, seed
    yield measure_cohort(simulate_maps(rng, truth, 0)[0], *arguments)
    if seed < options.planted_cohorts:
        maps, oracle_map = simulate_maps(rng, truth, options.effect)
        yield measure_cohort(maps, *arguments)
        columns = {} if truth.confounder is None else {"confounder": truth.confounder}
        design = Design(covariates=LinearCovariates(columns))
        yield measure_cohort([oracle_map], truth.labels, design, options, seed)


def summarize_measurements(measurements):
    """Return the mean AUC, the coverage of 0.5, and the model's and the maps' rejection rates."""
    if not measurements:
        return [np.nan] * 4
    aucs, covers, tests, map_p_values = zip(*measurements, strict=True)
    p_values = np.array([test.p_value if test else np.nan for test in tests])
    if tests[0] and len(tests[0].null) < 1 / ALPHA - 1:
        null = np.concatenate([test.null for test in tests])
        p_values = np.array([(null >= test.observed).mean() for test in tests])
    rates = np.heaviside(ALPHA + 1e-6 - np.array([p_values, map_p_values]), 1).mean(1)
    return np.mean(aucs), np.mean(covers), *rates


def format_row(name, cohorts):
    """Return a table row for `cohorts`, each a list from `iterate_measurements`."""
    null, planted, oracle = (
        summarize_measurements([cohort[index] for cohort in cohorts if index < len(cohort)])
        for index in range(3)
    )
    return (
        f"| {name} | {null[0]:.3f} | {null[1]:.1%} | {null[2]:.1%} | {null[3]:.1%} "
        f"| {planted[0]:.2f} ({oracle[0]:.2f}) | {planted[2]:.0%} ({oracle[2]:.0%}) "
        f"| {planted[3]:.0%} ({oracle[3]:.0%}) |"
    )


def measure_coverage(options):
    print("effect  true AUC  nested AUC  interval covers  mean width")
    for effect in (0.3, 0.6, 1.0, 1.6):
        rows = []
        for seed in range(options.cohorts):
            rng, cohorts = np.random.default_rng(seed), []
            for count in (PERSON_COUNT, 4000):
                noise, labels = simulate_noise(rng, count), rng.permutation(count) < 0.4 * count
                cohorts.append((noise + effect * labels[:, None] * PATCH, labels))
            (maps, labels), (new_maps, new_labels) = cohorts
            validation = ValidationOptions(5, 2, 0, 0, seed)
            result = analyze_maps([maps], labels, None, options.kind, validation)
            scores = result.fit.decision_function.compute_scores({"map 0": new_maps})
            true_auc = compute_aucs(scores.numpy(), new_labels)
            low, high = result.metrics.auc_interval
            rows.append([true_auc, result.metrics.auc, low <= true_auc <= high, high - low])
        true_auc, nested, covered, width = np.mean(rows, 0)
        print(f"{effect:6.1f}{true_auc:10.3f}{nested:12.3f}{covered:17.1%}{width:12.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", choices=SIMULATORS)
    parser.add_argument("--cohorts", type=int, default=200)
    parser.add_argument("--planted-cohorts", type=int, default=200)
    parser.add_argument("--effect", type=float, default=1.0)
    parser.add_argument("--permutations", type=int, default=39)
    parser.add_argument("--kind", choices=["flda", "fqda"], default="flda")
    parser.add_argument("--coverage", action="store_true")
    options = parser.parse_args()
    if options.coverage:
        measure_coverage(options)
        return
    print(
        "design, null: AUC, covers 0.5, p <= 0.05, any vertex; planted (oracle): AUC, both powers"
    )
    for name in options.designs or SIMULATORS:
        seeds = range(options.cohorts)
        cohorts = [list(iterate_measurements(name, options, seed)) for seed in seeds]
        print(format_row(name, cohorts), flush=True)


if __name__ == "__main__":
    main()
