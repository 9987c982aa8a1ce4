"""Appendix B from its config file to a directory of results."""

from pathlib import Path

import pandas as pd

from torchfos.base.errors import InputError
from torchfos.base.progress_display import show_progress
from torchfos.config.loader import load_config
from torchfos.evaluation.figures import draw_simulation
from torchfos.evaluation.simulation import SimulationConfig, simulate_repeats
from torchfos.io.surfaces import read_surface
from torchfos.io.tables.table import write_table
from torchfos.report.figures import encode_figure
from torchfos.store.atomic import write_atomically

FILE_STEM = "appendix-b"


def run_simulations(config_path: Path, mesh: Path | None = None, output: Path | None = None) -> str:
    """Write the results, after each repeat, and then the figures. Return the means as text."""
    config = load_config(config_path, SimulationConfig)
    surface = read_surface(mesh or config.mesh)
    directory, results = output or config.output, pd.DataFrame()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{directory}: cannot create this directory: {error.strerror}") from None
    with show_progress():
        for repeat in simulate_repeats(surface, config):
            results = pd.concat([results, repeat])
            with write_atomically(directory / f"{FILE_STEM}.csv") as temporary_path:
                write_table(temporary_path, results)
    figures = {  # The paper's Figures 5 to 7.
        covariances: draw_simulation(rows, "auc", f"AUC, {covariances} covariances")
        for covariances, rows in results.groupby("covariances")
    }
    if "error" in results:
        figures["error"] = draw_simulation(results, "error", "estimation error")
    for name, figure in figures.items():
        (directory / f"{FILE_STEM}-{name}.png").write_bytes(encode_figure(figure, "png"))
    return format_results(results)


def format_results(results: pd.DataFrame) -> str:
    """Format the means by setting. Methods with different repeat counts need paired differences."""
    setting = ["covariances", "strength", "size"]
    tables = {
        column: results.pivot_table(column, [*setting, "repeat"], "method", sort=False)
        for column in results.columns.intersection(["auc", "error"])
    }
    if "FLDA" in (auc := tables["auc"]):
        tables["auc minus FLDA's in the same repeats"] = auc.sub(auc.FLDA, axis=0)
    return "\n\n".join(
        f"mean {name}\n{table.groupby(setting).mean().to_string(float_format='{:.3f}'.format)}"
        for name, table in tables.items()
    )
