"""The `predict` command: score the subjects of a study with a stored model."""

import logging
import sys
from pathlib import Path

import pandas as pd

from torchfos.base.errors import InputError
from torchfos.base.units import get_unit
from torchfos.cohort.people import SPREAD_STRATUM
from torchfos.execution.resources import use_execution_context
from torchfos.io.tables.table import write_table
from torchfos.results.metrics import format_metrics
from torchfos.store.atomic import write_atomically
from torchfos.store.registrations import RegistrationStore
from torchfos.workflows.check import check_study, parse_study
from torchfos.workflows.compatibility import build_design_matrix, summarize_subjects
from torchfos.workflows.features import extract_features
from torchfos.workflows.model import Model, load
from torchfos.workflows.model_privacy import find_fitted_subjects
from torchfos.workflows.outcome import build_score_columns, match_labeled_subjects
lazy from torchfos.report.prediction_report import PredictionReport
lazy from torchfos.results.explanation import Explanation
lazy from torchfos.results.surface_maps import OrientedSurface
lazy from torchfos.store.results import deserialize_metrics
lazy from torchfos.workflows.explain import explain_subjects

logger = logging.getLogger(__name__)


def predict_study(
    run_path: Path, study_path: Path, output: Path | None, report_path: Path | None = None
) -> str | None:
    """Write the scores as CSV, and any report. Return the metrics, if all classes occur."""
    for path in filter(None, (output, report_path)):
        if path.exists():
            raise InputError(f"{path}: exists already; remove it, or choose another name")
        if not path.parent.is_dir():
            raise InputError(f"{path}: there is no directory {path.parent}")
    if output and report_path and output.resolve() == report_path.resolve():
        raise InputError(f"{output}: is both `--output` and `--report`; choose two names")
    config = parse_study(study_path, "predict")
    model = load(run_path, device=config.settings.device, backend=config.settings.backend)
    if model.reader_version == 1:  # New subjects are read as the model's own were.
        freesurfer = config.freesurfer
        freesurfer = freesurfer and freesurfer.model_copy(update={"resampling": "barycentric"})
        config = config.model_copy(update={"convert_lps": False, "freesurfer": freesurfer})
    encoder = model.classifier.encoder
    categorical = tuple(name for name in dict(encoder.levels) if name != SPREAD_STRATUM)
    derived = model.schedule.covariate_ranges if model.schedule else {}
    numeric = tuple(name for name in encoder.numeric_names if name not in derived)
    columns = {"covariates": numeric + categorical, "categorical": categorical}
    columns["continuous"] = numeric
    if model.schedule and not config.time:
        config = config.model_copy(update={"time": model.schedule.column})
    with use_execution_context():
        cohort = check_study(config.model_copy(update=columns), "predict").cohort
    features = extract_features(model, cohort, RegistrationStore(run_path, read_only=True))
    scores, subjects = features.compute_scores(model), summarize_subjects(model, cohort)
    truth = {"label": subjects.labels, "target": subjects.target}
    truth = {key: values for key, values in truth.items() if values is not None}
    matrix = build_design_matrix(model, subjects)
    predictions = build_score_columns(
        model.definition, scores, model.classifier.calibration, subjects.target, matrix
    )
    is_fitted = find_fitted_subjects(model, cohort)
    table = pd.DataFrame({"id": subjects.ids, **truth, **predictions, "fitted": is_fitted})
    if is_fitted.any():
        logger.warning(
            f"{is_fitted.sum():,} of these subjects were in the model's training set, so they are "
            "marked `fitted` and excluded from the accuracy; predictions.csv has unbiased scores"
        )
    if output:
        with write_atomically(output) as temporary_path:
            write_table(temporary_path, table)
    else:
        write_table(sys.stdout, table)
    if report_path:
        _write_report(report_path, model, explain_subjects(model, features), table)
    if not (labeled := match_labeled_subjects(model.definition, subjects)):
        return None
    values = labeled.values[~is_fitted[labeled.rows]]
    if len(set(values)) < max(2, len(model.classes)):
        return None
    return (
        f"{model.definition}, {len(values):,} of {len(subjects):,} subjects: "
        f"{format_metrics(model.evaluate(cohort, scores), model.settings.units)}"
    )


def _write_report(path: Path, model: Model, explanation: Explanation, table: pd.DataFrame) -> None:
    calibration = None if model.target else model.classifier.calibration
    report = PredictionReport(
        explanation,
        table,
        calibration.compute_probabilities(explanation.scores) if calibration else None,
        deserialize_metrics(model.metrics),
        OrientedSurface.from_surface(model.template),
        [name for name, block in model.classifier.blocks.items() if block.kind == "shape"],
        is_quadratic=model.settings.model.kind == "fqda",
        class_frequencies=calibration.class_frequencies if calibration else None,
        unit=get_unit(model.settings.units, "target") if model.target else "",
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(report.render(), "utf-8")
