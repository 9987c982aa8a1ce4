"""Table 2 of Lila et al. 2024 for any study: eight classifiers on four representations."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import t as student_t
from threadpoolctl import threadpool_limits

from torchfos.base.chunking import iterate_chunks
from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list
from torchfos.base.parallel import get_thread_count, parallel_map
from torchfos.base.progress import report_progress
from torchfos.cohort.cohort import Cohort
from torchfos.config.loader import StudySource
from torchfos.config.settings import ModelSettings, Settings
from torchfos.config.study import StudyConfig
from torchfos.estimators.blocks.map_block import MapBlock
from torchfos.evaluation.baselines import METHODS, select_best_candidate
from torchfos.evaluation.figures import draw_comparison
from torchfos.evaluation.representations import (
    REPRESENTATIONS,
    ComparedShapes,
    ShapeChanges,
    iterate_representations,
)
from torchfos.evaluation.split_features import Predictor, SplitFeatures
from torchfos.evaluation.splits import Split, plan_splits
from torchfos.execution.resources import use_execution_context
from torchfos.io.files import FilePath
from torchfos.io.tables.table import write_table
from torchfos.report.figures import encode_figure
from torchfos.stats.design import Design
from torchfos.stats.metrics import ScoredSets, estimate_pairwise_aucs
from torchfos.stats.outcome import BinaryOutcome, ClassOutcome, ContinuousOutcome, Outcome
from torchfos.store import layout
from torchfos.store.run_directory import RunDirectory
from torchfos.workflows.blocks import SHAPE, SHAPE_SLOPE, build_blocks, build_design
from torchfos.workflows.check import build_overrides, check_cohort, check_study, parse_study
from torchfos.workflows.longitudinal import RegisteredPeople, align_visits
from torchfos.workflows.prepare import AnalysisInput, prepare_analysis

MAX_SPLIT_COUNT = 1000

_MAX_CONCURRENT_ELEMENTS = 2**29  # Summed over the splits that are processed in parallel.

type SplitScores = list[np.ndarray]
"""The scores of each split's test set: (m, pairs of classes), or (m,) for a target."""


