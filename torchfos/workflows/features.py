"""New subjects in the terms of a model: the features of its blocks, and its covariates."""

from dataclasses import dataclass

import numpy as np
import torch

from torchfos.base.errors import InputError
from torchfos.cohort.cohort import Cohort
from torchfos.execution.resources import use_execution_context
from torchfos.stats.covariates import Covariates
from torchfos.store.model import ModelParameters
from torchfos.store.registrations import RegistrationStore
from torchfos.workflows.blocks import SHAPE, SHAPE_SLOPE, SIZE, SIZE_SLOPE
from torchfos.workflows.compatibility import build_model_covariates, check_compatibility
from torchfos.workflows.longitudinal import summarize_people
from torchfos.workflows.registered_cohort import RegisteredCohort, build_registered_cohort


@dataclass(frozen=True, eq=False)
class SubjectFeatures:
    """The (m, ...) `features` of each block, for the m scans or people of `registered`."""

    registered: RegisteredCohort
    features: dict[str, torch.Tensor]
    covariates: Covariates

    def compute_scores(self, model: ModelParameters) -> np.ndarray:
        return model.classifier.compute_scores(self.features, self.covariates).numpy()


def extract_features(
    model: ModelParameters, cohort: Cohort, store: RegistrationStore | None = None
) -> SubjectFeatures:
    """Check the subjects against the model, and register those that `store` lacks."""
    check_compatibility(model, cohort)
    with use_execution_context():
        registered = build_registered_cohort(cohort, model.space, store)
    if registered.shapes and registered.shapes.failures:
        raise InputError(*registered.shapes.failures.values())
    features = {}
    if model.schedule:
        registered = summarize_people(registered, model.schedule, model.dilation)
        if slopes := registered.shape_slopes:
            features = {SHAPE_SLOPE: slopes.momenta, SIZE_SLOPE: slopes.log_sizes[:, None]}
    features |= registered.maps
    if shapes := registered.shapes:
        features[SHAPE] = shapes.momenta
        if shapes.space.size:
            features[SIZE] = shapes.sizes.log()[:, None]
    return SubjectFeatures(registered, features, build_model_covariates(model, registered.metadata))
