"""From an analysis to its `Model` and its `FitResult`."""

import platform
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import torch

from torchfos.estimators.analysis import Analysis, VertexMaps
from torchfos.estimators.blocks.protocol import Block
from torchfos.estimators.blocks.shape_block import ShapeBlock
from torchfos.lddmm.shape_space import ShapeSpace
from torchfos.mesh.atlas import Atlas
from torchfos.mesh.procrustes import align_robustly
from torchfos.results import fit_result
from torchfos.results.metrics import build_fit_metrics
from torchfos.results.registration_previews import describe_exclusion
from torchfos.results.study_summary import StudySummary
from torchfos.results.surface_maps import BlockMaps, BlockTrajectory, OrientedSurface
from torchfos.stats.glm import VertexTest
from torchfos.stats.glm_design import Factor
from torchfos.stats.outcome import ClassOutcome, MulticlassOutcome
from torchfos.store.model import TrainingScores
from torchfos.store.results import deserialize_metrics, serialize_metrics
from torchfos.workflows.blocks import SHAPE, SHAPE_SLOPE, SIZE, SIZE_BLOCKS
from torchfos.workflows.check import CheckedStudy
from torchfos.workflows.explain import build_references
from torchfos.workflows.longitudinal import RegisteredPeople, get_scans
from torchfos.workflows.model import Model
from torchfos.workflows.model_privacy import hash_subjects, select_person_hashes
from torchfos.workflows.prepare import AnalysisInput
from torchfos.workflows.registered_cohort import RegisteredCohort, RegisteredShapes
from torchfos.workflows.study_summary import list_person_ids
from torchfos.workflows.trajectory import compute_unit_steps
from torchfos.workflows.vertex_tests import restore_sizes, run_fit_vertex_tests

_LIBRARIES = ("torchfos", "torch", "numpy", "scipy", "numba", "pykeops", "scikit-learn")
# How many of the worst registrations the report lists, and how many it renders.
_LISTED_COUNT, _RENDERED_COUNT = 5, 2
# A subject this much closer to the template than the median subject is the template.
_SAME_SURFACE_RATIO = 1e-3


def build_model(
    study: CheckedStudy, data: AnalysisInput, blocks: Mapping[str, Block], analysis: Analysis
) -> Model:
    shapes = data.registered.shapes
    space, shape_block = shapes.space if shapes else None, blocks.get(SHAPE)
    shape_metric, has_subject_template = None, False
    if shapes and isinstance(shape_block, ShapeBlock):
        shape_metric = shape_block.metrics[analysis.fit.candidates[SHAPE]]
        distances = shapes.table.initial_distance
        has_subject_template = bool(distances.min() < _SAME_SURFACE_RATIO * distances.median())
    hashes = np.array(hash_subjects(study.cohort, list(study.cohort.maps)))[data.rows]
    is_training = np.ones(len(data.outcome), bool)
    is_training = is_training if analysis.design.test is None else analysis.folds[0].train
    references = build_references(
        analysis.fit.decision_function, blocks, data.registered, is_training
    )
    subject_hashes, schedule, dilation = hashes, None, None
    if isinstance(registered := data.registered, RegisteredPeople):
        subject_hashes = select_person_hashes(hashes, registered.people)
        is_training = is_training[registered.people.person_indices]
        schedule = replace(registered.schedule, column=study.config.time if study.config else None)
        dilation = registered.shape_slopes.dilation if registered.shape_slopes else None
    training_hashes, training = np.sort(hashes[is_training]), analysis.training_predictions
    training_scores = TrainingScores(
        training_hashes.searchsorted(subject_hashes[training.subject]),
        training.test_set,
        training.score,
        np.array(analysis.design.sites is not None),
    )
    metrics = build_fit_metrics(
        analysis,
        data.definition,
        excluded_count=int(study.labeled.rows.size if study.labeled else 0) - len(data.rows),
        shape_metric=shape_metric,
    )
    return Model(
        template=data.registered.template,
        definition=data.definition,
        metrics=serialize_metrics(metrics),
        settings=data.settings,
        baselines=study.baselines,
        space=space,
        classifier=analysis.fit.decision_function,
        axis_steps=compute_unit_steps(analysis, blocks, space),
        training_hashes=tuple(training_hashes.tolist()),
        training_scores=training_scores,
        has_subject_template=has_subject_template,
        references=references,
        schedule=schedule,
        dilation=dilation,
    )


