"""The step along each direction that changes the score by one standard deviation."""

from collections.abc import Mapping

import numpy as np
import torch

from torchfos.base.chunking import project_features
from torchfos.estimators.analysis import Analysis
from torchfos.estimators.blocks.protocol import Block
from torchfos.estimators.final_fit import compute_axis_weights
from torchfos.lddmm.shape_space import ShapeSpace
from torchfos.lddmm.velocity_inversion import solve_momenta
from torchfos.results.fit_result import exceeds_chance
from torchfos.stats.covariates import Residualizer
from torchfos.workflows.blocks import SHAPE, SHAPE_SLOPE, SIZE, SIZE_SLOPE


def compute_unit_steps(
    analysis: Analysis, blocks: Mapping[str, Block], space: ShapeSpace | None
) -> list[dict[str, torch.Tensor]]:
    """Return, for each axis, the change of (s, 3) momenta and of each (s,) map per step.

    Shape and log size are measured by their part of the score, and the maps by theirs: a block that
    contributes little would need implausible changes to move the whole score.
    """
    gradients = compute_axis_weights(analysis.fit.decision_function.score_function)
    return [_compute_axis_steps(analysis, blocks, space, gradient) for gradient in gradients]


def _compute_axis_steps(
    analysis: Analysis,
    blocks: Mapping[str, Block],
    space: ShapeSpace | None,
    gradient: torch.Tensor,
) -> dict[str, torch.Tensor]:
    fitted = analysis.fit.decision_function.blocks.items()
    residualize = Residualizer(analysis.design.covariates, np.ones(len(analysis.outcome)))
    directions = {name: torch.tensordot(gradient, block.direction, 1) for name, block in fitted}
    coefs = {name: torch.tensordot(gradient, block.coef, 1) for name, block in fitted}
    for name, block in blocks.items():
        if space and block.kind == "shape":
            points = space.template.vertices.to(space.device)
            directions[name] = solve_momenta(points, directions[name], space.kernel, space.backend)
    # Sizes vary by far more than local shape, so a chance difference would hide the latter.
    size_metrics = {
        SIZE: analysis.size_metrics,
        SIZE_SLOPE: analysis.single_block_metrics.get(SIZE_SLOPE),
    }
    steps = {
        name: torch.zeros_like(directions[name])
        for name, metrics in size_metrics.items()
        if name in blocks and not exceeds_chance(metrics)
    }
    map_names = [name for name, block in blocks.items() if block.kind == "map"]
    for group in ((SHAPE, SIZE), (SHAPE_SLOPE, SIZE_SLOPE), map_names):
        names = [name for name in group if name in blocks and name not in steps]
        scores = {
            n: residualize(project_features(blocks[n].features, coefs[n][None])) for n in names
        }
        for name, score in scores.items():  # By standard deviation, so that units do not matter.
            fraction = score.std() / sum(other.std() for other in scores.values())
            slope = float((directions[name] * coefs[name]).sum())
            increment = float(fraction * torch.stack(list(scores.values())).sum(0).std())
            steps[name] = directions[name] * (increment / slope if slope else 0)
    return {name: steps[name] for name in blocks}
