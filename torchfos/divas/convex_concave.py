"""The optimization of one direction: maximize v'Qv over unit v, subject to v'A_i v <= v'B_i v.

The penalty convex-concave procedure replaces each v'B_i v by its tangent at the current unit
vector u, which gives convex g_i(v) = v'A_i v - 2 u'B_i v + u'B_i u. It adds g_0 = |v|^2 - 1, solves

    min  u'Qu - 2 u'Qv + tau |v - u|^2 + tau sum_i max(0, g_i(v)),

normalizes the solution and increases tau. The subproblem is solved through its dual, which has one
multiplier in [0, tau] for each constraint.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from torchfos.divas.newton import DualNewton, Evaluation
from torchfos.divas.subspaces import project_to_complement

INITIAL_PENALTY = 0.5
PENALTY_GROWTH = 1.05
MAX_STEPS = 49
CONVERGENCE_TOLERANCE = 1e-3  # on the slacks and the change in value, in two consecutive steps
CONSTRAINT_TOLERANCE = 1e-3  # on each original constraint, in relative squared cosine


@dataclass(frozen=True)
class Constraint:
    """v'FF'v <= v'GG'v, with F `left_factor` and G `right_factor`; None is the identity."""

    left_factor: torch.Tensor | None
    right_factor: torch.Tensor | None

    def is_satisfied(self, directions: torch.Tensor, tolerance: float) -> torch.Tensor:
        """Return whether each (..., n) unit direction is feasible, to a relative `tolerance`."""
        left_values, right_values = (
            directions.new_ones(()) if factor is None else (directions @ factor).square().sum(-1)
            for factor in (self.left_factor, self.right_factor)
        )
        return (1 - tolerance) * left_values <= right_values


class QuadraticForms:
    """Implicit matrices M_i, each F_i F_i' or the identity, on the complement of `excluded`."""

    def __init__(self, factors: Sequence[torch.Tensor | None], excluded: torch.Tensor) -> None:
        matrices = [excluded[:, :0] if factor is None else factor for factor in factors]
        self.rows = project_to_complement(torch.cat(matrices, 1), excluded).T.contiguous()  # (q, n)
        self.identity_mask = excluded.new_tensor([factor is None for factor in factors])  # (c,)
        row_counts = torch.tensor([matrix.shape[1] for matrix in matrices], device=excluded.device)
        identity = torch.eye(len(matrices)).to(excluded)
        self.membership = identity.repeat_interleave(row_counts, dim=1)  # (c, q)
        self._gram_cache: dict[tuple[bool, ...], tuple[torch.Tensor, ...]] = {}

    def multiply_vector(self, vector: torch.Tensor) -> torch.Tensor:
        """Return every M_i v, (c, n)."""
        products = (self.membership * (self.rows @ vector)) @ self.rows
        return products.addr_(self.identity_mask, vector)

    def make_solver(
        self, shift: float, weights: torch.Tensor
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        """Return a function that applies (shift + sum_i weights_i M_i)^-1 to (k, n) rows."""
        shift += float(weights @ self.identity_mask)
        active_set = tuple((weights > self.identity_mask * weights).tolist())
        if not any(active_set):
            return lambda vectors: vectors / shift
        # The active set is small and rarely changes, and Woodbury's identity needs only the Gram
        # matrix of its factors.
        if active_set not in self._gram_cache:
            is_active = weights.new_tensor(active_set) @ self.membership > 0
            rows = self.rows[is_active]
            self._gram_cache[active_set] = rows, self.membership[:, is_active], rows @ rows.T
        rows, membership, gram = self._gram_cache[active_set]
        factor = torch.linalg.cholesky(gram + torch.diag(shift / (weights @ membership)))
        return lambda vectors: (
            (vectors - torch.cholesky_solve(rows @ vectors.T, factor).T @ rows) / shift
        )


class DualSubproblem:
    """The negated dual of the convex subproblem at the unit vector `center`.

    With g_i = v'A_i v - 2 b_i'v + c_i, the multipliers l give H = tau + sum l_i A_i,
    h = Qu + tau u + sum l_i b_i and v = H^-1 h. The function is h'v - l'c; its gradient is -g(v),
    and its Hessian 2 J H^-1 J', where J has the rows A_i v - b_i.
    """

    def __init__(
        self, convex: QuadraticForms, concave: QuadraticForms, center: torch.Tensor, penalty: float
    ) -> None:
        """`concave` holds Q and then each B_i; `convex` the identity and then each A_i."""
        self.convex, self.penalty = convex, penalty
        self.linear_terms = concave.multiply_vector(center)
        self.constants = self.linear_terms @ center
        self.objective_term = self.linear_terms[0] + penalty * center
        self.offset = float(self.constants[0]) + penalty
        self.linear_terms[0], self.constants[0] = 0, -1
        self.solution, self.violations = center, torch.zeros_like(self.constants)

    def __call__(self, multipliers: torch.Tensor) -> Evaluation:
        """Evaluate the dual at `multipliers`; store v in `solution` and g(v) in `violations`."""
        solve_system = self.convex.make_solver(self.penalty, multipliers)
        right_hand_side = torch.addmv(self.objective_term, self.linear_terms.T, multipliers)
        self.solution = solve_system(right_hand_side[None])[0]
        jacobian = self.convex.multiply_vector(self.solution).sub_(self.linear_terms)
        self.violations = torch.addmv(self.constants, jacobian - self.linear_terms, self.solution)
        value = float(right_hand_side @ self.solution - multipliers @ self.constants) - self.offset
        return value, -self.violations, lambda: 2 * solve_system(jacobian) @ jacobian.T


def optimize_direction(
    objective_factor: torch.Tensor,
    constraints: Sequence[Constraint],
    start: torch.Tensor,
    excluded: torch.Tensor,
) -> torch.Tensor | None:
    """Return a feasible (n,) unit direction, or None if the procedure finds none.

    Q is `objective_factor` times its transpose. The direction is orthogonal to the orthonormal
    (n, k) `excluded`, as `start` must be.
    """
    convex = QuadraticForms([None, *(c.left_factor for c in constraints)], excluded)
    concave = QuadraticForms([objective_factor, *(c.right_factor for c in constraints)], excluded)
    multipliers = start.new_zeros(1 + len(constraints))
    optimizer = DualNewton(multipliers, INITIAL_PENALTY)
    direction, value, converged_step_count = start, math.inf, 0
    for step in range(MAX_STEPS):
        penalty = optimizer.param_groups[0]["upper"] = INITIAL_PENALTY * PENALTY_GROWTH**step
        dual = DualSubproblem(convex, concave, direction, penalty)
        previous_value, value = value, optimizer.step(partial(dual, multipliers))
        slack = dual.violations.clamp(min=0).sum() + (dual.solution - direction).square().sum()
        # Feasibility alone is no stopping rule: early iterates are biased to the tightest bound.
        is_converged = max(float(slack), abs(value - previous_value)) <= CONVERGENCE_TOLERANCE
        converged_step_count = converged_step_count + 1 if is_converged else 0
        direction = dual.solution / dual.solution.norm()
        if converged_step_count == 2:
            break
        multipliers *= PENALTY_GROWTH  # multipliers at the upper bound tend to stay there
    is_feasible = all(c.is_satisfied(direction, CONSTRAINT_TOLERANCE) for c in constraints)
    return direction if is_feasible else None
