"""A statistical model of shape and maps, fitted without labels.

Shapes are compared by their velocities K p, as an RMS over the template's area. A mode is a sum of
the subjects' momenta p, so shooting along it gives a diffeomorphic image of the template.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from torchfos.base.chunking import compute_weighted_sums
from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list
from torchfos.cohort.cohort import Cohort
from torchfos.cohort.plausibility.baselines import Baselines
from torchfos.cohort.plausibility.check import ModelReference, check_plausibility
from torchfos.config.settings import RegistrationSettings
from torchfos.estimators.blocks.field_block import FieldBlock
from torchfos.estimators.pca import GramPca, fit_gram_pca
from torchfos.execution.resources import use_execution_context
from torchfos.mesh.surface import Surface
from torchfos.results.pca_result import JOINT, PcaResult, build_score_table
from torchfos.results.surface_maps import TRAJECTORY_EXTENT_SD, BlockTrajectory, OrientedSurface
from torchfos.store.registrations import RegistrationStore
from torchfos.workflows.blocks import SHAPE
from torchfos.workflows.check import CheckedStudy
from torchfos.workflows.compatibility import check_mesh
from torchfos.workflows.registered_cohort import RegisteredCohort, build_registered_cohort

_MAX_MODE_COUNT = 200
_MIN_RELATIVE_DEVIATION = 1e-6  # Less is rounding in float32.


@dataclass(frozen=True, eq=False, repr=False)
class PcaModel(PcaResult):
    """What `fit_pca` returns. `scores`, `variance`, `distances` and `associations` are tables.

    Attributes
    ----------
    registered : RegisteredCohort
    fields : dict of FieldBlock
        The velocities under `shape`, and each map.
    field_weights : dict of dicts
        For each block, the factor of each field's Gram matrix.
    baselines, registration
        What new subjects are checked against, and with which settings.
    """

    registered: RegisteredCohort
    fields: dict[str, FieldBlock]
    field_weights: dict[str, dict[str, float]]
    baselines: Baselines
    registration: RegistrationSettings

    def __repr__(self) -> str:
        return f"<PcaModel: {len(self.ids):,} subjects; {', '.join(self.blocks)}>"

    def synthesize(
        self, deviations: Sequence[float] = (), block: str | None = None
    ) -> tuple[Surface, dict[str, torch.Tensor]]:
        """Return the surface and (s,) maps at these standard `deviations` of the first modes.

        `block` is by default the first: `shape`, if there is one. Other blocks are at their mean.
        """
        block = block or next(iter(self.blocks))
        if block not in self.blocks:
            raise InputError(f"block: '{block}' is not one of {format_list(self.blocks)}")
        if len(deviations) > (mode_count := len(self.blocks[block].variances)):
            raise InputError(f"deviations: '{block}' has only {mode_count} modes")
        steps = _compute_step_weights(self.blocks[block], len(deviations))
        mean = torch.full((len(self.ids), 1), 1 / len(self.ids), dtype=torch.float64)
        moved = mean + steps @ torch.tensor(deviations, dtype=torch.float64)[:, None]
        weights = {n: moved if n in self.field_weights[block] else mean for n in self.fields}
        maps = {n: _combine_fields(self.fields[n], weights[n])[0] for n in self.registered.maps}
        return _shoot_combination(self.registered, weights.get(SHAPE, mean)), maps

    def transform(self, cohort: Cohort, store: RegistrationStore | None = None) -> pd.DataFrame:
        """Return the `scores` of new subjects, and each block's `residual` and `mahalanobis`.

        Each subject is aligned and registered on its own, unless `store` has its registration.
        """
        space = self.registered.shapes.space if self.registered.shapes else None
        if not isinstance(cohort, Cohort):
            raise InputError("give the subjects as a Cohort, such as `Cohort.from_study(path)`")
        if missing := self.fields.keys() - {*cohort.maps, *[SHAPE] * cohort.has_shape}:
            raise InputError(f"the model needs {format_list(sorted(missing))}, which these lack")
        if not space or space.has_correspondence:
            check_mesh(self.registered.template, space, cohort)
        mean_maps = {
            name: self.fields[name].mean.where(self.fields[name].weights > 0, torch.nan)
            for name in self.registered.maps
        }
        template, uses_size = (space.template, space.size is None) if space else (None, False)
        reference = ModelReference(self.baselines, template, mean_maps, uses_size)
        check_plausibility(cohort, self.registration, reference)
        with use_execution_context():
            subjects = build_registered_cohort(cohort, space, store)
        if subjects.shapes and subjects.shapes.failures:
            raise InputError(*subjects.shapes.failures.values())
        products, squared_norms = {}, {}
        for name, field in self.fields.items():
            values = subjects.compute_velocities() if name == SHAPE else subjects.maps[name]
            products[name] = field.compute_gram(values).numpy()
            squared_norms[name] = field.compute_squared_norms(values).numpy()
            if len(rows := np.flatnonzero(~np.isfinite(squared_norms[name]))):
                raise InputError(
                    f"{name} is NaN at vertices that the model uses, for "
                    f"{format_list([cohort.ids[row] for row in rows])}"
                )
        scores, distances = {}, {}
        for name, pca in self.blocks.items():
            product, squared_norm = (
                sum(weight * values[field] for field, weight in self.field_weights[name].items())
                for values in (products, squared_norms)
            )
            scores[name] = product @ pca.dual_weights
            squares = np.square(scores[name][:, : pca.retained_count])
            distances[f"{name}_residual"] = np.sqrt((squared_norm - squares.sum(1)).clip(0))
            variances = pca.variances[: pca.retained_count]
            distances[f"{name}_mahalanobis"] = np.sqrt((squares / variances).sum(1))
        return pd.concat([build_score_table(cohort.ids, scores), pd.DataFrame(distances)], axis=1)


def build_pca_model(
    registered: RegisteredCohort, study: CheckedStudy, columns: pd.DataFrame, mode_count: int
) -> PcaModel:
    """Decompose each block, and compute the surfaces and maps of `mode_count` modes of each."""
    fields = {name: registered.build_field_block(name) for name in registered.block_names}
    grams = {name: field.compute_gram().numpy() for name, field in fields.items()}
    deviations = {name: (gram.trace() / (len(gram) - 1)) ** 0.5 for name, gram in grams.items()}
    extent = float(registered.template.vertices.std(0).norm())
    if deviations.get(SHAPE, extent) <= _MIN_RELATIVE_DEVIATION * extent:
        raise InputError("all subjects have the same shape; analyze their maps on a `template`")
    field_weights = {name: {name: 1.0} for name in fields}
    if len(fields) > 1:
        field_weights[JOINT] = {name: 1 / len(fields) / deviations[name] ** 2 for name in fields}
    groups, blocks, modes = registered.metadata.groups, {}, {}
    for block, weights in field_weights.items():
        gram = np.sum([weight * grams[name] for name, weight in weights.items()], 0)
        blocks[block] = fit_gram_pca(gram, _MAX_MODE_COUNT, groups)
        modes[block] = [
            {name: _build_trajectory(registered, name, fields[name], step) for name in weights}
            for step in _compute_step_weights(blocks[block], mode_count).split(1, 1)
        ]
    mean = torch.full((len(registered.ids), 1), 1 / len(registered.ids), dtype=torch.float64)
    surface = OrientedSurface.from_surface(_shoot_combination(registered, mean))
    subjects = registered.ids, groups, columns, registered.metadata.covariates
    # Covariates do not affect a projection.
    baselines = Baselines(
        {k: v for k, v in study.baselines.items() if not k.startswith("columns.")}
    )
    checks = baselines, study.settings.registration
    return PcaModel(*subjects, blocks, surface, modes, registered, fields, field_weights, *checks)


def _compute_step_weights(pca: GramPca, mode_count: int) -> torch.Tensor:
    """Return the subjects' (n, mode_count) weights in one standard deviation of each mode."""
    return torch.from_numpy(pca.dual_weights * np.sqrt(pca.variances))[:, :mode_count]


