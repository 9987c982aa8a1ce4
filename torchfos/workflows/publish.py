"""Writing the files of a finished fit."""

import logging
from typing import Any

import numpy as np
import pandas as pd
import yaml

from torchfos.estimators.analysis import Analysis
from torchfos.io.tables.table import write_table
from torchfos.results.export import write_directions
from torchfos.results.fit_result import FitResult
from torchfos.stats.calibration import fit_prediction_bias
from torchfos.store import layout
from torchfos.store.atomic import write_json
from torchfos.store.results import serialize_environment, serialize_region, write_fit_result
from torchfos.store.run_directory import RunDirectory
from torchfos.workflows.check import CheckedStudy
from torchfos.workflows.model import Model
from torchfos.workflows.outcome import build_score_columns, decode_values
from torchfos.workflows.registered_cohort import RegisteredCohort
from torchfos.workflows.report import commit_report

logger = logging.getLogger(__name__)


def publish_fit(
    run: RunDirectory,
    study: CheckedStudy,
    registered: RegisteredCohort,
    analysis: Analysis,
    model: Model,
    result: FitResult,
) -> None:
    """Replace the run's results atomically, and then render its report."""
    run.upgrade_marker()
    with run.commit_results("fit") as directory:
        model.write_file(directory / layout.MODEL_FILE)
        write_json(directory / layout.METRICS_FILE, model.metrics)
        write_json(directory / layout.ENVIRONMENT_FILE, serialize_environment(result.environment))
        (directory / layout.STUDY_FILE).write_text(_format_study(study, model), "utf-8")
        for name, table in _build_prediction_tables(registered.ids, analysis, model).items():
            write_table(directory / name, table)
        if registered.shapes:
            write_table(directory / layout.REGISTRATION_TABLE_FILE, registered.shapes.table)
        if result.regions:
            regions = pd.DataFrame(map(serialize_region, result.regions))
            write_table(directory / layout.REGIONS_FILE, regions)
        write_directions(directory / layout.DIRECTIONS_DIRECTORY, result.surface, result.blocks)
        write_fit_result(directory / layout.FIT_RESULT_FILE, result)
    try:
        commit_report(run)
    except Exception as error:  # The caller must still receive the model.
        logger.warning(
            f"the results are saved, but the report could not be rendered ({error!r}); "
            f"retry with `torchfos report {run.path}`"
        )


def _format_study(study: CheckedStudy, model: Model) -> str:
    settings = model.settings
    config = study.config.model_copy(update={"settings": settings}) if study.config else settings
    content = config.model_dump(mode="json", exclude_none=True)
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    if model.space:  # As a setting, they would change how a template is estimated.
        text += f"# The kernel's widths were {list(model.space.kernel.widths)}.\n"
    return text


def _build_prediction_tables(
    ids: list[str], analysis: Analysis, model: Model
) -> dict[str, pd.DataFrame]:
    """Return the tables of out-of-fold scores by file name: of every repeat, and their mean."""
    predictions, values = analysis.predictions, analysis.outcome.values
    definition = model.definition

    def build_table(rows: np.ndarray, columns: dict[str, Any]) -> pd.DataFrame:
        truth = {"target" if model.target else "label": decode_values(definition, values[rows])}
        return pd.DataFrame({"id": [ids[row] for row in rows], **truth, **columns})

    folds = {"repeat": predictions.repeat, "fold": predictions.fold}
    subjects, scores = predictions.average_repeats()
    matrix = model.classifier.encoder.build_matrix(analysis.design.covariates, len(values))
    calibration, tested = model.classifier.calibration, (values[subjects], matrix[subjects].numpy())
    if model.target and analysis.design.test is None:  # The bias of the folds' models.
        calibration = fit_prediction_bias(scores, *tested)
    means = build_score_columns(definition, scores, calibration, *tested)
    return {
        layout.PREDICTIONS_FILE: build_table(
            predictions.subject, folds | build_score_columns(definition, predictions.score)
        ),
        layout.SUBJECT_PREDICTIONS_FILE: build_table(subjects, means),
    }
