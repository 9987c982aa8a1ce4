"""A map on a surface as a predictor block.

The penalty on a direction c is c'Dc, with D = S M~^-1 S + epsilon M on the masked mesh. The Gram
matrix is X M D^-1 M X' = W'W, where W needs one triangular solve with the factor of D.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import torch

from torchfos.base.arrays import Array, as_tensor
from torchfos.base.chunking import (
    Features,
    compute_weighted_sums,
    iterate_chunks,
    iterate_rows,
    project_features,
    to_float64,
)
from torchfos.base.errors import InputError
from torchfos.base.parallel import parallel_map
from torchfos.base.sparse_cholesky import PANEL_WIDTH, SparseCholesky
from torchfos.estimators.blocks.protocol import Block, BlockFields
from torchfos.estimators.objective import ObjectiveTerm
from torchfos.mesh.fem import (
    build_mass_matrix,
    build_stiffness_matrix,
    extract_fem_submesh,
    to_scipy,
)
from torchfos.mesh.surface import Surface

EPSILON_COUNT = 4
LARGE_COHORT_SIZE = 2000
"""Above it, every second epsilon is tried: each costs n^3, and the choice matters less."""

MAX_WHITENED_ELEMENTS = 2**26


class MapBlock(Block):
    """A scalar map per subject on one mesh, open or closed, of one component or several.

    The (n, s) `values` may be memory-mapped, and may be NaN outside the (s,) boolean `mask`.
    `epsilon` is in length^-4; by default there are several candidates. Directions and
    coefs are 0 except at the (t,) `used_vertices`, which are on a face wholly within the mask.
    """

    kind = "map"

    def __init__(
        self,
        surface: Surface,
        values: Features,
        mask: Array | None = None,
        epsilon: float | None = None,
    ) -> None:
        vertex_count = len(surface.vertices)
        if values.ndim != 2 or values.shape[1] != vertex_count:
            raise InputError(
                "maps must have one row per subject and one column for each of the mesh's "
                f"{vertex_count} vertices, not shape {tuple(values.shape)}"
            )
        is_used = None if mask is None else as_tensor(mask).cpu() != 0
        if is_used is not None and is_used.shape != (vertex_count,):
            raise InputError(f"the mask has shape {tuple(is_used.shape)}, not ({vertex_count},)")
        surface = Surface(to_float64(surface.vertices), surface.faces)
        mesh, self.used_vertices = extract_fem_submesh(surface, is_used)
        if not len(self.used_vertices):
            raise InputError("no face of the mesh has all three corners within the mask")
        self.features = values
        self._mean = self._compute_finite_mean()
        self.mass, self.stiffness = build_mass_matrix(mesh), build_stiffness_matrix(mesh)
        self._mass, stiffness = to_scipy(self.mass), to_scipy(self.stiffness)
        self._roughness = stiffness @ scipy.sparse.diags_array(1 / self._mass.sum(1)) @ stiffness
        self.epsilons = self._choose_epsilons(epsilon)
        self._cached_factor: tuple[int, SparseCholesky] | None = None

    def compute_gram(self, candidate: int) -> torch.Tensor:
        subject_count = len(self.features)
        gram = np.empty((subject_count, subject_count))
        chunks = list(iterate_chunks(subject_count, len(self.used_vertices), MAX_WHITENED_ELEMENTS))
        for index, columns in enumerate(chunks):
            whitened = self._whiten_subjects(columns, candidate)
            gram[columns, columns] = whitened.T @ whitened
            for rows in chunks[:index]:
                gram[rows, columns] = self._whiten_subjects(rows, candidate).T @ whitened
                gram[columns, rows] = gram[rows, columns].T
        return torch.from_numpy(gram)

    def compute_direction(self, combinations: torch.Tensor, candidate: int) -> torch.Tensor:
        factor, maps = self.factor_penalty(candidate), combinations[:, self.used_vertices].numpy()
        solutions = self._solve_panels(len(maps), lambda k: factor.solve(self._mass @ maps[k].T))
        return self.scatter_values(torch.from_numpy(solutions).T)

    def compute_coef(self, combinations: torch.Tensor, candidate: int) -> torch.Tensor:
        direction = self.compute_direction(combinations, candidate)[:, self.used_vertices]
        return self.scatter_values((self.mass @ direction.T).T)

    def build_term(self, gram: torch.Tensor, candidate: int) -> ObjectiveTerm:
        return MapTerm(self, gram, candidate)

    def compute_primal_fields(self, variables: torch.Tensor, candidate: int) -> BlockFields:
        coef = self.scatter_values((self.mass @ variables).T)
        return BlockFields(self.scatter_values(variables.T), coef)

    def factor_penalty(self, candidate: int) -> SparseCholesky:
        """Return the factor of D. Only the latest is cached, as each uses much memory."""
        if self._cached_factor is None or self._cached_factor[0] != candidate:
            self._cached_factor = None
            penalty = self._roughness + self.epsilons[candidate] * self._mass
            self._cached_factor = candidate, SparseCholesky(penalty)
        return self._cached_factor[1]

    def scatter_values(self, values: torch.Tensor) -> torch.Tensor:
        """Expand (k, t) `values` at `used_vertices` to (k, s) maps."""
        maps = values.new_zeros(len(values), self.features.shape[1])
        return maps.index_copy(1, self.used_vertices.to(values.device), values)

    def _compute_finite_mean(self) -> torch.Tensor:
        # Summed relative to the first subject, so that equal maps are centered to exactly 0.
        origin = to_float64(self.features[0])
        total = torch.zeros_like(origin)
        for subjects, values in iterate_rows(self.features):
            total += (values - origin).sum(0)
            if not total[self.used_vertices].isfinite().all():
                missing_counts = (~values[:, self.used_vertices].isfinite()).sum(1)
                row = int((missing_counts > 0).int().argmax())
                raise InputError(
                    f"the map in row {subjects.start + row} (from 0) is NaN or infinite at "
                    f"{int(missing_counts[row])} vertices; mask them or exclude the subject"
                )
        return origin + total / len(self.features)

    def _choose_epsilons(self, epsilon: float | None) -> tuple[float, ...]:
        area, vertex_count = self._mass.sum(), len(self.used_vertices)
        # Only epsilon penalizes a constant direction; below this, D's rounding errors outweigh it.
        min_epsilon = np.finfo(float).eps * abs(self._roughness).sum() / area
        if epsilon is None:
            # By Weyl's law the k-th eigenvalue is 4 pi k / area. With epsilon as its square, about
            # k modes are penalized equally: from a few up to all, which is ridge regression.
            mode_counts = np.array([min(10, vertex_count / 8), vertex_count])
            lowest, highest = (4 * math.pi * mode_counts / area) ** 2
            lowest = max(lowest, 1e3 * min_epsilon)
            epsilons = np.geomspace(lowest, max(highest, lowest), EPSILON_COUNT).tolist()
            return tuple(epsilons if len(self.features) <= LARGE_COHORT_SIZE else epsilons[1::2])
        if not min_epsilon <= epsilon < math.inf:
            raise InputError(
                f"epsilon must be finite and at least {min_epsilon:.2g} on this mesh, not "
                f"{epsilon:g}: a smaller one leaves constant maps unpenalized. Omit it to tune it"
            )
        return (float(epsilon),)

    def _whiten_subjects(self, subjects: slice, candidate: int) -> np.ndarray:
        """Return the (t, m) columns of W for m `subjects`."""
        factor, values = self.factor_penalty(candidate), self.features[subjects]

        def whiten_panel(panel: slice) -> np.ndarray:
            centered = to_float64(values[panel]).sub_(self._mean).numpy()
            return factor.whiten(self._mass @ centered.T[self.used_vertices.numpy()])

        return self._solve_panels(len(values), whiten_panel)

    def _solve_panels(self, column_count: int, solve: Callable[[slice], np.ndarray]) -> np.ndarray:
        columns = np.empty((len(self.used_vertices), column_count))

        def fill_panel(panel: slice) -> None:
            columns[:, panel] = solve(panel)

        parallel_map(fill_panel, list(iterate_chunks(column_count, 1, PANEL_WIDTH)))
        return columns


class MapTerm(ObjectiveTerm):
    """A map's term of the objective, on sparse tensors. Its variables are (t,) vertex values."""

    def __init__(self, block: MapBlock, gram: torch.Tensor, candidate: int) -> None:
        super().__init__(gram)
        self.block, self.candidate = block, candidate
        self.mass = torch.nn.Buffer(block.mass.to(gram.device))
        self.stiffness = torch.nn.Buffer(block.stiffness.to(gram.device))
        self.lumped_mass = torch.nn.Buffer(self.mass.sum(1).to_dense())

    def forward(self, variables: torch.Tensor) -> torch.Tensor:
        coef = self.block.scatter_values((self.mass @ variables)[None])
        projections = _Projection.apply(coef.cpu(), self.block)[:, 0].to(variables.device)
        return projections - projections.mean()

    def apply_adjoint(self, weights: torch.Tensor) -> torch.Tensor:
        centered = (weights - weights.mean()).cpu()[:, None]
        combination = compute_weighted_sums(self.block.features, centered)
        return self.mass @ combination[0, self.block.used_vertices].to(weights.device)

    def apply_penalty(self, variables: torch.Tensor) -> torch.Tensor:
        roughness = self.stiffness @ (self.stiffness @ variables / self.lumped_mass)
        return roughness + self.block.epsilons[self.candidate] * (self.mass @ variables)

    def solve_penalty(self, vector: torch.Tensor) -> torch.Tensor:
        solution = self.block.factor_penalty(self.candidate).solve(vector.cpu().numpy()[:, None])
        return torch.from_numpy(solution[:, 0]).to(vector.device)


class _Projection(torch.autograd.Function):
    """X coef', without autograd's float64 copy of X."""

    @staticmethod
    def forward(ctx: Any, coef: torch.Tensor, block: MapBlock) -> torch.Tensor:
        ctx.block = block
        return project_features(block.features, coef)

    @staticmethod
    def backward(ctx: Any, weights: torch.Tensor) -> tuple[torch.Tensor, None]:
        return compute_weighted_sums(ctx.block.features, weights), None