def build_fit_result(
    study: StudySummary, registered: RegisteredCohort, analysis: Analysis, model: Model
) -> fit_result.FitResult:
    """Test each vertex, and collect all that the report shows."""
    surface, trajectories = model.compute_block_trajectories()
    axes = [trajectories]
    axes += [model.compute_block_trajectories(i)[1] for i in range(1, len(model.axis_steps))]
    features, settings, registration = dict(registered.maps), study.settings, None
    has_size_step = any(SIZE in steps and steps[SIZE].any() for steps in model.axis_steps)
    if shapes := registered.shapes:
        features[SHAPE] = aligned = shapes.compute_aligned_vertices()
        scans = get_scans(registered)
        registration = _summarize_registration(
            scans.require_shapes(),
            scans.ids,
            aligned if scans is registered else scans.require_shapes().compute_aligned_vertices(),
        )
        # It keeps a local difference local in the patterns.
        mean = aligned.mean(0)
        for row, vertices in enumerate(aligned):
            aligned[row] = align_robustly(vertices, mean, scale=not settings.keep_size)
        if has_size_step:  # The tests restore the sizes even where the pattern omits them.
            restore_sizes(shapes, aligned, settings)
    if isinstance(registered, RegisteredPeople) and SHAPE_SLOPE in trajectories:
        features[SHAPE_SLOPE] = registered.compute_vertex_slopes()
    features = {name: features[name] for name in features if name in trajectories}
    maps = {
        name: analysis.compute_vertex_maps(features[name], trajectory.used_mask)
        for name, trajectory in trajectories.items()
    }
    outcome = analysis.outcome
    if isinstance(outcome, MulticlassOutcome):
        factors = [Factor("the outcome", outcome.values, outcome.names)]
    else:
        factors = [Factor("the outcome", outcome.values.astype(float))]
    tests = run_fit_vertex_tests(registered, features, factors, analysis.design, settings)
    stability = dict(analysis.direction_stability)
    for name, size in SIZE_BLOCKS.items():
        size_stability, shape = stability.get(size), stability.get(name)
        if size_stability is None or shape is None:
            continue
        # The drawn direction is the sum of two parts; each vertex has the larger one's stability.
        offsets = model.template.vertices - model.template.vertices.mean(0)
        radial = torch.stack([steps[size] * offsets for steps in model.axis_steps])
        remainder = torch.from_numpy(np.stack([axis[name].direction for axis in axes])) - radial
        stability[name] = size_stability.where(radial.norm(dim=2) > remainder.norm(dim=2), shape)
    blocks = {
        name: _build_block_maps(
            [axis[name] for axis in axes],
            maps[name],
            tests[name],
            stability[name],
            analysis.single_block_directions.get(name),
        )
        for name in trajectories
    }
    predictions = analysis.predictions
    return fit_result.FitResult(
        surface=surface,
        blocks=blocks,
        metrics=deserialize_metrics(model.metrics),
        scores=fit_result.OutOfFoldScores(
            predictions.subject,
            predictions.repeat * len(analysis.folds) + predictions.fold,
            analysis.outcome.values[predictions.subject],
            predictions.score,
        ),
        permutation_test=analysis.permutation_test,
        settings=settings,
        design=_summarize_design(analysis, registered),
        tuning=analysis.tuning,
        registration=registration,
        has_user_template=study.has_user_template,
        regions=_summarize_regions(registered.atlas, surface, blocks) if registered.atlas else [],
        environment=describe_environment(model.space),
        notes=study.notes,
        template=study.template,
        demographics=study.demographics,
        atlas=study.atlas,
        axis_class_means=_compute_axis_class_means(analysis) if len(axes) > 1 else None,
    )


def _compute_axis_class_means(analysis: Analysis) -> np.ndarray:
    """Return the (K - 1, K) class means of the final model's standardized projections."""
    function, labels = analysis.fit.decision_function.score_function, analysis.outcome.values
    rows = slice(None) if analysis.design.test is None else analysis.folds[0].train
    scores, labels = analysis.fit.scores.numpy(force=True)[rows], labels[rows]
    # The K scores are linear in the K - 1 projections.
    projections = np.linalg.lstsq(function.linear.numpy(force=True), (scores - scores.mean(0)).T)[0]
    projections /= projections.std(1, keepdims=True).clip(min=1e-300)
    return np.stack([projections[:, labels == index].mean(1) for index in range(len(scores.T))], 1)


def _build_block_maps(
    axes: list[BlockTrajectory],
    maps: VertexMaps,
    test: VertexTest,
    stability: torch.Tensor | None,
    single_block_directions: torch.Tensor | None,
) -> BlockMaps:
    alone, has_axes = None, len(axes) > 1
    if single_block_directions is not None:
        alone = np.stack([axis.direction for axis in axes])
        for joint, own in zip(alone, single_block_directions.numpy(force=True), strict=True):
            scale = np.linalg.norm(np.nan_to_num(joint)) / (np.linalg.norm(own) or 1)
            np.multiply(own, scale, out=joint, where=np.isfinite(joint), casting="same_kind")
    stabilities = stability, maps.pattern_stability
    direction_stability, pattern_stability = (
        None if values is None else values.float().numpy() for values in stabilities
    )
    return BlockMaps(
        **vars(axes[0]),
        axes=axes if has_axes else (),
        single_block_directions=alone,
        class_differences=test.coefficients.astype(np.float32) if has_axes else None,
        difference=(test.effect if has_axes else test.coefficients[0]).astype(np.float32),
        statistic=test.statistic.astype(np.float32),
        # In float32, a p of exactly 0.05 could round down.
        p_value=test.p_value,
        pattern=maps.pattern.float().numpy(),
        direction_stability=direction_stability,
        pattern_stability=pattern_stability,
    )


