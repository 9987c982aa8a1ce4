"""A model's metrics on a labeled cohort, which may include its training subjects."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from torchfos.base.errors import InputError
from torchfos.cohort.cohort import Cohort
from torchfos.cohort.people import People
from torchfos.stats.design import Design
from torchfos.stats.metrics import ScoredSets
from torchfos.store.model import ModelParameters, TrainingScores
from torchfos.store.results import deserialize_metrics, serialize_outcome_metrics
from torchfos.workflows.compatibility import summarize_subjects
from torchfos.workflows.model_privacy import (
    find_fitted_subjects,
    hash_subjects,
    select_person_hashes,
)
from torchfos.workflows.outcome import build_outcome, match_labeled_subjects

logger = logging.getLogger(__name__)


def evaluate_model(
    model: ModelParameters, cohort: Cohort, get_scores: Callable[[], np.ndarray]
) -> dict[str, Any]:
    """Implement `Model.evaluate`. `get_scores` is called only if new subjects are evaluated."""
    subjects = summarize_subjects(model, cohort)
    if not (labeled := match_labeled_subjects(model.definition, subjects)):
        name = "target" if model.target else "labels"
        raise InputError(f"these subjects have no {name} to evaluate the model on")
    for note in labeled.describe_other_labels(subjects.labels):
        logger.warning(note)
    outcome = build_outcome(model.definition, labeled.values, model.settings.model)
    groups = Design(subjects.groups).encode_groups(len(subjects))[labeled.rows]
    is_fitted = find_fitted_subjects(model, cohort)[labeled.rows]
    new_rows, fitted_count = np.flatnonzero(~is_fitted), int(is_fitted.sum())
    lack = "have no two values of the target" if model.target else "lack a class"

    def has_metrics(row_sets: list[np.ndarray]) -> bool:
        return bool(np.all(sum(outcome.count_pairs(outcome.values[rows]) for rows in row_sets)))

    if has_metrics([new_rows]):
        metrics = outcome.compute_metrics(
            [(new_rows, get_scores()[labeled.rows[new_rows]])], groups
        )
    elif not fitted_count:
        raise InputError(f"these subjects {lack}, so the model cannot be evaluated on them")
    elif scores := model.training_scores:
        hashes = np.array(hash_subjects(cohort, model.map_names))
        if model.schedule:
            hashes = select_person_hashes(hashes, People.from_scans(cohort.metadata))
        test_sets = _select_test_sets(scores, model.training_hashes, hashes[labeled.rows])
        if not has_metrics([rows for rows, _ in test_sets]):
            raise InputError(
                f"the model was fitted to {fitted_count:,} of these subjects, and those of each of "
                f"its folds {lack}; predictions.csv has their out-of-fold scores"
            )
        metrics = outcome.compute_metrics(test_sets, groups, is_weighted=bool(scores.is_weighted))
    else:  # A saved model recognizes only its whole training set.
        metrics = deserialize_metrics(model.metrics).full_model
    if fitted_count and not has_metrics([new_rows]):
        logger.warning(
            f"the model was fitted to {fitted_count:,} of these subjects, and the others {lack}, "
            "so these are the cross-validated metrics of the fitted subjects"
        )
    record = serialize_outcome_metrics(metrics, model.classes)
    # A partial R² needs the predictions of the covariates alone, which a model does not keep.
    record = {key: value for key, value in record.items() if not key.startswith("partial_r2")}
    intervals = {key: tuple(value) for key, value in record.items() if key.endswith("_interval")}
    return record | intervals | {"fitted": fitted_count}


def _select_test_sets(
    scores: TrainingScores, training_hashes: tuple[str, ...], hashes: np.ndarray
) -> ScoredSets:
    """Return the fit's test sets, reduced to the subjects in `hashes` and indexed as they are."""
    rows_by_hash = {value: row for row, value in enumerate(hashes.tolist())}
    rows = np.array([rows_by_hash.get(value, -1) for value in training_hashes])[scores.subject]
    masks = [(scores.test_set == i) & (rows >= 0) for i in np.unique(scores.test_set[rows >= 0])]
    return [(rows[mask], scores.score[mask]) for mask in masks]
