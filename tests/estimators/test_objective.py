import numpy as np
import pytest
import scipy.linalg
import torch
from helpers.reference_flda import (
    SPHERE,
    build_dense_matrices,
    compute_fisher_targets,
    simulate_maps,
    solve_ridge,
)

from torchfos import FLDAObjective, InputError
from torchfos.estimators.blocks.map_block import MapBlock
from torchfos.estimators.blocks.tabular_block import TabularBlock


def build_problem(error=0.0):
    """Combine a map and a block of rank 5. `error` perturbs the preconditioner's Gram matrix."""
    X, y = simulate_maps()
    table = np.random.default_rng(1).normal(size=(40, 5)) + y[:, None]
    table = (table - table.mean(0)) / table.std(0, ddof=1)
    blocks = MapBlock(SPHERE, X, epsilon=0.5), TabularBlock(table)
    grams = blocks[0].compute_gram(0) * (1 + error), blocks[1].compute_gram(0)
    terms = [block.build_term(gram, 0) for block, gram in zip(blocks, grams, strict=True)]
    mass, roughness = build_dense_matrices(SPHERE, 0.5)
    design = np.hstack([(X - X.mean(0)) @ mass, table])
    penalty = scipy.linalg.block_diag(1e-3 * roughness, 0.2 * np.eye(5))
    minimizer = solve_ridge(design, compute_fisher_targets(y), penalty)
    minimum = (
        np.mean((compute_fisher_targets(y) - design @ minimizer) ** 2)
        + minimizer @ penalty @ minimizer
    )
    return (
        FLDAObjective(terms, [1e-3, 0.2], torch.tensor(compute_fisher_targets(y))),
        table,
        minimizer,
        minimum,
    )


@pytest.mark.parametrize("error", [0.0, 0.05])
def test_conjugate_gradients_reach_dense_minimum(error):
    objective, table, minimizer, minimum = build_problem(error)
    convergence = objective.minimize()
    assert convergence.residual < 1e-9
    assert (convergence.iteration_count > 1) == (error > 0)
    vertices, weights = (variables.detach().numpy() for variables in objective.variables)
    np.testing.assert_allclose(np.r_[vertices, table.T @ weights], minimizer, atol=1e-7)
    assert objective().item() == pytest.approx(minimum)


def test_gradient_vanishes_only_at_minimum():
    objective, *_ = build_problem()

    def compute_gradient_norm():
        return torch.cat(torch.autograd.grad(objective(), list(objective.parameters()))).norm()

    assert compute_gradient_norm() > 1
    objective.minimize()
    assert compute_gradient_norm() < 1e-9


def test_unconverged_fit_raises_input_error():
    with pytest.raises(InputError, match="did not converge"):
        build_problem(0.3)[0].minimize(max_iterations=0)
