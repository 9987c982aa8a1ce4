"""The FLDA objective (15) as a torch module, and its minimizer.

    f(c) = (1/n) |P (y - sum_b A_b c_b)|^2 + sum_b lambda_b c_b' D_b c_b

P removes the intercept and the covariates. For a map, A = X M and D = S M~^-1 S + epsilon M; for
shape, A = D = Sigma. Half the Hessian, H = A'PA / n + lambda D, has the inverse

    H^-1 = E - E A'P (P K P + nI)^-1 P A E,   E = (lambda D)^-1,   K = sum_b A_b E_b A_b',

which preconditions conjugate gradients: they only have to remove its rounding errors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torchfos.base.errors import InputError

type BlockVector = list[torch.Tensor]
"""A vector with one component per term."""


class ObjectiveTerm(torch.nn.Module, ABC):
    """One block's term. `forward` applies A, and `gram` is the (n, n) A D^-1 A'."""

    def __init__(self, gram: torch.Tensor) -> None:
        super().__init__()
        self.gram = torch.nn.Buffer(gram)

    @abstractmethod
    def apply_adjoint(self, weights: torch.Tensor) -> torch.Tensor:
        """Return A'w for (n,) `weights`, with the adjoint taken in the term's inner product."""

    @abstractmethod
    def apply_penalty(self, variables: torch.Tensor) -> torch.Tensor:
        """Return D c."""

    @abstractmethod
    def solve_penalty(self, vector: torch.Tensor) -> torch.Tensor:
        """Return D^-1 v."""

    def compute_inner_product(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return first @ second


class GramTerm(ObjectiveTerm):
    """Dual weights as variables. In the inner product u' Sigma v, no singular Sigma is inverted."""

    def forward(self, variables: torch.Tensor) -> torch.Tensor:
        return self.gram @ variables

    def apply_adjoint(self, weights: torch.Tensor) -> torch.Tensor:
        return weights

    def apply_penalty(self, variables: torch.Tensor) -> torch.Tensor:
        return variables

    def solve_penalty(self, vector: torch.Tensor) -> torch.Tensor:
        return vector

    def compute_inner_product(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return first @ self.gram @ second


@dataclass(frozen=True)
class ConvergenceInfo:
    """`residual` is the preconditioned gradient's norm, relative to its value at zero.

    It estimates the relative error of the solution in the objective's norm.
    """

    iteration_count: int
    residual: float


class FLDAObjective(torch.nn.Module):
    """The objective of FLDA. Calling it returns its differentiable value at `variables`.

    Parameters
    ----------
    terms : sequence of ObjectiveTerm
        One per block, from `block.build_term(gram, candidate)`.
    penalties : sequence of float
        The weight lambda of each term's penalty.
    targets : (n,) float64 tensor
        For two classes, -n / n1 and n / n2.
    basis : (n, q) float64 tensor, optional
        Orthonormal columns that span the intercept and the covariates; by default the intercept.
    subjects : (n,) boolean tensor, optional
        The training subjects; by default all. `basis` must be 0 for the others.

    Attributes
    ----------
    variables : ParameterList
        For each term, a map direction's values at the used vertices, or the (n,) dual weights.
    """

    def __init__(
        self,
        terms: Sequence[ObjectiveTerm],
        penalties: Sequence[float],
        targets: torch.Tensor,
        basis: torch.Tensor | None = None,
        subjects: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        subjects = torch.ones_like(targets) if subjects is None else subjects.to(targets)
        self.training_size = int(subjects.sum())
        if basis is None:
            basis = subjects[:, None] / math.sqrt(self.training_size)
        self.terms = torch.nn.ModuleList(terms)
        self._weighted_terms = list(zip(terms, penalties, strict=True))
        self.targets = torch.nn.Buffer(targets)
        self.basis = torch.nn.Buffer(basis.to(targets))
        self.subjects = torch.nn.Buffer(subjects)
        self.variables = torch.nn.ParameterList(map(torch.zeros_like, self._apply_adjoint(targets)))

    def forward(self) -> torch.Tensor:
        variables = list(self.variables)
        residuals = self._remove_covariates(self.targets - self._predict_targets(variables))
        penalty = self._compute_inner_product(variables, self._apply_penalty(variables))
        return residuals.square().sum() / self.training_size + penalty

    @torch.no_grad()
    def minimize(self, tolerance: float = 1e-9, max_iterations: int = 20) -> ConvergenceInfo:
        """Set `variables` to the minimizer, by preconditioned conjugate gradients.

        Raises `InputError` if rounding errors keep the relative residual above 1e-4.
        """
        kernel = self.targets.new_zeros(len(self.targets), len(self.targets))
        for term, penalty in self._weighted_terms:
            kernel.add_(term.gram, alpha=1 / penalty)
        system = self._remove_covariates(self._remove_covariates(kernel).T)
        system.diagonal().add_(self.training_size)
        factor, dot = torch.linalg.lu_factor(system), self._compute_inner_product

        def solve_dual(values: torch.Tensor) -> BlockVector:
            dual = torch.linalg.lu_solve(*factor, self._remove_covariates(values)[:, None])[:, 0]
            return self._apply_adjoint(self._remove_covariates(dual))

        def apply_preconditioner(vector: BlockVector) -> BlockVector:
            correction = solve_dual(self._predict_targets(self._solve_penalty(vector)))
            return self._solve_penalty(_add_scaled(vector, correction, -1))

        def apply_hessian(vector: BlockVector) -> BlockVector:
            data_part = self._apply_adjoint(self._remove_covariates(self._predict_targets(vector)))
            return _add_scaled(self._apply_penalty(vector), data_part, 1 / self.training_size)

        # The dual solution equals H^-1 right_side, but is computed without cancellation.
        variables = self._solve_penalty(solve_dual(self.targets))
        right_side = self._apply_adjoint(self._remove_covariates(self.targets) / self.training_size)
        scale = abs(float(dot(right_side, variables))) or 1.0

        best, previous_energy = ConvergenceInfo(0, math.inf), math.inf
        direction = [torch.zeros_like(component) for component in variables]
        for iteration in range(max_iterations + 1):
            # Recomputed instead of updated, so that it measures the error of `variables` exactly.
            residual = _add_scaled(right_side, apply_hessian(variables), -1)
            step = apply_preconditioner(residual)
            energy = abs(float(dot(residual, step)))
            if (relative_residual := math.sqrt(energy / scale)) < best.residual:
                best = ConvergenceInfo(iteration, relative_residual)
                for parameter, values in zip(self.variables, variables, strict=True):
                    parameter.copy_(values)
            if best.residual <= tolerance:
                break
            direction = _add_scaled(step, direction, energy / previous_energy)
            step_size = float(dot(residual, direction) / dot(direction, apply_hessian(direction)))
            variables, previous_energy = _add_scaled(variables, direction, step_size), energy
        if best.residual > max(tolerance, 1e-4):
            raise InputError(
                f"the fit did not converge (relative residual {best.residual:.1g}): a penalty or "
                "epsilon is too small for these data; increase it, or omit it to tune it"
            )
        return best

    def _remove_covariates(self, values: torch.Tensor) -> torch.Tensor:
        """Apply P to (n,) or (n, k) `values`."""
        mask = self.subjects if values.ndim == 1 else self.subjects[:, None]
        return mask * values - self.basis @ (self.basis.T @ values)

    def _predict_targets(self, variables: BlockVector) -> torch.Tensor:
        return torch.stack([term(c) for term, c in zip(self.terms, variables, strict=True)]).sum(0)

    def _apply_adjoint(self, weights: torch.Tensor) -> BlockVector:
        return [term.apply_adjoint(weights) for term, _ in self._weighted_terms]

    def _apply_penalty(self, variables: BlockVector) -> BlockVector:
        pairs = zip(self._weighted_terms, variables, strict=True)
        return [penalty * term.apply_penalty(c) for (term, penalty), c in pairs]

    def _solve_penalty(self, vector: BlockVector) -> BlockVector:
        pairs = zip(self._weighted_terms, vector, strict=True)
        return [term.solve_penalty(v) / penalty for (term, penalty), v in pairs]

    def _compute_inner_product(self, first: BlockVector, second: BlockVector) -> torch.Tensor:
        triples = zip(self._weighted_terms, first, second, strict=True)
        return torch.stack([term.compute_inner_product(u, v) for (term, _), u, v in triples]).sum()


def _add_scaled(first: BlockVector, second: BlockVector, scale: float) -> BlockVector:
    return [u + scale * v for u, v in zip(first, second, strict=True)]
