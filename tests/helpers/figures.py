"""Cheaper figures, for tests that do not read pixels. Drawing is a third of a small fit."""

from matplotlib.figure import Figure

_save_figure = Figure.savefig


def _save_blank_figure(figure, file, **options):
    _save_figure(Figure((0.1, 0.1)), file, **options)


def _save_svg_or_blank_png(figure, file, **options):
    save = _save_blank_figure if options.get("format") == "png" else _save_figure
    save(figure, file, **options)


def reduce_figure_cost(patch):
    """Draw each figure only as SVG, with surfaces 16 pixels high. Its PNG copy is blank."""
    patch.setattr(Figure, "savefig", _save_svg_or_blank_png)
    patch.setattr("torchfos.report.rendering.static_views._MAX_ROW_HEIGHT", 16)


def skip_figure_drawing(patch):
    """Write each figure as a blank file of its format."""
    reduce_figure_cost(patch)
    patch.setattr(Figure, "savefig", _save_blank_figure)
