import numpy as np
import pytest
import scipy.stats
import torch
from helpers.studies import get_input_error_message
from helpers.vertex_maps import PATCH, SPHERE, UNIT, draw_noise

from torchfos.stats.covariates import Covariates
from torchfos.stats.design import Design
from torchfos.stats.glm import GlmBlock, fit_vertex_tests
from torchfos.stats.glm_design import Factor, build_factor, build_glm_design, check_covariate_rank
from torchfos.stats.options import InferenceOptions


def make_class_factor(labels):
    return build_factor("class", labels, is_categorical=True)


def run_test(values, factors, design=None, **options):
    glm_design = build_glm_design(factors, design or Design(), len(values))
    block = GlmBlock("map", torch.from_numpy(values), glm_design)
    options = InferenceOptions(**{"permutation_count": 99} | options)
    return fit_vertex_tests([block], SPHERE, options)["map"]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=2e-5)


def test_numeric_term_matches_least_squares_and_hc2():
    rng = np.random.default_rng(0)
    age, sex = rng.uniform(20, 80, 40), rng.integers(2, size=40)
    values = draw_noise(rng, 40) + 0.03 * age[:, None] * PATCH
    test = run_test(values, [Factor("age", age)], Design(covariates=Covariates({}, {"sex": sex})))
    matrix = np.column_stack([age, sex, np.ones(40)])
    inverse = np.linalg.pinv(matrix)
    slopes, residuals = inverse[0] @ values, values - matrix @ inverse @ values
    variances = (inverse[0] @ inverse[0]) * np.square(residuals).sum(0) / 37
    sandwich = inverse[0] ** 2 / (1 - np.diag(matrix @ inverse)) @ np.square(residuals)
    assert_close(test.effect, slopes)
    assert_close(test.statistic, slopes / np.sqrt(variances))
    assert_close(test.robust_statistic, slopes / np.sqrt(sandwich))


def test_two_classes_give_student_and_welch_statistics():
    labels = np.arange(30) < 8
    values = draw_noise(np.random.default_rng(0), 30) * (1 + 3 * labels[:, None])
    test = run_test(values, [make_class_factor(labels)])
    welch = scipy.stats.ttest_ind(values[labels], values[~labels], equal_var=False)
    assert_close(test.statistic, scipy.stats.ttest_ind(values[labels], values[~labels]).statistic)
    assert_close(test.robust_statistic, welch.statistic)
    interval = welch.confidence_interval()
    np.testing.assert_allclose(test.margins[0], (interval.high - interval.low) / 2, rtol=0.08)


def test_three_classes_give_anova_and_brown_forsythe_statistics():
    labels = np.repeat([0, 1, 2], [6, 10, 14])
    values = draw_noise(np.random.default_rng(0), 30) * (1 + labels[:, None])
    test = run_test(values, [make_class_factor(labels)])
    samples = [values[labels == label] for label in range(3)]
    between = sum(len(sample) * (sample.mean(0) - values.mean(0)) ** 2 for sample in samples)
    within = sum((1 - len(sample) / 30) * sample.var(0, ddof=1) for sample in samples)
    assert_close(test.statistic, scipy.stats.f_oneway(*samples).statistic)
    assert_close(test.robust_statistic, between / within)
    assert_close(test.effect, np.ptp([sample.mean(0) for sample in samples], axis=0))


def test_vectors_give_hotelling_statistic():
    labels, rng = np.arange(24) < 10, np.random.default_rng(0)
    values = rng.normal(size=(24, 160, 3)) @ rng.normal(size=(3, 3))
    test, first, second = run_test(values, [make_class_factor(labels)]), values[:10], values[10:]
    residuals = np.concatenate([first - first.mean(0), second - second.mean(0)])
    precisions = np.linalg.inv(np.einsum("nsi,nsj->sij", residuals, residuals) / 22)
    differences = first.mean(0) - second.mean(0)
    squares = np.einsum("si,sij,sj->s", differences, precisions, differences) * 10 * 14 / 24
    assert_close(test.coefficients[0], differences)
    assert_close(test.statistic, np.sqrt(squares))


def test_label_that_changes_within_subjects_gives_paired_test():
    rng, subjects, labels = np.random.default_rng(0), np.arange(40) // 2, np.arange(40) % 2
    values = 5 * draw_noise(rng, 20)[subjects] + draw_noise(rng, 40) + 3 * labels[:, None] * PATCH
    test = run_test(values, [make_class_factor(labels)], Design(subjects))
    expected = scipy.stats.ttest_rel(values[1::2], values[::2])
    assert_close(test.statistic, expected.statistic)
    assert_close(test.effect + test.margins[0], expected.confidence_interval().high)
    assert (test.p_value[PATCH > 0.5] < 0.05).all()


