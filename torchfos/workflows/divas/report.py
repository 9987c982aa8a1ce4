"""The `report` command for a DIVAS run."""

import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from torchfos.base.errors import InputError
from torchfos.report.divas.page import write_divas_report
from torchfos.results.divas_result import DivasResult
from torchfos.store.divas import read_divas_result
from torchfos.store.layout import REPORT_FILE
from torchfos.store.run_directory import RunDirectory
from torchfos.workflows.divas.loading import load_study_data
from torchfos.workflows.divas.result_tables import build_annotations

logger = logging.getLogger(__name__)


def commit_divas_report(
    run_directory: RunDirectory, figure_options: AbstractContextManager[None] | None = None
) -> Path:
    """Render the report of a locked `run_directory` from its tables, and return the page's path."""
    result = read_divas_result(run_directory.path)
    if result.weights is None:  # Such a run has no stored annotations.
        result = _reload_annotations(result)
    with (
        run_directory.commit_results("divas", keep_existing=True) as staging_directory,
        figure_options or nullcontext(),
    ):
        write_divas_report(staging_directory, result)
    return run_directory.path / REPORT_FILE


def _reload_annotations(result: DivasResult) -> DivasResult:
    """Add the groups, regions and labels of the study's files, if these still match `result`."""
    config, fit = result.config, result.fit
    if not (config.color_by or any(x.groups or x.matrices for x in config.blocks.values())):
        return result
    try:
        data = load_study_data(config)
        if data.discovery.ids != list(fit.scores["id"]) or any(
            list(data.discovery.blocks[name].traits["trait"]) != list(table.iloc[:, 0])
            for name, table in fit.loadings.items()
        ):
            raise InputError("the subjects or traits of the study's files have changed")
    except InputError as error:
        logger.warning("the figures have no groups, regions or colors: %s", error)
        return result
    return replace(result, annotations=build_annotations(data, result.annotations.notes))
