"""Statistics of anatomical surfaces and the maps on them."""

import os

lazy import torchfos.nn as nn
lazy from torchfos.base.errors import InputError
lazy from torchfos.cohort.cohort import Cohort
lazy from torchfos.divas.estimator import DIVAS
lazy from torchfos.estimators.objective import FLDAObjective
lazy from torchfos.estimators.sklearn_api import FLDA, FQDA, FunctionalRegressor
lazy from torchfos.evaluation.comparison import compare
lazy from torchfos.io.converters import as_surface
lazy from torchfos.io.maps import read_map
lazy from torchfos.io.segmentations import read_segmentation
lazy from torchfos.io.surfaces import read_surface
lazy from torchfos.kernels.gaussian import GaussianKernel
lazy from torchfos.lddmm.deformation import Deformation
lazy from torchfos.lddmm.registration import register
lazy from torchfos.lddmm.rigid import align_procrustes, align_rigid
lazy from torchfos.lddmm.shooting import shoot
lazy from torchfos.lddmm.template import estimate_template
lazy from torchfos.mesh.surface import Surface
lazy from torchfos.workflows.api import fit
lazy from torchfos.workflows.divas.run import run_divas
lazy from torchfos.workflows.glm import fit_glm
lazy from torchfos.workflows.label_free import register_cohort
lazy from torchfos.workflows.model import Model, load
lazy from torchfos.workflows.pca import fit_pca
lazy from torchfos.workflows.report import regenerate_report

# PyTorch's threads would spin for milliseconds as they wait for one another, which makes a fit ten
# times slower once any other program wants a core. This counts if PyTorch is not yet loaded.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")

__version__ = "0.1.0"

__all__ = [
    "DIVAS",
    "FLDA",
    "FQDA",
    "Cohort",
    "Deformation",
    "FLDAObjective",
    "FunctionalRegressor",
    "GaussianKernel",
    "InputError",
    "Model",
    "Surface",
    "align_procrustes",
    "align_rigid",
    "as_surface",
    "compare",
    "estimate_template",
    "fit",
    "fit_glm",
    "fit_pca",
    "load",
    "nn",
    "read_map",
    "read_segmentation",
    "read_surface",
    "regenerate_report",
    "register",
    "register_cohort",
    "run_divas",
    "shoot",
]
