"""The command line: arguments to calls, errors to messages."""

import atexit
import gc
import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from torchfos import __version__
from torchfos.base.errors import InputError
from torchfos.base.number_formatting import format_percentage, format_quantity
from torchfos.base.units import LENGTH, get_unit
from torchfos.store.layout import COMPARISON_FILE, PCA_DIRECTORY, REPORT_FILE
lazy from torchfos.config.study import StudyConfig
lazy from torchfos.evaluation import comparison
lazy from torchfos.execution.diagnostics import run_diagnostics
lazy from torchfos.report.rendering.figure_options import parse_color_limits
lazy from torchfos.results.metrics import format_metrics
lazy from torchfos.workflows.check import parse_study
lazy from torchfos.workflows.demo import compute_effect_correlations, write_demo
lazy from torchfos.workflows.divas.run import run_divas
lazy from torchfos.workflows.export import export_study
lazy from torchfos.workflows.fit import fit_study
lazy from torchfos.workflows.glm import describe_glm, fit_glm
lazy from torchfos.workflows.pca import run_pca
lazy from torchfos.workflows.predict import predict_study
lazy from torchfos.workflows.register import register_study
lazy from torchfos.workflows.report import regenerate_report
lazy from torchfos.workflows.segmentation_demo import (
    compute_mode_correlations,
    write_segmentation_demo,
)
lazy from torchfos.workflows.shard import Shard, register_shard
lazy from torchfos.workflows.status import describe_run
lazy from torchfos.workflows.submit import Command, run_study
lazy from torchfos.workflows.summary import describe_study