def test_interaction_with_visit_compares_changes():
    rng, subjects, visits = np.random.default_rng(0), np.arange(60) // 3, np.arange(60) % 3
    values = 3 * draw_noise(rng, 20)[subjects] + draw_noise(rng, 60)
    factors = [make_class_factor(subjects < 8), Factor("visit", visits * 1.0)]
    test, slopes = run_test(values, factors, Design(subjects)), (values[2::3] - values[::3]) / 2
    assert_close(test.effect, slopes[:8].mean(0) - slopes[8:].mean(0))
    expected = scipy.stats.ttest_ind(slopes[:8], slopes[8:])
    assert_close(test.statistic, expected.statistic)


def test_repeated_scans_count_as_one_subject():
    subjects, labels = np.r_[np.arange(20), np.arange(8)], np.arange(20) < 8
    values = draw_noise(np.random.default_rng(0), 20) + 4 * labels[:, None] * PATCH
    test = run_test(values[subjects], [make_class_factor(labels[subjects])], Design(subjects))
    assert_close(test.statistic, run_test(values, [make_class_factor(labels)]).statistic)
    assert test.p_value.min() < 0.05


def test_mean_is_tested_without_factors():
    values = draw_noise(np.random.default_rng(0), 20) + 2 * PATCH
    test = run_test(values, [])
    assert_close(test.statistic, scipy.stats.ttest_1samp(values, 0).statistic)
    assert test.p_value[80] < 0.05


def test_family_wise_error_holds_over_blocks_with_unequal_variances():
    labels, rejections = np.arange(50) < 10, 0
    design = build_glm_design([make_class_factor(labels)], Design(), 50)
    for seed in range(60):
        rng = np.random.default_rng(seed)
        maps = [draw_noise(rng, 50) * (1 + 2 * labels[:, None]) for _ in range(4)]
        blocks = [GlmBlock(str(i), torch.from_numpy(x), design) for i, x in enumerate(maps)]
        tests = fit_vertex_tests(blocks, SPHERE, InferenceOptions(permutation_count=39))
        rejections += any(test.p_value.min() <= 0.05 for test in tests.values())
    assert rejections <= 7


def test_tfce_finds_broad_weak_effect_that_maximum_statistic_misses():
    labels, detections = np.arange(60) < 30, {"tfce": 0, "max": 0}
    for seed in range(10):
        values = np.random.default_rng(seed).normal(size=(60, 160))
        values += 0.3 * labels[:, None] * (UNIT[:, 0] > -0.3)
        for correction in detections:
            test = run_test(values, [make_class_factor(labels)], correction=correction)
            detections[correction] += (test.p_value < 0.05).sum() >= 10
    assert detections["tfce"] >= 8
    assert detections["max"] == 0


@pytest.mark.parametrize("correction", ["tfce", "max", "cluster"])
def test_each_correction_localizes_a_strong_effect(correction):
    labels = np.arange(40) < 20
    values = draw_noise(np.random.default_rng(0), 40) + 3 * labels[:, None] * (PATCH > 0.3)
    test = run_test(values, [make_class_factor(labels)], correction=correction)
    for p_values in (test.p_value, test.q_value):
        assert (p_values[PATCH > 0.3] < 0.05).all()
        assert (p_values[PATCH <= 0.3] < 0.05).mean() < 0.04


def test_missing_constant_and_explained_vertices_are_not_significant():
    labels, sites = np.arange(40) < 20, np.arange(40) % 3
    values = draw_noise(np.random.default_rng(0), 40)
    values[3, 0], values[:, 1], values[:, 2] = np.nan, 2.5, 0.1 * sites
    test = run_test(values, [make_class_factor(labels)], Design(sites=sites))
    assert np.isnan([test.statistic[:2], test.p_value[:2], test.q_value[:2]]).all()
    assert (test.statistic[2], test.p_value[2]) == (0, 1)


def test_dependent_columns_are_named():
    rng = np.random.default_rng(0)
    age, education, site = rng.normal(60, 9, 30), rng.normal(12, 3, 30), np.arange(30) % 3
    numeric = {"age": age, "education": education, "birth_year": 2020 - age}
    design = Design(covariates=Covariates(numeric, {"site": site}))
    message = get_input_error_message(check_covariate_rank, [], design)
    assert "'birth_year' is determined by 'age', so" in message
    message = get_input_error_message(build_glm_design, [make_class_factor(site == 1)], design, 30)
    assert "'class' is determined by 'site', so" in message


@pytest.mark.parametrize(
    ("labels", "expected"),
    [([0] * 9, "same value"), ([0] * 8 + [1], "one subject alone"), (range(30), "29 coefficients")],
)
def test_untestable_term_is_rejected(labels, expected):
    factors = [make_class_factor(labels)]
    assert expected in get_input_error_message(build_glm_design, factors, Design(), len(labels))
