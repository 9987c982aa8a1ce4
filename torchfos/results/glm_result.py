"""The result of a vertex-wise general linear model, and its files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
lazy import pandas as pd

from torchfos.config.settings import GlmSettings
from torchfos.io.filenames import build_file_stems
from torchfos.io.writers import write_map, write_surface
from torchfos.results.export import iterate_parts
from torchfos.results.surface_maps import OrientedSurface
from torchfos.stats.glm import VertexTest


@dataclass(frozen=True, eq=False, repr=False)
class GlmResult:
    """What `torchfos.fit_glm` returns.

    Attributes
    ----------
    blocks : dict of VertexTest
        Each block's (s,) `statistic`, `effect`, `p_value` and `q_value`, among others.
    clusters, regions : DataFrame
        The content of `clusters.csv` and `regions.csv`.
    coefficient_names : dict of tuple of str
        For each block, what its coefficients compare.
    numeric_factor_names : list of str
        The tested variables that are numbers; an effect is per unit of each.
    surface : OrientedSurface
        The template.
    settings : GlmSettings
        With `test` filled in.
    covariate_names : list of str
    scan_count, group_count : int
        The rows analyzed, and how many of them are independent.
    """

    blocks: dict[str, VertexTest]
    clusters: pd.DataFrame
    regions: pd.DataFrame
    coefficient_names: dict[str, tuple[str, ...]]
    numeric_factor_names: list[str]
    surface: OrientedSurface
    settings: GlmSettings
    covariate_names: list[str]
    scan_count: int
    group_count: int

    def get_contrast_name(self, block: str) -> str | None:
        """Return the comparison of levels, such as `AD - CN`, that gives `block` its signs."""
        names = self.coefficient_names[block]
        return names[0] if len(names) == 1 and " - " in names[0] else None

    def __repr__(self) -> str:
        return f"<GlmResult: '{self.settings.test}' on {', '.join(self.blocks)}>"


def write_glm_maps(output_directory: Path, result: GlmResult) -> None:
    """Write the template and every block's maps as GIFTI, for each part of the surface."""
    stems = build_file_stems(result.blocks)
    fields = {name: _collect_fields(test) for name, test in result.blocks.items()}
    for part, prefix, vertex_slice, mesh in iterate_parts(result.surface.mesh):
        write_surface(output_directory / f"{prefix}template.surf.gii", mesh, part=part)
        for name, test in result.blocks.items():
            for key, values in fields[name].items():
                path = output_directory / f"{prefix}{stems[name]}.{key}.shape.gii"
                write_map(path, {f"{name} {key}": values[vertex_slice]}, part)
            columns = {
                f"{coefficient}{suffix}": (estimate + sign * margin)[vertex_slice]
                for coefficient, estimate, margin in zip(
                    result.coefficient_names[name], test.coefficients, test.margins, strict=True
                )
                for suffix, sign in (("", 0), (" (low)", -1), (" (high)", 1))
            }
            path = output_directory / f"{prefix}{stems[name]}.coefficients.func.gii"
            write_map(path, columns, part)


def _collect_fields(test: VertexTest) -> dict[str, np.ndarray]:
    keys = ("statistic", "robust_statistic", "effect", "p_value", "q_value")
    fields = {key: values for key in keys if (values := getattr(test, key)) is not None}
    if test.is_signed:
        fields["effect_low"] = test.effect - test.margins[0]
        fields["effect_high"] = test.effect + test.margins[0]
    return fields