app = typer.Typer(
    help="Statistics of anatomical surfaces and the maps on them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

StudyFile = Annotated[Path, typer.Argument(metavar="STUDY", help="A study file (YAML).")]
NewTemplate = Annotated[
    bool,
    typer.Option("--new-template", help="Build the template again, and register all subjects."),
]
Local = Annotated[bool, typer.Option("--local", help="Run here, despite a `cluster` section.")]
Wait = Annotated[bool, typer.Option("--wait", help="Return only when the cluster's jobs end.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")]
Views = Annotated[
    list[str] | None,
    typer.Option(help="A view of the surface figures, such as 'left lateral' or +x; repeatable."),
]
ColorLimits = Annotated[
    list[str] | None,
    typer.Option(metavar="BLOCK=LOW,HIGH", help="A surface figure's color range; repeatable."),
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"torchfos {__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def fit(
    study: StudyFile, new_template: NewTemplate = False, local: Local = False, wait: Wait = False
) -> None:
    """Register, validate and fit a study, and write its run directory."""
    config = parse_study(study, "fit", local=local)
    if config.cluster:
        return _submit_study(config, "fit", new_template, wait)
    model = fit_study(config, new_template=new_template)
    typer.echo(f"{model.definition}: {format_metrics(model.metrics, model.settings.units)}")
    typer.echo(f"results: {config.output}")
    if config.output and (config.output / REPORT_FILE).exists():
        typer.echo(f"report: {config.output / REPORT_FILE}")


@app.command()
def register(
    study: StudyFile,
    new_template: NewTemplate = False,
    local: Local = False,
    wait: Wait = False,
    shard: Annotated[
        str | None,
        typer.Option(metavar="I/N", help="Register here only the I-th of N shards, from 1."),
    ] = None,
) -> None:
    """Register every subject, and store the results for reuse."""
    if shard is not None:
        if new_template:
            raise InputError(
                "--new-template: each shard would build one; instead, delete the run's "
                "template.npz and plan.npz before the shards start"
            )
        selected_shard = Shard.parse(shard)
        config = parse_study(study, "register")
        subject_count, failures = register_shard(config, selected_shard, "register")
        for failure in failures:
            logging.getLogger(__name__).warning(failure)
        valid_count = subject_count - len(failures)
        return typer.echo(f"registered {valid_count} of the shard's {subject_count} subjects")
    config = parse_study(study, "register", local=local)
    if config.cluster:
        return _submit_study(config, "register", new_template, wait)
    table = register_study(config, new_template=new_template)
    unit = get_unit(config.settings.units, LENGTH)
    before, after = table.initial_distance.median(), table.distance.median()
    typer.echo(
        f"registered {(table.status == 'ok').sum()} of {len(table)} subjects; the median RMS "
        f"distance fell from {format_quantity(before, unit)} to {format_quantity(after, unit)}"
    )


def _submit_study(config: StudyConfig, command: Command, new_template: bool, wait: bool) -> None:
    run = run_study(config, command, new_template=new_template, wait=wait)
    if wait:
        status(run.path)


@app.command()
def glm(
    study: StudyFile,
    test: Annotated[str | None, typer.Option(help="A column, or the interaction a:b.")] = None,
    smoothing: Annotated[float | None, typer.Option(help="FWHM, in the surfaces' unit.")] = None,
    view: Views = None,
    color_limits: ColorLimits = None,
) -> None:
    """Test a term at each vertex. The results go to the run's glm/."""
    config = parse_study(study, "glm", local=True)
    limits = parse_color_limits(color_limits or ())
    result = fit_glm(config, test=test, smoothing=smoothing, views=view or (), color_limits=limits)
    for line in describe_glm(result):
        typer.echo(line)


@app.command()
def status(run: RunPath) -> None:
    """Show what is done, running and failed in a run, and why."""
    for line in describe_run(run):
        typer.echo(line)


@app.command()
def doctor() -> None:
    """Test each back end and device, and name what is missing."""
    is_usable = True
    for diagnostic in run_diagnostics():
        typer.echo(diagnostic.text)
        is_usable &= not diagnostic.is_fatal
    raise typer.Exit(0 if is_usable else 1)


@app.command()
def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run directory or a saved model.")],
    study: StudyFile,
    output: Annotated[
        Path | None, typer.Option(help="The CSV file to write; by default, standard output.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help="An HTML file to write, which explains each score.")
    ] = None,
) -> None:
    """Score the subjects of a study with a fitted model."""
    if accuracy := predict_study(run, study, output, report):
        typer.echo(accuracy, err=True)
    if report:  # Standard output may be the CSV file.
        typer.echo(f"report: {report}", err=True)


@app.command()
def report(run: RunPath, view: Views = None, color_limits: ColorLimits = None) -> None:
    """Render a run's report and figures again. It needs no data files."""
    limits = parse_color_limits(color_limits or ())
    typer.echo(f"report: {regenerate_report(run, views=view or (), color_limits=limits)}")


@app.command()
def demo(
    directory: Annotated[
        Path | None,
        typer.Argument(help="The output directory: torchfos-demo, or torchfos-segmentations."),
    ] = None,
    segmentations: Annotated[
        bool, typer.Option("--segmentations", help="Start from label volumes, and also run `pca`.")
    ] = False,
) -> None:
    """Simulate a cohort with known effects, and fit it."""
    if segmentations:
        return _run_segmentation_demo(directory or Path("torchfos-segmentations"))
    directory = directory or Path("torchfos-demo")
    study = write_demo(directory)
    typer.echo(f"study: {study}")
    fit(study)
    for name, (direction, pattern) in compute_effect_correlations(directory).items():
        typer.echo(
            f"{name}: the planted effect correlates {direction:.2f} with the direction and "
            f"{pattern:.2f} with the pattern"
        )


def _run_segmentation_demo(directory: Path) -> None:
    study = write_segmentation_demo(directory)
    typer.echo(f"study: {study}")
    pca(study)
    for name, correlation in compute_mode_correlations(directory).items():
        typer.echo(f"the planted {name} correlates {correlation:.2f} with its mode's scores")
    fit(study)


@app.command()
def pca(
    study: StudyFile,
    new_template: NewTemplate = False,
    local: Local = False,
    project: Annotated[
        Path | None, typer.Option(metavar="STUDY", help="New subjects to project on the modes.")
    ] = None,
) -> None:
    """Find the principal modes of shape and of each map. No labels are needed."""
    config = parse_study(study, "pca", local=local)
    for name, block in run_pca(config, project, new_template=new_template).blocks.items():
        fractions = ", ".join(map(format_percentage, block.variance_fractions[:5]))
        typer.echo(f"{name}: the first modes hold {fractions} of the variance")
    typer.echo(f"report: {config.output}/{PCA_DIRECTORY}/{REPORT_FILE}")


@app.command()
def export(study: StudyFile, new_template: NewTemplate = False, local: Local = False) -> None:
    """Write corresponding meshes, momenta, maps and measurements."""
    config = parse_study(study, "export", local=local)
    typer.echo(f"results: {export_study(config, new_template=new_template)}")


@app.command()
def check(study: StudyFile) -> None:
    """List every problem of a study. Estimate time, memory and disk."""
    for line in describe_study(study):
        typer.echo(line)
    typer.echo("no problems found")


@app.command()
def compare(
    study: StudyFile,
    splits: Annotated[int, typer.Option(help="50/20/30 splits to average.")] = 20,
    method: Annotated[
        list[str] | None,
        typer.Option(help="Only FLDA, FPCA+LDA, lasso, ridge, FQDA, forest, SVM or network."),
    ] = None,
    representation: Annotated[
        list[str] | None, typer.Option(help="Only maps, coordinates, spectrum or momenta.")
    ] = None,
) -> None:
    """Test eight classifiers on four representations. Repeat an option to choose several."""
    config = parse_study(study, "fit")
    table = comparison.compare(
        config, splits=splits, methods=method, representations=representation
    )
    typer.echo(comparison.describe_comparison(table))
    typer.echo(f"table: {config.output}/{COMPARISON_FILE}")


@app.command()
def divas(study: StudyFile) -> None:
    """Find which variation is shared by which blocks of data."""
    run_divas(study)


class _TerminalHandler(logging.Handler):
    """Prints warnings as notes on standard error, and other messages on standard output."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print(f"note: {record.getMessage()}", file=sys.stderr)
        else:
            print(record.getMessage())


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # Its bindings would print each frozen object as a leak.
        gc.freeze()


def main() -> None:
    """Run a command. Invalid input exits with status 2, and a failing disk or file with 1."""
    # The libraries make a million lasting objects, which take a second to search for cycles.
    gc.set_threshold(50_000)
    atexit.register(_skip_final_collection)
    logger, handler = logging.getLogger("torchfos"), _TerminalHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        app()
    except InputError as error:
        for problem in error.problems:
            typer.echo(f"error: {problem}", err=True)
        sys.exit(2)
    except OSError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(1)
    finally:
        logger.removeHandler(handler)
