"""Least squares at every vertex, and a statistic that does not assume equal variances.

A design is reduced to m rows that are independent between groups. With X the (m, q) orthonormal
tested columns, z the (m, d) residuals of the covariates at a vertex, B = X'z and r = z - XB,

    W = trace(B V⁻¹ B'),   V = Σ_i w_i r_i r_i'.

The weights w_i = 1 / (degrees of freedom) give the ordinary t², q F or Hotelling's T². The robust
weights w_i = |X_i|² / (q (1 - leverage_i)) give the HC2 sandwich t², which for two classes is
Welch's, and for more the statistic of Brown and Forsythe (1974).
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchfos.base.chunking import iterate_chunks
from torchfos.base.errors import InputError

#: Vertices that suffice for an estimate that is pooled over the surface.
SAMPLE_SIZE = 2000
_MIN_RESIDUAL_FRACTION = 1e-6
_MIN_WEIGHT_FRACTION = 0.05
_MAX_CORRELATION = 0.99
_MIN_DEGREES_OF_FREEDOM = 2
# Hotelling's V gains this fraction of its mean eigenvalue. Otherwise a direction in which the
# subjects barely vary turns a negligible error of the alignment into a significant difference.
_ROBUST_SHRINKAGE = 0.1
_CPU_CHUNK_ELEMENT_COUNT = 2**17
_GPU_CHUNK_ELEMENT_COUNT = 2**24


class Draws(NamedTuple):
    """b resampled designs: B = `contrasts`' z and r = z - `regressors` B, both (b, m, q).

    `weights` are the robust w: (b, m), or (1, m) if the draws share them.
    """

    contrasts: torch.Tensor
    regressors: torch.Tensor
    weights: torch.Tensor


@dataclass(frozen=True, eq=False)
class LinearModel:
    """A design of n scans, reduced to m rows. All tensors are on one device.

    Attributes
    ----------
    reduction : (m, n) float64 tensor
        Maps the scans' values to the rows' residuals z.
    tested : (m, q) float64 tensor
        X.
    nuisance : (m, p) float64 tensor
        The covariates' orthonormal basis, in the rows.
    coefficient_map : (q, q) float64 tensor
        Maps B to the coefficients of the tested columns as they were given.
    groups : (m,) int64 tensor
        Each row's group.
    is_within_groups : bool
        Whether the tested columns vary within a group. If not, a row is a group's mean.
    """

    reduction: torch.Tensor
    tested: torch.Tensor
    nuisance: torch.Tensor
    coefficient_map: torch.Tensor
    groups: torch.Tensor
    is_within_groups: bool

    @property
    def leverages(self) -> torch.Tensor:
        return self.tested.square().sum(1) + self.nuisance.square().sum(1)

    @property
    def degrees_of_freedom(self) -> float:
        return float((1 - self.leverages).sum())

    def compute_residuals(self, values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Return z, (d, m, k) float32, for the k vertices of (n, s, d) `values` in (s,) `mask`."""
        indices = mask.nonzero()[:, 0].to(values.device)
        shape = values.shape[2], len(self.tested), len(indices)
        residuals = self.tested.new_empty(shape, dtype=torch.float32)
        for chunk in iterate_chunks(len(indices), len(values) * values.shape[2]):
            columns = values.index_select(1, indices[chunk]).to(self.reduction).permute(2, 0, 1)
            residuals[..., chunk] = self.reduction @ columns.contiguous()
        return residuals

    def estimate_coefficients(self, residuals: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return (q, k, d) coefficients and their robust standard errors, for (d, m, k) z."""
        weights = self.coefficient_map @ self.tested.T
        scaled_weights = weights / (1 - self.leverages).clamp(min=_MIN_RESIDUAL_FRACTION).sqrt()
        labels, groups = self.groups.unique(return_inverse=True)
        coefficients, standard_errors = [], []
        for chunk in iterate_chunks(residuals.shape[2], weights.numel() * len(residuals)):
            values = residuals[..., chunk].double()
            errors = values - self.tested @ (self.tested.T @ values)
            scores = scaled_weights[:, :, None] * errors[:, None]  # (d, q, m, k)
            if len(labels) < len(groups):
                scores = torch.zeros_like(scores).index_add_(2, groups, scores)
            coefficients.append(weights @ values)
            standard_errors.append(scores.square_().sum(2).sqrt())
        return torch.cat(coefficients, 2).movedim(0, 2), torch.cat(standard_errors, 2).movedim(0, 2)

    def compute_interval_degrees_of_freedom(self) -> torch.Tensor:
        """Return Satterthwaite's (q,) degrees of freedom of the standard errors."""
        weights = (self.coefficient_map @ self.tested.T).square()
        fractions = (1 - self.leverages).clamp(min=_MIN_RESIDUAL_FRACTION)
        effective = weights.sum(1).square() / (weights.square() / fractions).sum(1)
        return effective.clamp(max=len(self.groups.unique()) - 1)

    def estimate_error_scales(self, residuals: torch.Tensor) -> torch.Tensor:
        """Return the rows' (m,) relative standard deviations, log-linear in the design.

        They are pooled over all vertices of (d, m, k) z.
        """
        sample = residuals[..., :: 1 + residuals.shape[2] // SAMPLE_SIZE].double()
        errors = sample - self.tested @ (self.tested.T @ sample)
        variances = torch.nn.functional.normalize(errors, dim=1).square().sum((0, 2))
        variances /= (1 - self.leverages).clamp(min=_MIN_RESIDUAL_FRACTION)
        logarithms = (variances / variances.median()).nan_to_num(1).clamp(0.01, 100).log()
        basis = torch.cat([self.tested, self.nuisance], 1)
        return (basis @ (basis.T @ logarithms) / 2).exp()

    def flip_signs(self, keys: torch.Tensor) -> Draws:
        """Change the signs of whole groups, for (b, groups) `keys` that are uniform in [0, 1)."""
        signs = torch.where(keys.to(self.tested.device)[:, self.groups] < 0.5, -1, 1)
        columns = signs[..., None] * self.tested
        overlap = self.nuisance.T @ columns
        if not self.is_within_groups:
            columns = torch.linalg.qr(columns - self.nuisance @ overlap).Q
            return Draws(columns, columns, self._robust_weights)
        # A part of the flipped X lies among the covariates, where z is 0.
        norms = (1 - overlap.square().sum(1).mean(1)).sqrt()[:, None, None]
        return Draws(columns / norms, columns * norms, self._robust_weights)

    def permute_rows(self, keys: torch.Tensor, scales: torch.Tensor) -> Draws:
        """Permute the errors in units of their rows' (m,) `scales`, in the order of the `keys`."""
        order = keys.to(scales.device)[:, self.groups].argsort(1).argsort(1)
        scales = scales[:, None]
        basis = compute_orthonormal_basis(self.nuisance / scales)
        contrasts, regressors = (
            columns - basis @ (basis.T @ columns)
            for columns in ((self.tested * scales)[order], (self.tested / scales)[order])
        )
        regressors = regressors @ torch.linalg.pinv(contrasts.mT @ regressors)
        # Removing the covariates again undoes the scales, and with them the statistic's tails.
        # So the weights keep their proportions from before, and only their total follows.
        weights = (self.tested * scales).square().sum(1)[order]
        weights *= contrasts.square().mean(2).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
        fractions = 1 - basis.square().sum(1) - (contrasts * regressors).sum(2)
        weights /= fractions.clamp(min=_MIN_WEIGHT_FRACTION) * scales.T.square()
        return Draws(contrasts / scales, regressors * scales, weights)

    @property
    def _robust_weights(self) -> torch.Tensor:
        fractions = (1 - self.leverages).clamp(min=_MIN_WEIGHT_FRACTION)
        return (self.tested.square().mean(1) / fractions)[None]

    def compute_statistics(
        self, residuals: torch.Tensor, draws: Draws | None = None, *, robust: bool = True
    ) -> torch.Tensor:
        """Return the (b, k) root of W for (d, m, k) z, with the sign of B if that is a scalar.

        Without `draws` this is the observed statistic, and b is 1.
        """
        observed = self.tested[None]
        contrasts, regressors, weights = draws or (observed, observed, self._robust_weights)
        count, _, rank = contrasts.shape
        if not robust:
            weights = torch.full_like(weights, 1 / self.degrees_of_freedom)
        # V = Σ w z z' - (B'C + C'B) / 2 with C = (2 X'w - X'wX X') z, so no draw needs its r.
        weighted = regressors.mT * weights[:, None]
        corrections = 2 * weighted - weighted @ regressors @ contrasts.mT
        projections = torch.stack([contrasts.mT, corrections])
        dtype = residuals.dtype if robust else torch.float64
        projections, weights = projections.to(dtype).flatten(0, 2), weights.to(dtype)
        statistics = residuals.new_empty(count, residuals.shape[2])
        chunk_size = _CPU_CHUNK_ELEMENT_COUNT if residuals.is_cpu else _GPU_CHUNK_ELEMENT_COUNT
        for chunk in iterate_chunks(residuals.shape[2], max(count * rank, 64), chunk_size):
            values = residuals[..., chunk].to(dtype)
            products = [(projections @ axis).view(2, count, rank, -1) for axis in values]
            roots = _studentize(values, products, weights, _ROBUST_SHRINKAGE if robust else 0)
            statistics[:, chunk] = roots.nan_to_num_(0, 0, 0)
        return statistics


def _studentize(
    values: torch.Tensor, products: list[torch.Tensor], weights: torch.Tensor, shrinkage: float
) -> torch.Tensor:
    """Return the (b, k) root of W, given each axis's (m, k) z and (2, b, q, k) B and C."""

    def sum_columns(terms: torch.Tensor) -> torch.Tensor:
        return terms[:, 0] if terms.shape[1] == 1 else terms.sum(1)

    size, covariance = len(values), {}
    for row, (effects, corrections) in enumerate(products):
        total = weights @ values[row].square()
        if effects.shape[1] == 1:
            variance = torch.addcmul(total, effects[:, 0], corrections[:, 0], value=-1)
        else:
            variance = total - sum_columns(effects * corrections)
        covariance[row, row] = variance.clamp_(min=total.mul_(_MIN_RESIDUAL_FRACTION))
        for column in range(row):
            cross_terms = effects * products[column][1] + corrections * products[column][0]
            total = weights @ (values[row] * values[column])
            covariance[row, column] = total.sub(sum_columns(cross_terms), alpha=0.5)
    whitened = [effects for effects, _ in products]
    if size == 1 and whitened[0].shape[1] == 1:
        return covariance[0, 0].rsqrt_().mul_(whitened[0][:, 0])
    ridge = sum(covariance[row, row] for row in range(size)) * (shrinkage + 1e-9) / size
    # Gaussian elimination on V, for all draws and vertices at once.
    squares = torch.zeros_like(covariance[0, 0])
    for pivot in range(size):
        variance = covariance[pivot, pivot] + (ridge if size > 1 else 0)
        squares += sum_columns(whitened[pivot].square()) / variance
        for row in range(pivot + 1, size):
            factor = covariance[row, pivot] / variance
            whitened[row] = whitened[row] - factor[:, None] * whitened[pivot]
            for column in range(pivot + 1, row + 1):
                covariance[row, column] -= factor * covariance[column, pivot]
    return squares.sqrt_()


def compute_orthonormal_basis(columns: torch.Tensor) -> torch.Tensor:
    """Return (n, rank) orthonormal columns with the span of (n, p) `columns` of similar scale."""
    left, singular_values, _ = torch.linalg.svd(columns, full_matrices=False)
    return left[:, singular_values > 1e-9 * columns.norm()]


def average_groups(values: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """Return the (g, k) means of (n, k) `values` over (n,) `groups` that are numbered from 0."""
    counts = groups.bincount()
    totals = values.new_zeros(len(counts), values.shape[1]).index_add_(0, groups, values)
    return totals / counts[:, None]


def varies_within_groups(columns: torch.Tensor, groups: torch.Tensor) -> bool:
    """Return whether any of the (n, q) `columns` differs between two scans of one group."""
    deviations = columns - average_groups(columns, groups)[groups]
    return bool((deviations.norm(dim=0) > 1e-9 * columns.norm(dim=0)).any())


def build_linear_model(
    tested: torch.Tensor, nuisance: torch.Tensor, groups: torch.Tensor, correlation: float = 0
) -> LinearModel:
    """Reduce float64 (n, q) `tested` and (n, p) `nuisance` columns to independent rows.

    Where `tested` is constant within groups, each group is averaged. Otherwise the scans are
    decorrelated for the within-group `correlation`, and each group keeps its projections on the
    tested columns: for two scans with different labels, their difference. An inexact
    `correlation` costs power only.
    """
    labels, groups = groups.unique(return_inverse=True)
    identity = torch.eye(len(groups), dtype=tested.dtype, device=tested.device)
    transform = average_groups(identity, groups)
    if is_within_groups := varies_within_groups(tested, groups):
        counts = groups.bincount().to(tested)
        shrinkage = 1 - ((1 - correlation) / (1 + (counts - 1) * correlation)).sqrt()
        transform = identity - (shrinkage[:, None] * transform)[groups]
    basis = compute_orthonormal_basis(transform @ nuisance)
    reduction = transform - basis @ (basis.T @ transform)
    columns, triangle = torch.linalg.qr(reduction @ tested)
    signs = triangle.diagonal().sign()
    columns, triangle = columns * signs, triangle * signs[:, None]
    if len(triangle) < tested.shape[1] or (triangle.diagonal() <= 1e-7 * tested.norm(dim=0)).any():
        raise InputError("the covariates' means over each group determine the tested term")
    if is_within_groups:
        rows, row_groups = _project_groups(columns, groups)
        reduction, columns, basis = rows @ reduction, rows @ columns, rows @ basis
        labels = labels[row_groups]
    model = LinearModel(reduction, columns, basis, triangle.inverse(), labels, is_within_groups)
    _check_replication(model)
    return model


def _project_groups(
    columns: torch.Tensor, groups: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return (m, n) orthonormal rows that span each group's `columns`, and their (m,) groups."""
    rows, row_groups = [], []
    for group in range(int(groups.max()) + 1):
        is_member = groups == group
        left, singular_values, _ = torch.linalg.svd(columns[is_member], full_matrices=False)
        for direction in left.T[singular_values > 1e-7]:
            rows.append(columns.new_zeros(len(groups)).masked_scatter_(is_member, direction))
            row_groups.append(group)
    return torch.stack(rows), groups.new_tensor(row_groups)


def _check_replication(model: LinearModel) -> None:
    if model.degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM - 1e-6:
        raise InputError(
            f"{len(model.groups.unique())} independent subjects leave "
            f"{max(model.degrees_of_freedom, 0):.0f} degrees of freedom, and a test needs "
            f"{_MIN_DEGREES_OF_FREEDOM}; add subjects or remove covariates"
        )
    if ((model.leverages > 1 - 1e-6) & (model.tested.norm(dim=1) > 1e-6)).any():
        raise InputError(
            "one subject alone determines a coefficient of the tested term, so its variance "
            "cannot be estimated; merge or exclude levels that have a single subject, or list "
            "a column of numbers under `continuous`"
        )


def estimate_correlation(
    values: torch.Tensor, columns: torch.Tensor, groups: torch.Tensor
) -> float:
    """Return the mean within-group correlation of (n, k) `values`, given (n, p) `columns`."""
    groups = groups.unique(return_inverse=True)[1]
    basis, counts = compute_orthonormal_basis(columns), groups.bincount().to(values)
    residuals = torch.nn.functional.normalize(values - basis @ (basis.T @ values), dim=0)
    totals = average_groups(residuals, groups) * counts[:, None]
    variance = residuals.square().sum()
    covariance = (totals.square().sum() - variance) / (counts * (counts - 1)).sum()
    return float((covariance * len(groups) / variance).nan_to_num().clamp(0, _MAX_CORRELATION))