def _summarize_design(analysis: Analysis, registered: RegisteredCohort) -> fit_result.DesignSummary:
    design, outcome, predictions = analysis.design, analysis.outcome, analysis.predictions
    groups, covariates = design.encode_groups(len(outcome)), registered.metadata.covariates
    sites = []
    for fold in analysis.folds if design.sites is not None else ():
        rows = predictions.fold == fold.index
        subjects = predictions.subject[rows]
        values, metrics, counts = outcome.values[subjects], None, [len(subjects)]
        if isinstance(outcome, ClassOutcome):
            counts = np.bincount(outcome.strata[subjects], minlength=len(outcome.names)).tolist()
        if outcome.count_pairs(values).all():
            test_set, residualizers = (subjects, predictions.score[rows]), [fold.residualizer]
            metrics = outcome.compute_metrics(
                [test_set], groups, is_weighted=True, residualizers=residualizers
            )
        sites.append(fit_result.SiteSummary(fold.site, counts, metrics))
    return fit_result.DesignSummary(
        fold_count=1 + max(fold.index for fold in analysis.folds),
        repeat_count=1 + max(fold.repeat for fold in analysis.folds),
        person_count=len(set(list_person_ids(registered.metadata))),
        held_out_count=None if design.test is None else int(np.asarray(design.test).sum()),
        sites=sites,
        group_count=None if design.groups is None else len(np.unique(groups)),
        covariate_names=[] if covariates is None else [str(name) for name in covariates],
        visit_count=len(registered.scans.ids) if isinstance(registered, RegisteredPeople) else None,
    )


def _summarize_registration(
    shapes: RegisteredShapes, ids: list[str], aligned: torch.Tensor
) -> fit_result.RegistrationSummary:
    table = shapes.table.assign(is_valid=shapes.table.status == "ok")
    # An atypical subject starts far from the template, but may still be matched closely.
    table["rank"] = table[["distance", "initial_distance"]].rank(ascending=False).min(axis=1)
    worst = table.sort_values(["is_valid", "rank", "distance"], ascending=[True, True, False])
    rows = np.argsort(-table.distance[table.is_valid].to_numpy())[:_RENDERED_COUNT]
    return fit_result.RegistrationSummary(
        subject_count=len(table),
        median_initial_distance=table.initial_distance.median(),
        median_distance=table.distance.median(),
        worst_subjects=[
            fit_result.SubjectRegistration(
                row["id"],
                describe_exclusion(row["status"]),
                row["initial_distance"],
                row["distance"],
                row["folded_faces"],
            )
            for row in worst.head(_LISTED_COUNT + int((~table.is_valid).sum())).to_dict("records")
        ],
        residual_ids=np.array(ids)[rows],
        residual_vertices=aligned[rows].numpy(),
        residual_distances=shapes.distances[rows].numpy(),
        previews=shapes.previews,
    )


def _summarize_regions(
    atlas: Atlas, surface: OrientedSurface, blocks: Mapping[str, BlockMaps]
) -> list[fit_result.RegionSummary]:
    areas, summaries = surface.vertex_areas, []
    for name, block in blocks.items():
        fields = {
            key: surface.project_on_normals(values)
            for key, values in block.collect_fields().items()
            if key not in ("statistic", "p_value")
        }
        regions = np.where(block.used_mask & (areas > 0), atlas.regions.numpy(), -1)
        is_significant, p_values = block.significant_mask, block.p_value
        for region in np.unique(regions[regions >= 0]):
            indices = np.flatnonzero(regions == region)
            weights = areas[indices] / areas[indices].sum()
            summary = fit_result.RegionSummary(
                name,
                atlas.names[region],
                len(indices),
                {key: float(weights @ values[indices]) for key, values in fields.items()},
                None if is_significant is None else float(weights @ is_significant[indices]),
                None if p_values is None else float(p_values[indices].min()),
            )
            summaries.append(summary)
    return summaries


def describe_environment(space: ShapeSpace | None) -> fit_result.Environment:
    """Return the back end, device and library versions that a run used."""
    versions = {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
    if not space:
        return fit_result.Environment(None, "cpu", versions)
    selection = space.options.selection
    return fit_result.Environment(
        selection.name, str(selection.device), versions, selection.fallback_reasons
    )
