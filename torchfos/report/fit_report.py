"""The report of a fit: its HTML page, its figure files and its tables."""

from pathlib import Path

from torchfos.base.progress import track_progress
from torchfos.base.units import LENGTH, get_unit
from torchfos.io.filenames import build_file_stems
from torchfos.report import fit_overlays, fit_tables, narrative, outcome_tables
from torchfos.report.figures import build_data_uri, export_figure
from torchfos.report.html import write_page
from torchfos.report.outcome_plots import plot_outcome_performance
from torchfos.report.performance_plots import plot_performance
from torchfos.report.rendering.static_views import SurfacePlotter
from torchfos.report.rendering.subject_viewer import build_subject_scene
from torchfos.report.study_tables import build_demographics_table
from torchfos.report.tuning_plot import plot_tuning
from torchfos.results.fit_result import FitResult, exceeds_chance
from torchfos.results.surface_maps import SIGNIFICANCE_LEVEL
from torchfos.store.layout import FIGURES_DIRECTORY, REPORT_FILE

# The viewer and the exported maps have all discriminant axes.
_DRAWN_AXIS_COUNT = 2


def write_fit_report(output_directory: Path, result: FitResult) -> None:
    """Write the HTML page, its figures as PNG and SVG, and its tables into `output_directory`."""
    (figure_directory := output_directory / FIGURES_DIRECTORY).mkdir()

    surface, stems, units = result.surface, build_file_stems(result.blocks), result.settings.units
    difference_units = {name: result.get_difference_unit(name) for name in result.blocks}
    axis_ends = result.list_axis_ends()
    plotter, view_uris, significant_overlays = SurfacePlotter(surface), {}, {}
    for name, block in track_progress(result.ranked_blocks.items(), "Rendering", len(stems)):
        unit = get_unit(units, name)
        overlays = fit_overlays.build_effect_overlays(
            surface,
            block,
            result.metrics,
            unit,
            difference_units[name],
            axis_ends,
            _DRAWN_AXIS_COUNT,
        )
        figure = plotter.plot_overlays(name, overlays)
        view_uris[name] = export_figure(figure_directory, figure, f"{stems[name]}.views")
        if block.has_significant_vertices:
            significant_overlays[name] = overlays[0]
    plot = plot_performance if result.metrics.is_binary else plot_outcome_performance
    figures = {"performance": plot(result)}
    if significant_overlays:
        figures["summary"] = plotter.plot_summary(significant_overlays)
    if result.tuning.errors.shape[1] > 1:
        figures["tuning"] = plot_tuning(result.tuning)
    residuals_uri = subject_scene = None
    if registration := result.registration:
        figure = plotter.plot_residuals(
            registration.residual_ids,
            registration.residual_vertices,
            registration.residual_distances,
            get_unit(units, LENGTH),
        )
        residuals_uri = build_data_uri(figure)
        subject_scene = build_subject_scene(surface, registration.previews, get_unit(units, LENGTH))
    write_page(
        output_directory / REPORT_FILE,
        "fit.html",
        result=result,
        study=result.study,
        narrative=narrative,
        tables=fit_tables,
        outcome_tables=outcome_tables,
        demographics=build_demographics_table(result.study),
        clusters={name: fit_tables.find_clusters(result, name) for name in significant_overlays},
        exceeds_chance=exceeds_chance,
        significance_level=SIGNIFICANCE_LEVEL,
        stability_threshold=fit_overlays.STABILITY_THRESHOLD,
        figure_uris={
            stem: export_figure(figure_directory, figure, stem) for stem, figure in figures.items()
        },
        view_uris=view_uris,
        residuals_uri=residuals_uri,
        subject_scene=subject_scene,
        scene=fit_overlays.build_fit_scene(
            surface, result.blocks, result.metrics, units, result.atlas, difference_units, axis_ends
        ),
    )
