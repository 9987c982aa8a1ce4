"""The page of `predict --report`: each subject's prediction, and where its score comes from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchfos.base.number_formatting import format_decimal, format_number, format_percentage
from torchfos.base.progress import track_progress
from torchfos.mesh.smoothing import smooth_maps
from torchfos.report.figures import DIVERGING_COLORMAP, build_data_uri
from torchfos.report.html import render_page
from torchfos.report.rendering.overlays import SurfaceOverlay, compute_color_limit
from torchfos.report.rendering.static_views import SurfacePlotter
from torchfos.report.tables import Column, ReportTable
from torchfos.results.explanation import Explanation
from torchfos.results.fit_result import FitMetrics
from torchfos.results.surface_maps import OrientedSurface

#: More subjects than this have a row in the table, but no section.
MAX_SECTION_COUNT = 12
#: Above this percentile of atypicality, a prediction is an extrapolation.
ATYPICAL_PERCENTILE = 99.0
_MAX_BLOCKS_PER_FIGURE = 4
# A FWHM in vertex spacings. Momenta vary from one vertex to the next.
_SHAPE_SMOOTHING = 3


def _format_probability(probability: float) -> str:
    """A calibrated probability is never certain, even if it rounds to 1."""
    return format_percentage(float(np.clip(probability, 1e-3, 1 - 1e-3)))


@dataclass(frozen=True, eq=False)
class PredictionReport:
    """The m subjects of `explanation`, with (m, classes) `probabilities` and `predict`'s `table`.

    `shape_names` are the blocks of momenta, and `unit` is that of a target. `class_frequencies`
    are those that the probabilities assume; None if the calibration's intercepts were fitted.
    """

    explanation: Explanation
    table: pd.DataFrame
    probabilities: np.ndarray | None
    metrics: FitMetrics
    surface: OrientedSurface
    shape_names: list[str]
    is_quadratic: bool
    class_frequencies: list[float] | None
    unit: str = ""

    def render(self) -> str:
        """Return a self-contained HTML page."""
        plotter, rows = SurfacePlotter(self.surface), list(self._summarize_subjects())
        count = min(len(rows), MAX_SECTION_COUNT)
        sections = [
            rows[row] | self._build_section(row, plotter)
            for row in track_progress(range(count), "Rendering", count)
        ]
        columns = [Column("id", "Subject", str)]
        if self.metrics.target_name:
            columns.append(Column("predicted", "Predicted", unit=self.unit))
        else:
            columns.append(Column("predicted", "Predicted class", str))
        if self.probabilities is not None:
            columns += [
                Column(f"probability_{name}", f"P({name})", _format_probability)
                for name in self.metrics.class_names
            ]
        if self.explanation.atypicality:
            columns.append(Column("atypicality", "More atypical than", _format_probability))
        if any(row["note"] for row in rows):
            columns.append(Column("note", "Note", str))
        return render_page(
            "prediction.html",
            report=self,
            metrics=self.metrics,
            sections=sections,
            format_probability=_format_probability,
            summary=ReportTable("predictions", rows, columns),
        )

    def _summarize_subjects(self) -> Iterator[dict[str, Any]]:
        percentiles = self.explanation.atypicality_percentiles
        keys = [f"probability_{name}" for name in self.metrics.class_names]
        for row, record in enumerate(self.table.to_dict("records")):
            is_atypical = percentiles[row] > ATYPICAL_PERCENTILE
            notes = ["in the training set"] * record["fitted"] + ["atypical"] * int(is_atypical)
            probabilities = () if self.probabilities is None else self.probabilities[row]
            yield {key: record[key] for key in ("id", "predicted", "fitted")} | {
                **dict(zip(keys, probabilities, strict=False)),
                "atypicality": percentiles[row] / 100,
                "is_atypical": is_atypical,
                "note": "; ".join(notes),
            }

    def _compute_density(self, block: str, parts: np.ndarray) -> np.ndarray:
        """Return (s,) `parts` per fraction of the area, smoothed for shape; NaN where unused."""
        areas, mesh = self.surface.vertex_areas, self.surface.mesh
        density = parts * areas.sum() / np.where(areas > 0, areas, np.inf)
        if block not in self.shape_names:
            is_used = self.explanation.vertices[block].any(0).reshape(len(parts), -1).any(1)
            return np.where(is_used, density, np.nan)
        fwhm = _SHAPE_SMOOTHING * float(np.sqrt(areas.mean()))
        return smooth_maps(mesh, torch.from_numpy(density)[None], fwhm)[0].numpy()

    def _build_section(self, row: int, plotter: SurfacePlotter) -> dict[str, Any]:
        """Explain one score; of K > 2, the difference between the highest two."""
        explanation, names = self.explanation, self.metrics.class_names or ["lower", "higher"]
        low, high = np.argsort(explanation.scores[row])[-2:] if len(names) > 2 else (0, 1)

        def select_parts(parts: np.ndarray) -> np.ndarray:
            return parts[row, ..., high] - parts[row, ..., low] if len(names) > 2 else parts[row]

        parts = {name: float(select_parts(values)) for name, values in explanation.blocks.items()}
        z_scores = {name: values[row] for name, values in explanation.atypicality.items()}
        ranking = sorted(parts, key=lambda name: -abs(parts[name]))
        rows = [{"term": name, "part": parts[name], "z": z_scores.get(name)} for name in ranking]
        rows += [
            {"term": f"{name} (covariate)", "part": float(select_parts(values))}
            for name, values in explanation.covariates.items()
        ]
        rows.append({"term": "intercept", "part": float(select_parts(explanation.intercept))})
        rows.append({"term": "total", "part": float(select_parts(explanation.scores))})
        formatter = format_number if self.metrics.target_name else format_decimal
        columns = [Column("term", "Term", str), Column("part", "Part", formatter, self.unit)]
        columns += [Column("z", "Atypicality (z)", format_decimal)] if z_scores else []
        is_total = np.arange(len(rows)) == len(rows) - 1
        direction = (
            f"a higher {self.metrics.target_name}"
            if self.metrics.target_name
            else f"{names[high]} against {names[low]}"
        )
        caption = f"Positive parts favor {direction}."

        drawn = [name for name in ranking if name in explanation.vertices and parts[name]]
        drawn = drawn if self.metrics.is_significant else []  # The weights would be noise.
        densities = {
            name: self._compute_density(name, select_parts(explanation.vertices[name]))
            for name in drawn[:_MAX_BLOCKS_PER_FIGURE]
        }
        limit = max(map(compute_color_limit, densities.values()), default=1)
        overlays = [
            SurfaceOverlay(
                f"{name}: {formatter(parts[name])}",
                "",
                values,
                (-limit, limit),
                DIVERGING_COLORMAP,
                (names[low][:16], names[high][:16]),
                unit=self.unit,
            )
            for name, values in densities.items()
        ]
        probabilities = [] if self.probabilities is None else self.probabilities[row].tolist()
        labels = self.metrics.class_labels
        return {
            "probabilities": probabilities,
            "most_probable": labels[int(np.argmax(probabilities))] if probabilities else None,
            "parts": ReportTable(
                f"parts_{self.table['id'].iloc[row]}",
                rows,
                columns,
                caption,
                emphasized_rows=is_total,
            ),
            "figure_uri": build_data_uri(plotter.plot_rows(overlays)) if overlays else None,
        }
