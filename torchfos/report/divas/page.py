"""The report of a DIVAS run: its HTML page and its figure files."""

from dataclasses import dataclass
from pathlib import Path

from torchfos.base.progress import track_progress
from torchfos.divas.permutation import CORRELATION_DRAWS, MIN_PERMUTATIONS
from torchfos.io.filenames import build_file_stems
from torchfos.report.divas import narrative, tables
from torchfos.report.divas.directions import plot_combined_matrix, plot_direction
from torchfos.report.divas.outcomes import plot_associations, select_associations
from torchfos.report.divas.overview import plot_angles, plot_rank_grid, plot_variance_fractions
from torchfos.report.divas.surfaces import SurfaceRenderer
from torchfos.report.figures import export_figure
from torchfos.report.html import write_page
from torchfos.report.tables import ReportTable
from torchfos.results.divas_result import MAX_PLOTTED_COLLECTIONS, DivasResult, parse_members
from torchfos.store.layout import FIGURES_DIRECTORY, REPORT_FILE


@dataclass(frozen=True)
class _DirectionSection:
    """One direction's figures by their description, interactive pages, and tables of traits."""

    name: str
    figure_uris: dict[str, str]
    viewer_pages: list[str]
    traits: list[ReportTable]
    variance_fractions: dict[str, float]


def write_divas_report(output_directory: Path, result: DivasResult) -> None:
    """Write the HTML page, its figures as PNG and SVG, and its tables into `output_directory`."""
    (figure_directory := output_directory / FIGURES_DIRECTORY).mkdir()

    fit, figures, associations = result.fit, {}, select_associations(result)
    if len(fit.ranks):
        figures = {f"{side}_angles": plot_angles(fit, side) for side in ("score", "loading")}
        figures |= {"ranks": plot_rank_grid(result), "shares": plot_variance_fractions(fit)}
    if associations:
        figures["outcomes"] = plot_associations(result, associations)
    renderer, sections = SurfaceRenderer(fit.surfaces, result.config.alpha, result.config.units), []
    stems, block_stems = map(build_file_stems, (result.list_plotted_directions(), fit.surfaces))
    for name, stem in track_progress(stems.items(), "Rendering", len(stems)):
        uris = {
            f"Loadings and scores of {name}": export_figure(
                figure_directory, plot_direction(result, name), stem
            )
        }
        if figure := plot_combined_matrix(result, name):
            uris["Two blocks' loadings in one matrix"] = export_figure(
                figure_directory, figure, f"{stem}.combined"
            )
        for block, figure in renderer.plot_views(name).items():
            uri = export_figure(figure_directory, figure, f"{stem}.{block_stems[block]}.views")
            uris[f"Loadings of {block} on the surface"] = uri
        traits = [
            tables.build_trait_table(result, block, name)
            for block in parse_members(name)
            if block in fit.loadings
        ]
        fractions = _get_variance_fractions(result, name)
        sections.append(
            _DirectionSection(name, uris, renderer.render_viewers(name), traits, fractions)
        )
    write_page(
        output_directory / REPORT_FILE,
        "divas.html",
        result=result,
        config=result.config,
        narrative=narrative,
        tables=tables,
        blocks=fit.blocks.to_dict("records"),
        associations=associations,
        figure_uris={
            stem: export_figure(figure_directory, figure, stem) for stem, figure in figures.items()
        },
        directions=sections,
        omitted_count=max(0, len(fit.ranks) - MAX_PLOTTED_COLLECTIONS),
        permutation_count=max(
            result.config.permutations, MIN_PERMUTATIONS * ("p_value" in fit.ranks)
        ),
        correlation_draw_count=CORRELATION_DRAWS,
    )


def _get_variance_fractions(result: DivasResult, direction: str) -> dict[str, float]:
    """Return the fraction of each member's variance along `direction`, if it was stored."""
    table, (collection, number) = result.fit.diagnostics, direction.split(":")
    if "variance_fraction" not in table:
        return {}
    rows = table[(table["blocks"] == collection) & (table["direction"] == int(number))]
    return rows.set_index("block")["variance_fraction"].dropna().to_dict()
