import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy import optimize

from torchfos.divas.convex_concave import (
    Constraint,
    DualSubproblem,
    QuadraticForms,
    optimize_direction,
)
from torchfos.divas.newton import DualNewton, solve_box_quadratic
from torchfos.divas.search import _can_loadings_bind, build_loading_constraint, find_scores
from torchfos.divas.signal_extraction import Signal, SignalSpace

SUBJECT_COUNT = 14


def make_signal(basis, degrees, loading_degrees=80, vectors=None, values=None):
    vectors = basis if vectors is None else vectors
    values = torch.linspace(2, 1, vectors.shape[1]).double() if values is None else values
    spaces = (SignalSpace(basis, math.radians(angle), 0) for angle in (degrees, loading_degrees))
    return Signal(vectors, values, 1, basis.shape[1], *spaces)


def sample_frame(rng, n, rank):
    return torch.tensor(np.linalg.qr(rng.normal(size=(n, rank))).Q)


@pytest.mark.parametrize("seed", range(6))
def test_dual_newton_matches_dense_lbfgs_with_zero_duality_gap(seed):
    rng, penalty = np.random.default_rng(seed), 0.5 + seed
    excluded, center = sample_frame(rng, SUBJECT_COUNT, 3).split([2, 1], 1)
    center = center[:, 0]
    left_factors = [
        None,
        None,
        1.1 * sample_frame(rng, SUBJECT_COUNT, 9),
        torch.tensor(rng.normal(size=(SUBJECT_COUNT, 20))) / 4,
    ]
    right_factors = [
        sample_frame(rng, SUBJECT_COUNT, 6),
        1.2 * sample_frame(rng, SUBJECT_COUNT, 8),
        None,
        1.5 * sample_frame(rng, SUBJECT_COUNT, 6),
    ]
    problem = DualSubproblem(
        QuadraticForms(left_factors, excluded),
        QuadraticForms(right_factors, excluded),
        center,
        penalty,
    )
    multipliers = torch.zeros(4).double()
    value = DualNewton(multipliers, penalty).step(partial(problem, multipliers))

    identity = torch.eye(SUBJECT_COUNT).double()
    projector = identity - excluded @ excluded.T
    a, b = (
        torch.stack([identity if f is None else projector @ f @ f.T @ projector for f in factors])
        for factors in (left_factors, right_factors)
    )
    objective_term, linear = (
        b[0] @ center,
        torch.cat([torch.zeros(1, SUBJECT_COUNT), b[1:] @ center]),
    )
    constant = torch.cat([-torch.ones(1), linear[1:] @ center])

    def evaluate_primal(weights):
        matrix = penalty * identity + torch.einsum("i,ijk->jk", weights, a)
        v = torch.linalg.solve(matrix, objective_term + penalty * center + weights @ linear)
        cost = objective_term @ (center - 2 * v) + penalty * (v - center).square().sum()
        return v, cost, a @ v @ v - 2 * linear @ v + constant

    angles = torch.full((4,), 0.7, dtype=torch.float64, requires_grad=True)
    lbfgs = torch.optim.LBFGS(
        [angles], 1, 500, tolerance_grad=1e-12, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def evaluate_loss():
        lbfgs.zero_grad()
        weights = penalty * angles.sin() ** 2
        _, cost, violations = evaluate_primal(weights)
        (loss := -cost - weights @ violations).backward()
        return loss

    lbfgs.step(evaluate_loss)
    assert multipliers.max() > 0
    assert torch.allclose(
        problem.solution, evaluate_primal(penalty * angles.sin() ** 2)[0], atol=1e-6
    )
    _, cost, violations = evaluate_primal(multipliers)
    assert -value == pytest.approx(float(cost + penalty * violations.clamp(min=0).sum()), abs=1e-7)


def test_box_quadratic_matches_bounded_least_squares():
    rng = np.random.default_rng(0)
    for _ in range(200):
        size = rng.integers(1, 9)
        root, target = rng.normal(size=(rng.integers(1, 12), size)), rng.normal(size=size)
        target, start = 3 * root @ target, rng.choice([0, 0.4, 2], size)
        arguments = map(torch.tensor, (root.T @ root, root.T @ (root @ start - target), start))
        result = solve_box_quadratic(*arguments, 2).numpy()
        expected_cost = optimize.lsq_linear(root, target, (0, 2), "bvls").cost
        assert np.sum((root @ result - target) ** 2) / 2 == pytest.approx(expected_cost, abs=1e-6)


@pytest.mark.parametrize(("separation", "expected"), [(20, 10), (30, 12), (38, None)])
def test_direction_between_two_lines_stops_at_tighter_bound(separation, expected):
    axes, angle = torch.eye(5).double(), math.radians(separation)
    first = axes[:, :1]
    second = first * math.cos(angle) + axes[:, 1:2] * math.sin(angle)
    bounds = zip((first, second), np.cos(np.radians([12, 24])), strict=True)
    constraints = [Constraint(None, line / cosine) for line, cosine in bounds]
    start = torch.nn.functional.normalize((first + second)[:, 0], dim=0)
    result = optimize_direction(torch.cat([first, second], 1), constraints, start, axes[:, 4:])
    assert (None if result is None else math.degrees(result[0].acos())) == pytest.approx(
        expected, abs=0.15
    )


@pytest.mark.parametrize("seed", range(2))
def test_directions_in_high_rank_spaces_satisfy_all_constraints(seed):
    rng, n = np.random.default_rng(seed), 40
    frames, values = [sample_frame(rng, n, 25) for _ in range(3)], torch.linspace(3, 1, 25).double()
    signals = [
        make_signal(vectors[:, :rank], bound, loading_bound, vectors, values)
        for vectors, rank, bound, loading_bound in zip(
            frames, (14, 12, 8), (14, 27, 35), (80, 9, 15), strict=True
        )
    ]
    result = find_scores(signals)
    assert any(len(collection) > 1 for collection in result)
    for collection, scores in result.items():
        nested = torch.cat([s for c, s in result.items() if set(collection) <= set(c)], 1)
        gram = nested.T @ scores
        assert torch.allclose(gram, torch.eye(len(gram)).double()[:, -scores.shape[1] :], atol=1e-9)
        for block, block_signal in enumerate(signals):
            score_ratios = (block_signal.scores.basis.T @ scores).square().sum(0) / math.cos(
                block_signal.scores.bound
            ) ** 2
            if block not in collection:
                assert (score_ratios < 1.002).all()
                continue
            loadings = ((block_signal.vectors * values).T @ scores).square()
            loading_ratios = loadings[: block_signal.rank].sum(0) / loadings.sum(0)
            assert (score_ratios > 0.999).all()
            assert (loading_ratios > 0.998 * math.cos(block_signal.loadings.bound) ** 2).all()
        for other_collection, other_scores in result.items():
            if len(other_collection) > len(collection) and not set(collection) < set(
                other_collection
            ):
                assert ((other_scores.T @ scores).square().sum(0) < 0.501).all()


@pytest.mark.parametrize("loading_degrees", [10, 16, 16.2, 40])
def test_loading_constraint_is_skipped_only_if_redundant(loading_degrees):
    vectors, values = torch.eye(4).double(), torch.tensor([9.0, 4, 2, 1]).double()
    block = make_signal(vectors[:, :2], 30, loading_degrees, vectors, values)
    extreme_score = vectors[1] * math.cos(math.radians(30)) + vectors[2] * math.sin(
        math.radians(30)
    )
    assert _can_loadings_bind(block) != build_loading_constraint(block, extreme_score).is_satisfied(
        extreme_score, 0
    )
