"""The `report` command: render a run's report from its stored result."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from os import PathLike
from pathlib import Path

from torchfos.base.errors import InputError
from torchfos.report.fit_report import write_fit_report
from torchfos.report.rendering.figure_options import ColorLimits, use_figure_options
from torchfos.store.layout import FIT_RESULT_FILE, REPORT_FILE
from torchfos.store.results import read_fit_result
from torchfos.store.run_directory import RunDirectory
lazy from torchfos.workflows.divas.report import commit_divas_report


def commit_report(
    run_directory: RunDirectory, figure_options: AbstractContextManager[None] | None = None
) -> Path:
    """Add the report to the results of a locked `run_directory`, and return the page's path."""
    result_path = run_directory.get_result_path(FIT_RESULT_FILE)
    if not result_path.exists():
        raise InputError(f"{run_directory.path}: has no {FIT_RESULT_FILE}; run `torchfos fit`")
    with (
        run_directory.commit_results("fit", keep_existing=True) as staging_directory,
        figure_options or nullcontext(),
    ):
        write_fit_report(staging_directory, read_fit_result(result_path))
    return run_directory.path / REPORT_FILE


def regenerate_report(
    path: PathLike[str] | str,
    *,
    views: Sequence[str] = (),
    color_limits: Mapping[str, ColorLimits] | None = None,
) -> Path:
    """Render the report and figures of the `fit` or `divas` run at `path` from its stored results.

    Parameters
    ----------
    views : sequence of str
        The views of the static surface figures, such as "left lateral", "+x" or "left +y".
    color_limits : dict
        The limit of the absolute value, or (low, high). The key `BLOCK` is the first row of that
        block's figure, and `BLOCK:WORD` is each row that has WORD in its title.

    Returns
    -------
    Path
        The HTML page.
    """
    figure_options = use_figure_options(views, color_limits)
    with RunDirectory.open(path, "run", "divas").acquire_lock() as run_directory:
        if run_directory.kind == "divas":
            return commit_divas_report(run_directory, figure_options)
        return commit_report(run_directory, figure_options)
