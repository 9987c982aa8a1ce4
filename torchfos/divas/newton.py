"""Newton's method for a smooth convex function of a few variables with box constraints."""

from collections.abc import Callable
from typing import Any

import torch

# The value at the current parameter, its (c,) gradient, and a function for its (c, c) Hessian.
type Evaluation = tuple[float, torch.Tensor, Callable[[], torch.Tensor]]

MAX_ITERATIONS = 50
MAX_BACKTRACKING_STEPS = 30


class DualNewton(torch.optim.Optimizer):
    """Minimizer over one (c,) tensor of multipliers, each in [0, `upper`].

    As with `torch.optim.LBFGS`, one `step` runs to convergence and calls its closure many times.
    Each iteration minimizes the quadratic model over the box, then backtracks. The closure's
    last call is at the solution. A schedule may raise `param_groups[0]["upper"]` between steps.
    """

    def __init__(self, multipliers: torch.Tensor, upper: float, tolerance: float = 1e-9) -> None:
        super().__init__([multipliers], {"upper": upper, "tolerance": tolerance})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # The inherited method imports torch's compiler, which takes longer than most fits.
        self.param_groups.append(self.defaults | param_group)

    def step(self, closure: Callable[[], Evaluation]) -> float:  # type: ignore[override]
        """Move the multipliers to the minimum, and return its value."""
        (group,) = self.param_groups
        (point,), upper = group["params"], group["upper"]
        point.clamp_(0, upper)
        value, gradient, compute_hessian = closure()
        for _ in range(MAX_ITERATIONS):
            if ((point - gradient).clamp_(0, upper) - point).abs_().max() <= group["tolerance"]:
                break
            start, start_value = point.clone(), value
            direction = solve_box_quadratic(compute_hessian(), gradient, start, upper) - start
            derivative, rounding_error = float(gradient @ direction), 1e-13 * (abs(value) + upper)
            for backtracking_step in range(MAX_BACKTRACKING_STEPS):
                step_size = 0.5**backtracking_step
                torch.add(start, direction, alpha=step_size, out=point).clamp_(0, upper)
                value, gradient, compute_hessian = closure()
                if value <= start_value + 1e-4 * step_size * derivative + rounding_error:
                    break
            if -derivative <= rounding_error:
                break
        return value


def solve_box_quadratic(
    hessian: torch.Tensor, gradient: torch.Tensor, point: torch.Tensor, upper: float
) -> torch.Tensor:
    """Minimize over [0, upper]^c the quadratic with `hessian` and `gradient` at `point`.

    The active set is determined by block principal pivoting.
    """
    variable_count = len(point)
    identity = torch.eye(variable_count, dtype=point.dtype, device=point.device)
    # Constraints may be parallel; the ridge keeps the systems regular and moves no fixed point.
    hessian = hessian + (1e-10 * float(hessian.trace()) + 1e-30) * identity
    linear_term = hessian @ point - gradient
    is_upper = (point >= upper) & (gradient < 0)
    is_free = ~is_upper & ((point > 0) | (gradient < 0))
    for iteration in range(20 * variable_count):
        system = torch.where(is_free[:, None], hessian, identity)
        right_hand_side = torch.where(is_free, linear_term, is_upper.to(point) * upper)
        solution = torch.linalg.solve(system, right_hand_side)
        gradient = hessian @ solution - linear_term
        is_descent = torch.where(is_upper, gradient > 0, gradient < 0)
        is_violated = torch.where(is_free, (solution < 0) | (solution > upper), is_descent)
        if not is_violated.any():
            break
        if iteration > 2:
            is_violated &= is_violated.cumsum(0) == 1  # single pivots cannot cycle
        is_upper = torch.where(is_violated, is_free & (solution > upper), is_upper)
        is_free ^= is_violated
    return solution.clamp_(0, upper)