def compare(
    source: StudySource | StudyConfig | Cohort,
    *,
    splits: int = 20,
    methods: Iterable[str] | str | None = None,
    representations: Iterable[str] | str | None = None,
    positive: Any = None,
    negative: Any = None,
    output: FilePath | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Test several classifiers and representations on the same splits of the subjects.

    Parameters
    ----------
    source : path, dict or Cohort
    splits : int
        The number of splits into 50% for training, 20% for tuning and 30% for testing.
    methods : names, optional
        A subset of FLDA, FPCA+LDA, lasso, ridge, FQDA, forest, SVM and network; by default all.
        More than two classes are fitted pair by pair. A target has the regressors, without FQDA.
    representations : names, optional
        A subset of maps, coordinates, spectrum and momenta; by default all that are available.
        The last three are combined with any maps.
    positive, negative, output, **settings
        As for `fit`. The results are added to the run directory, if there is one.

    Returns
    -------
    DataFrame
        For each `representation` and `method`, the mean test `auc` with its 95% interval
        (`auc_low`, `auc_high`), and likewise its `gain` over the first method. A target has
        `r2` and `mae` in place of `auc`, and the gain is in R².
    """
    if not isinstance(splits, int | np.integer) or not 1 <= splits <= MAX_SPLIT_COUNT:
        raise InputError(f"splits: must be an integer from 1 to {MAX_SPLIT_COUNT}, not {splits!r}")
    has_default_methods = methods is None
    methods = _parse_names("methods", methods, list(METHODS))
    representations = _parse_names("representations", representations, REPRESENTATIONS)
    with use_execution_context():
        if isinstance(source, Cohort):
            study = check_cohort(source, positive, negative, output, settings)
        else:
            overrides = build_overrides(positive, negative, output, settings)
            study = check_study(parse_study(source, "fit", overrides), "fit")
        if study.cohort.target is not None and "FQDA" in methods:
            if not has_default_methods:
                raise InputError("methods: FQDA needs classes, but the outcome is a `target`")
            methods.remove("FQDA")
        with prepare_analysis(study) as data:
            table, split_table = _compare_methods(data, splits, methods, representations)
            if data.run:
                _write_comparison(data.run, table, split_table)
    return table


def _compare_methods(
    data: AnalysisInput, split_count: int, methods: list[str], representations: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the summary table, and the table of each split's AUC or R²."""
    registered, outcome, seed = data.registered, data.outcome, data.settings.seed
    design = build_design(registered.metadata)
    splits = plan_splits(outcome, design, split_count, seed)
    # The comparison is that of Lila et al., with every epsilon tuned.
    settings = Settings(keep_size=False, model=ModelSettings(shape_metric="paper"))
    blocks = build_blocks(registered, settings)
    maps = {name: block for name, block in blocks.items() if isinstance(block, MapBlock)}
    shapes, cache_directory = None, data.run.path / layout.SPECTRA_DIRECTORY if data.run else None
    if registered.shapes:
        vertices, ids = registered.shapes.compute_aligned_vertices(), registered.metadata.ids
        slopes = None
        if isinstance(registered, RegisteredPeople) and SHAPE_SLOPE in blocks:
            scans, contrasts = align_visits(registered.scans), registered.people.contrasts
            changes = contrasts.summarize_values(scans)[1]
            slopes = ShapeChanges(
                blocks[SHAPE_SLOPE], changes, scans, registered.scans.ids, contrasts
            )
        shapes = ComparedShapes(
            registered.template, blocks[SHAPE], vertices, ids, cache_directory, slopes
        )
    scores = {
        title: compute_test_scores(predictors, outcome, design, splits, methods, seed, title)
        for title, predictors in iterate_representations(representations, maps, shapes)
    }
    table, split_table = _build_tables(scores, outcome, design, splits)
    table["splits"], table["subjects"] = len(splits), len(outcome)
    table["outcome"] = str(data.definition)
    if len(classes := data.definition.classes) == 2:
        table["positive"], table["negative"] = classes[::-1]
    return table, split_table


def compute_test_scores(
    predictors: Sequence[Predictor],
    outcome: Outcome,
    design: Design,
    splits: Sequence[Split],
    methods: Sequence[str],
    seed: int,
    title: str,
) -> dict[str, SplitScores]:
    """Tune each of `methods` on each split, and return its scores of the test sets."""
    task, total, counter = f"Comparing: {title}", len(splits), itertools.count(1)
    scores = {method: [np.empty(0)] * len(splits) for method in methods}
    seeds = np.random.SeedSequence(seed).generate_state(len(splits)).tolist()

    def score_split(index: int) -> None:
        columns: dict[str, list[np.ndarray]] = {method: [] for method in methods}
        for problem, split in _iterate_problems(outcome, splits[index]):
            features = SplitFeatures(predictors, problem, design, split, seeds[index])
            for method in methods:
                rows = split.validation
                scorer = select_best_candidate(method, features, rows, problem.values[rows])
                columns[method].append(scorer(split.test))
        for method, values in columns.items():
            is_target = isinstance(outcome, ContinuousOutcome)
            scores[method][index] = values[0] if is_target else np.column_stack(values)
        report_progress(task, next(counter), total)

    report_progress(task, 0, total)
    element_count = len(outcome) * sum(predictor.column_count for predictor in predictors)
    for batch in iterate_chunks(len(splits), element_count, _MAX_CONCURRENT_ELEMENTS):
        indices = range(len(splits))[batch]
        with threadpool_limits(max(1, get_thread_count() // len(indices))), _propagate_interrupt():
            parallel_map(score_split, indices)
    return scores


def _iterate_problems(
    outcome: Outcome, split: Split
) -> Iterator[tuple[BinaryOutcome | ContinuousOutcome, Split]]:
    """Yield a target with `split`, or each pair of classes with its rows and all test rows."""
    if not isinstance(outcome, ClassOutcome):
        yield ContinuousOutcome(outcome.values), split
        return
    for pair in outcome.pairs:
        train, validation = (
            rows[np.isin(outcome.strata[rows], pair)] for rows in (split.train, split.validation)
        )
        yield BinaryOutcome(outcome.strata == pair[1]), Split(train, validation, split.test)


@contextmanager
def _propagate_interrupt() -> Iterator[None]:
    """Undo scikit-learn's conversion of Ctrl-C into a warning while it trains a network."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Training interrupted by user")
        try:
            yield
        except UserWarning as warning:
            if isinstance(warning.__context__, KeyboardInterrupt):
                raise warning.__context__ from None
            raise


def describe_comparison(table: pd.DataFrame) -> str:
    """Format a table from `compare` as text, with one row per method."""
    metric, separator = ("r2", " to ") if "r2" in table else ("auc", "-")
    estimates = table[[metric, f"{metric}_low", f"{metric}_high"]].to_numpy()
    cells = table.assign(
        text=[f"{value:.3f} ({low:.2f}{separator}{high:.2f})" for value, low, high in estimates]
    )
    grid = cells.pivot_table("text", "method", "representation", aggfunc="first", sort=False)
    grid = grid.rename_axis(index=None, columns=None)
    return f"{_format_heading(table)}\n{grid.to_string(col_space=19)}"


def _format_heading(table: pd.DataFrame) -> str:
    row = table.iloc[0]
    splits_text = f"mean of {row.splits} splits" if row.splits > 1 else "one split"
    metric = "R²" if "r2" in table else "AUC" if "positive" in table else "mean pairwise AUC"
    return f"{row.outcome}: test {metric}, {splits_text} (95% interval)"


def _parse_names(key: str, value: Iterable[str] | str | None, choices: Sequence[str]) -> list[str]:
    """Match `value` to `choices` case-insensitively, and return them in the order of `choices`."""
    names = list(choices if value is None else [value] if isinstance(value, str) else value)
    requested = {str(name).lower() for name in names}
    unknown = [name for name in names if str(name).lower() not in map(str.lower, choices)]
    if unknown or not names:
        cause = f"there is no {format_list(unknown)}" if unknown else "none is given"
        raise InputError(f"{key}: {cause}; choose from {', '.join(choices)}")
    return [name for name in choices if name.lower() in requested]


def _compute_estimates(
    outcome: Outcome, test_sets: ScoredSets, groups: np.ndarray
) -> dict[str, float]:
    """Return the AUC, or the R² and MAE, with the bounds of each one's interval."""
    if isinstance(outcome, ClassOutcome):
        mean, _ = estimate_pairwise_aucs(test_sets, outcome.strata, groups, len(outcome.names))
        estimates = {"auc": (mean.auc, *mean.auc_interval)}
    else:
        fit = outcome.compute_metrics(test_sets, groups)
        estimates = {"r2": (fit.r2, *fit.r2_interval), "mae": (fit.mae, *fit.mae_interval)}
    return {
        name + suffix: value
        for name, values in estimates.items()
        for suffix, value in zip(("", "_low", "_high"), values, strict=True)
    }


def _build_tables(
    scores: Mapping[str, Mapping[str, SplitScores]],
    outcome: Outcome,
    design: Design,
    splits: Sequence[Split],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Summarize the `scores` of each representation and method, and list each split's metric."""
    rows, split_tables, groups = [], [], design.encode_groups(len(outcome))
    metric = "auc" if isinstance(outcome, ClassOutcome) else "r2"
    references: dict[str, pd.Series] = {}
    # Overlapping splits are correlated, which inflates the variance (Nadeau and Bengio, 2003).
    test_ratio = np.mean([len(split.test) / (len(outcome) - len(split.test)) for split in splits])
    margin_factor = student_t.ppf(0.975, len(splits) - 1) * np.sqrt(1 / len(splits) + test_ratio)
    for title, method_scores in scores.items():
        for method, split_scores in method_scores.items():
            test_sets = list(zip((split.test for split in splits), split_scores, strict=True))
            values = pd.Series(_compute_estimates(outcome, [s], groups)[metric] for s in test_sets)
            gains = values - references.setdefault(title, values)
            names = {"representation": title, "method": method}
            gain, margin = gains.mean(), margin_factor * gains.std()
            rows.append(
                names
                | _compute_estimates(outcome, test_sets, groups)
                | {"gain": gain, "gain_low": gain - margin, "gain_high": gain + margin}
            )
            split_tables.append(pd.DataFrame(names | {"split": values.index, metric: values}))
    return pd.DataFrame(rows), pd.concat(split_tables)


def _write_comparison(run: RunDirectory, table: pd.DataFrame, split_table: pd.DataFrame) -> None:
    with run.commit_results("compare") as directory:
        write_table(directory / layout.COMPARISON_FILE, table)
        write_table(directory / layout.COMPARISON_SPLITS_FILE, split_table)
        figure = draw_comparison(table, split_table, _format_heading(table))
        (directory / layout.COMPARISON_FIGURE_FILE).write_bytes(encode_figure(figure, "png"))