def _combine_fields(field: FieldBlock, weights: torch.Tensor) -> torch.Tensor:
    """Return (k, s, ...) sums with (n, k) `weights`; NaN at the vertices that are not used."""
    sums = compute_weighted_sums(field.values, weights).float()
    sums[:, field.weights == 0] = torch.nan
    return sums


def _shoot_combination(registered: RegisteredCohort, weights: torch.Tensor) -> Surface:
    """Return the template, deformed by the sum of the momenta with (n, 1) `weights`."""
    if not (shapes := registered.shapes):
        return registered.template
    return shapes.space.deform_template(compute_weighted_sums(shapes.momenta, weights)[0])


def _build_trajectory(
    registered: RegisteredCohort, name: str, field: FieldBlock, step: torch.Tensor
) -> BlockTrajectory:
    mean = torch.full_like(step, 1 / len(step))
    mean_field, direction = _combine_fields(field, torch.hstack([mean, step])).numpy()
    if name != SHAPE:
        return BlockTrajectory(direction=direction, mean=mean_field)
    endpoints = [
        _shoot_combination(registered, mean + sign * TRAJECTORY_EXTENT_SD * step).vertices
        for sign in (-1, 1)
    ]
    return BlockTrajectory(direction=np.nan_to_num(direction), endpoints=np.stack(endpoints))
