"""A cohort's labels or target as an `Outcome`, and scores as the columns of a table."""

from typing import Any

import numpy as np

from torchfos.base.errors import InputError
from torchfos.cohort.labels import LabeledSubjects, OutcomeDefinition
from torchfos.cohort.metadata import SubjectMetadata
from torchfos.config.settings import ModelSettings
from torchfos.stats.calibration import Calibration
from torchfos.stats.metrics import classify_scores
from torchfos.stats.outcome import BinaryOutcome, ContinuousOutcome, MulticlassOutcome, Outcome


def build_outcome(
    definition: OutcomeDefinition, values: np.ndarray, model: ModelSettings
) -> Outcome:
    """Return the outcome of (n,) class indices or target `values`, if `model` can fit it."""
    if len(names := tuple(map(str, definition.classes))) == 2:
        return BinaryOutcome(values, names, model.operating_point)
    if model.kind == "fqda":
        raise InputError("model.kind: fqda needs exactly two classes; use flda")
    if point := model.operating_point:
        raise InputError(f"model.{point.metric}: a threshold needs exactly two classes")
    return MulticlassOutcome(values, names) if names else ContinuousOutcome(values)


def match_labeled_subjects(
    definition: OutcomeDefinition, metadata: SubjectMetadata
) -> LabeledSubjects | None:
    """Return the subjects with a value of a model's outcome; None if they lack its column."""
    column = metadata.target if definition.target else metadata.labels
    return None if column is None else definition.match_subjects(column)


def decode_values(definition: OutcomeDefinition, values: np.ndarray) -> np.ndarray:
    """Return the labels of class indices; the values of a target are unchanged."""
    if definition.target:
        return values
    has_one_type = len(set(map(type, definition.classes))) == 1  # A pooled class is text.
    return np.array(definition.classes, None if has_one_type else object)[values.astype(int)]


def build_score_columns(
    definition: OutcomeDefinition,
    scores: np.ndarray,
    calibration: Calibration | None = None,
    target: np.ndarray | None = None,
    matrix: np.ndarray | None = None,
) -> dict[str, Any]:
    """Return the columns of `scores` and their predictions.

    With `calibration`, there are also probabilities, or residuals from the (m,) true `target`,
    given the (m, 1 + q) design `matrix`.
    """
    if definition.target:
        columns = {"predicted": scores}
        if calibration and target is not None:
            columns["residual"] = scores - target
            adjusted = calibration.compute_adjusted_residuals(scores, target, matrix)
            columns["adjusted_residual"] = adjusted
        return columns

    def name_columns(prefix: str, table: np.ndarray) -> dict[str, np.ndarray]:
        if scores.ndim == 1:
            return {prefix: table[:, -1]}
        return {f"{prefix}_{name}": table[:, i] for i, name in enumerate(definition.classes)}

    columns = name_columns("score", scores.reshape(len(scores), -1))
    columns["predicted"] = decode_values(definition, classify_scores(scores))
    if calibration:
        columns |= name_columns("probability", calibration.compute_probabilities(scores))
    return columns
