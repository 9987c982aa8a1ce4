"""Appendix B of Lila et al. 2024: `python scripts/simulate.py configs/appendix-b.yaml`."""

from pathlib import Path
from typing import Annotated

import typer

from torchfos import InputError
from torchfos.evaluation.simulation_runner import run_simulations


def main(
    config: Path,
    mesh: Annotated[Path | None, typer.Option(help="Overrides `mesh` in CONFIG.")] = None,
    output: Annotated[Path | None, typer.Option(help="Overrides `output` in CONFIG.")] = None,
) -> None:
    """Run the simulations of CONFIG, write their table and figures, and print the means."""
    try:
        typer.echo(run_simulations(config, mesh, output))
    except InputError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None


if __name__ == "__main__":
    typer.run(main)
