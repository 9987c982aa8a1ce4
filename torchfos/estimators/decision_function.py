"""A fitted model as plain arrays, with no row of any subject."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from torchfos.base.chunking import Features, project_features
from torchfos.base.errors import InputError
from torchfos.estimators.covariate_adjustment import compute_scales
from torchfos.stats.calibration import Calibration
from torchfos.stats.covariates import CovariateEncoder, Covariates
from torchfos.stats.quadratic_form import QuadraticForm
lazy from torchfos.estimators.blocks.protocol import BlockKind


@dataclass(frozen=True)
class FittedBlock:
    """One block's parameters in a decision function of k projections.

    `mean` is that of the training features, and NaN where they are missing. The (k, ...)
    `direction` is the estimate beta, and `coef` is the functional that projects a subject on it.
    `projection_std` (k,) is the standard deviation of the residualized training projections.
    """

    kind: BlockKind
    mean: torch.Tensor
    direction: torch.Tensor
    coef: torch.Tensor
    projection_std: torch.Tensor


@dataclass(frozen=True)
class DecisionFunction:
    """Scores new subjects. `effects` (1 + q, k) are the mean and covariate effects to subtract.

    `log_scales` (1 + q, k) are any covariate effects on the projections' log standard deviation.
    `calibration` gives the probabilities of classes, or the bias of a predicted target.
    """

    blocks: Mapping[str, FittedBlock]
    encoder: CovariateEncoder
    effects: torch.Tensor
    score_function: QuadraticForm
    log_scales: torch.Tensor | None = None
    calibration: Calibration | None = None

    def compute_projections(
        self, features: Mapping[str, Features], covariates: Covariates | None = None
    ) -> torch.Tensor:
        """Return the (m, k) centered projections of raw `features`, covariates removed."""
        projections = []
        for name, block in self.blocks.items():
            if name not in features:
                raise InputError(f"the model needs {name}, which these subjects lack")
            if features[name].shape[1:] != block.mean.shape:
                raise InputError(
                    f"{name} has shape {tuple(features[name].shape[1:])} for each subject, but the "
                    f"model was fitted to {tuple(block.mean.shape)}"
                )
            projections.append(project_features(features[name], block.coef))
            if len(invalid_rows := (~projections[-1].isfinite().all(1)).nonzero()):
                raise InputError(
                    f"{name} in row {int(invalid_rows[0])} (from 0) is NaN or infinite at vertices "
                    "that the model uses"
                )
        total = torch.stack(projections).sum(0)
        matrix = self.encoder.build_matrix(covariates or Covariates(), len(total))
        return self.adjust_projections(total, matrix)

    def adjust_projections(self, projections: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        """Remove the effects of the (m, 1 + q) design `matrix` from raw (m, k) `projections`."""
        centered = projections - matrix @ self.effects
        return (
            centered
            if self.log_scales is None
            else centered / compute_scales(matrix, self.log_scales)
        )

    def compute_scores(
        self, features: Mapping[str, Features], covariates: Covariates | None = None
    ) -> torch.Tensor:
        """Return (m,) scores for two classes or a target, and (m, K) for K > 2 classes.

        A score above 0 predicts the positive class, and the highest of K its class. The score of
        a target is its prediction.
        """
        return self.score_function(self.compute_projections(features, covariates))
