"""The principal components of a cohort, as tables and surfaces."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from torchfos.estimators.pca import GramPca
from torchfos.io.filenames import build_file_stems
from torchfos.io.tables.table import write_table
from torchfos.io.writers import write_surface
from torchfos.results.surface_maps import TRAJECTORY_EXTENT_SD, BlockTrajectory, OrientedSurface
from torchfos.stats.associations import compute_associations

#: The name of the PCA of all blocks together.
JOINT = "joint"


def build_score_table(ids: list[str], scores: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """Return `id`, and a column `BLOCK_MODE` for each mode of each block's (n, k) `scores`."""
    columns = {
        f"{name}_{index + 1}": column
        for name, values in scores.items()
        for index, column in enumerate(values.T)
    }
    return pd.DataFrame({"id": ids, **columns})


@dataclass(frozen=True, eq=False)
class PcaResult:
    """The modes of shape, of each map and, under `joint`, of all these together.

    Attributes
    ----------
    ids : list of str
    groups : (n,) array or None
    columns : DataFrame
        The subjects' data that the scores are compared with: float or categorical.
    covariates : DataFrame or None
        The columns that the associations of all others are adjusted for.
    blocks : dict of GramPca
    surface : OrientedSurface
        The mean shape.
    modes : dict of lists
        For each block's first modes, the change of shape and of each map that the mode involves.
    """

    ids: list[str]
    groups: np.ndarray | None
    columns: pd.DataFrame
    covariates: pd.DataFrame | None
    blocks: dict[str, GramPca]
    surface: OrientedSurface
    modes: dict[str, list[dict[str, BlockTrajectory]]]

    @property
    def scores(self) -> pd.DataFrame:
        """The content of `scores.csv`."""
        return build_score_table(self.ids, {name: pca.scores for name, pca in self.blocks.items()})

    @property
    def variance(self) -> pd.DataFrame:
        """The content of `variance.csv`: a row for each block and mode."""
        tables = [
            {
                "block": name,
                "mode": np.arange(len(pca.variances)) + 1,
                "variance_fraction": pca.variance_fractions,
                "standard_deviation": np.sqrt(pca.variances),
                "compactness": pca.compactness[1:],
                "generalization": pca.generalization[1:],
                "specificity": pca.specificity[1:],
            }
            for name, pca in self.blocks.items()
        ]
        return pd.concat(map(pd.DataFrame, tables), ignore_index=True)

    @property
    def distances(self) -> pd.DataFrame:
        """The content of `distances.csv`: a row for each block and subject."""
        tables = [
            {
                "id": self.ids,
                "block": name,
                "mode_count": pca.retained_count,
                "residual": pca.residuals,
                "mahalanobis": pca.mahalanobis,
                "atypicality": pca.atypicality,
            }
            for name, pca in self.blocks.items()
        ]
        return pd.concat(map(pd.DataFrame, tables), ignore_index=True)

    @cached_property
    def associations(self) -> pd.DataFrame:
        """The content of `associations.csv`: each of the `modes` against each of the `columns`."""
        scores = {name: self.blocks[name].scores[:, : len(m)] for name, m in self.modes.items()}
        table = build_score_table(self.ids, scores).drop(columns="id")
        return compute_associations(table, self.columns, self.groups, self.covariates)

    def write_files(self, output_directory: Path) -> None:
        """Write the four tables, and the mean and both endpoints of each mode as VTP."""
        for name in ("variance", "scores", "distances", "associations"):
            write_table(output_directory / f"{name}.csv", getattr(self, name))
        means = {
            name: trajectory.mean
            for modes in self.modes.values()
            for name, trajectory in modes[0].items()
            if trajectory.mean is not None
        }
        write_surface(output_directory / "mean.vtp", self.surface.mesh, means)
        for block, stem in build_file_stems(self.modes).items():
            for number, mode in enumerate(self.modes[block], 1):
                for side, sign in (("negative", -1), ("positive", 1)):
                    mesh, arrays = self.surface.mesh, {}
                    for name, trajectory in mode.items():
                        arrays[f"{name} direction"] = trajectory.direction
                        if trajectory.endpoints is not None:
                            mesh = mesh.with_vertices(trajectory.endpoints[int(sign > 0)])
                        elif trajectory.mean is not None:
                            change = sign * TRAJECTORY_EXTENT_SD * trajectory.direction
                            arrays[name] = trajectory.mean + change
                    write_surface(output_directory / f"{stem}.{number}.{side}.vtp", mesh, arrays)
