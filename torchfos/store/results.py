"""Serializers between `FitResult` and `findings.npz`."""

import inspect
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchfos.config.settings import Settings
from torchfos.estimators.analysis import TuningSummary
from torchfos.estimators.cross_validation import PermutationTest
from torchfos.estimators.penalty_grid import PenaltyPath
from torchfos.mesh.atlas import Atlas
from torchfos.mesh.surface import Surface
from torchfos.results import fit_result
from torchfos.results.study_summary import TemplateSummary, VariableSummary
from torchfos.results.surface_maps import (
    UNNAMED_COMPONENTS,
    BlockMaps,
    BlockTrajectory,
    OrientedSurface,
)
from torchfos.stats.metrics import AucEstimate, BinaryMetrics, MulticlassMetrics
from torchfos.stats.outcome import OutcomeMetrics
from torchfos.stats.regression_metrics import RegressionMetrics
from torchfos.store.atomic import CorruptFileError, read_arrays, write_arrays
from torchfos.store.migration import migrate_metrics, migrate_site
from torchfos.store.registration_previews import deserialize_previews, serialize_previews

type Record = dict[str, Any]


class _Schema[T]:
    """The stored keys of a dataclass, in their stored order, given as `key="attribute"`."""

    def __init__(self, constructor: Callable[..., T], /, **attributes: str) -> None:
        self._constructor, self._attributes = constructor, attributes

    def serialize(self, value: T, prefix: str = "") -> Record:
        return {prefix + key: getattr(value, name) for key, name in self._attributes.items()}

    def deserialize(self, record: Mapping[str, Any], prefix: str = "", **overrides: Any) -> T:
        """Build the dataclass from `record`, where every key is required, and from `overrides`."""
        arguments = {name: record[prefix + key] for key, name in self._attributes.items()}
        return self._constructor(**arguments | overrides)


# fmt: off
_FIT_METRICS = _Schema(
    fit_result.FitMetrics, p_value="p_value", permutations="permutation_count",
    classes="class_labels", class_counts="class_counts", target="target_name",
    subjects="subject_count", excluded="excluded_count", alone="single_block_metrics",
    size_alone="size_metrics", covariates_alone="covariate_metrics", penalties="penalties",
    epsilons="epsilons", testable="is_testable", shape_metric="shape_metric",
)
_DESIGN = _Schema(
    fit_result.DesignSummary, folds="fold_count", repeats="repeat_count", people="person_count",
    held_out="held_out_count", sites="sites", groups="group_count", covariates="covariate_names",
    method_revision="method_revision", visits="visit_count",
)
_SITE = _Schema(fit_result.SiteSummary, name="name", counts="class_counts", metrics="metrics")
_TUNING = _Schema(
    TuningSummary, errors="errors", penalties="penalties", mixes="paths", epsilons="epsilons",
    chosen="best_point",
)
_PATH = _Schema(PenaltyPath, level="epsilon_index", favoured="favored_block", pace="relative_rate")
_REGISTRATION = _Schema(
    fit_result.RegistrationSummary, count="subject_count",
    initial_distance="median_initial_distance", distance="median_distance", worst="worst_subjects",
)
_SUBJECT = _Schema(
    fit_result.SubjectRegistration, id="id", failure="failure", initial_distance="initial_distance",
    distance="distance", folded_faces="folded_face_count",
)
_REGION = _Schema(
    fit_result.RegionSummary, block="block", region="region", vertices="vertex_count",
    significant="significant_fraction", p_value="min_p_value",
)
_ENVIRONMENT = _Schema(
    fit_result.Environment, backend="backend", device="device", versions="versions"
)
_SCORES = _Schema(
    fit_result.OutOfFoldScores, subject="subject_index", test_set="test_set_index",
    positive="value", score="score",
)
_BLOCK = _Schema(
    BlockMaps, direction="direction", mean="mean", difference="difference", statistic="statistic",
    p_value="p_value", pattern="pattern", direction_stability="direction_stability",
    pattern_stability="pattern_stability", class_differences="class_differences",
    direction_alone="single_block_directions",
)
# fmt: on


def _encode_nested_value(value: Any) -> Any:
    """Convert the arrays and dataclasses inside records; the `default` hook of `json.dumps`."""
    match value:
        case np.ndarray():
            return np.ma.masked_invalid(value).tolist()  # NaN and infinity become None.
        case AucEstimate() | RegressionMetrics():  # Their attributes' names are stored keys.
            return vars(value)
        case PenaltyPath():
            return _PATH.serialize(value)
        case fit_result.SiteSummary():
            counts = {"positives": value.positive_count, "negatives": value.negative_count}
            return _SITE.serialize(value) | (counts if len(value.class_counts) == 2 else {})
        case fit_result.SubjectRegistration():
            return _SUBJECT.serialize(value)
    raise TypeError(f"a value of type {type(value).__name__} has no stored representation")


def _deserialize_outcome_metrics(record: Record) -> OutcomeMetrics:
    def build_metrics[T](kind: type[T], record: Record) -> T:
        values = {n: record[n] for n in inspect.signature(kind).parameters if n in record}
        intervals = {n: tuple(value) for n, value in values.items() if "interval" in n and value}
        return kind(**values | intervals)

    if "pairs" in record:
        pairs = [build_metrics(AucEstimate, pair) for pair in record["pairs"]]
        return build_metrics(MulticlassMetrics, record | {"pairs": pairs})
    if "mae" in record:
        return build_metrics(RegressionMetrics, record)
    return build_metrics(BinaryMetrics, record)


def serialize_outcome_metrics(
    metrics: OutcomeMetrics, classes: Sequence[Any], pair_p_values: Sequence[float] = ()
) -> Record:
    """Return `metrics` as JSON data, in which each pair has its two `classes`."""
    record = json.loads(json.dumps(metrics, default=_encode_nested_value))
    for index, pair in enumerate(itertools.combinations(classes, 2) if "pairs" in record else ()):
        record["pairs"][index]["classes"] = list(pair)
        record["pairs"][index] |= {"p_value": pair_p_values[index]} if pair_p_values else {}
    return record


def serialize_metrics(metrics: fit_result.FitMetrics) -> Record:
    """Return the content of `metrics.json` and of `Model.metrics`."""
    labels, counts = metrics.class_labels, metrics.class_counts
    record = serialize_outcome_metrics(metrics.full_model, labels, metrics.pair_p_values)
    if metrics.is_binary:
        record |= {"positive": labels[1], "negative": labels[0]}
        record |= {"positives": counts[1], "negatives": counts[0]}
    record |= _FIT_METRICS.serialize(metrics)
    return json.loads(json.dumps(record, default=_encode_nested_value))


def deserialize_metrics(record: Record) -> fit_result.FitMetrics:
    record = migrate_metrics(record)
    blocks, size, covariates = record["alone"], record["size_alone"], record["covariates_alone"]
    return _FIT_METRICS.deserialize(
        record,
        full_model=_deserialize_outcome_metrics(record),
        single_block_metrics={name: _deserialize_outcome_metrics(blocks[name]) for name in blocks},
        size_metrics=size and _deserialize_outcome_metrics(size),
        covariate_metrics=covariates and _deserialize_outcome_metrics(covariates),
        pair_p_values=tuple(p["p_value"] for p in record.get("pairs", ()) if "p_value" in p),
    )


def serialize_environment(environment: fit_result.Environment) -> Record:
    """Return the content of `environment.json`. `findings.npz` omits `fallback_reasons`."""
    return _ENVIRONMENT.serialize(environment) | {"fallback_reasons": environment.fallback_reasons}


def serialize_region(region: fit_result.RegionSummary) -> Record:
    """Return a row of `regions.csv`, where the means follow the three identifying columns."""
    columns = list(_REGION.serialize(region).items())
    return dict([*columns[:3], *region.field_means.items(), *columns[3:]])


def _deserialize_region(record: Record) -> fit_result.RegionSummary:
    return _REGION.deserialize(record, field_means=dict(list(record.items())[3:-2]))


def write_fit_result(path: Path, result: fit_result.FitResult) -> None:
    """Write `result` atomically. Arrays that are None are omitted."""
    surface, test, registration = result.surface, result.permutation_test, result.registration
    arrays: Record = {
        "anatomy.vertices": surface.vertices,
        "anatomy.faces": surface.faces.astype(np.int32),
        "anatomy.pieces": surface.components,
        "anatomy.piece_names": np.array(surface.component_names),
        **_SCORES.serialize(result.scores, "scores."),
        "anatomy.regions": result.atlas and result.atlas.regions.int().numpy(),
        "scores.axis_class_means": result.axis_class_means,
        "scores.null": test.null if test else np.empty(0),
    }
    if registration:
        arrays["misfits.ids"] = registration.residual_ids
        arrays["misfits.vertices"] = registration.residual_vertices
        arrays["misfits.distances"] = registration.residual_distances
        arrays |= serialize_previews(registration.previews)
    for index, block in enumerate(result.blocks.values()):
        arrays |= _BLOCK.serialize(block, f"{index}.")
        if block.endpoints is not None:
            arrays["anatomy.ends"] = block.endpoints
        if block.axes:
            arrays[f"{index}.axes"] = np.stack([axis.direction for axis in block.axes])
        if block.axes and block.endpoints is not None:
            arrays["anatomy.axis_ends"] = np.array([axis.endpoints for axis in block.axes])
    metadata = {
        "metrics": serialize_metrics(result.metrics),
        "tested_auc": test and test.observed,
        "settings": result.settings.model_dump(mode="json"),  # The keys of the study file.
        "design": _DESIGN.serialize(result.design),
        "tuning": _TUNING.serialize(result.tuning),
        "registration": registration and _REGISTRATION.serialize(registration),
        "template_given": result.has_user_template,
        "regions": [serialize_region(region) for region in result.regions],
        "environment": _ENVIRONMENT.serialize(result.environment),
        "notes": result.notes,
        "template": result.template and vars(result.template),
        "demographics": [vars(row) for row in result.demographics],
        "region_names": result.atlas and result.atlas.names,
    }
    document = {"facts": metadata, "blocks": list(result.blocks)}
    arrays["about"] = np.array(json.dumps(document, default=_encode_nested_value).encode())
    write_arrays(path, {key: array for key, array in arrays.items() if array is not None})


def read_fit_result(path: Path) -> fit_result.FitResult:
    """Read a result; raise `CorruptFileError` if a key that its settings require is missing."""
    try:
        return _deserialize_fit_result(read_arrays(path))
    except KeyError as error:
        raise CorruptFileError(f"{path}: the file is corrupt (missing key {error})") from None


def _deserialize_fit_result(arrays: Record) -> fit_result.FitResult:
    document = json.loads(arrays["about"].item())
    metadata = document["facts"]
    metrics, settings = deserialize_metrics(metadata["metrics"]), Settings(**metadata["settings"])
    design, tuning, test = metadata["design"], metadata["tuning"], None
    if metrics.p_value is not None:
        observed, null = metadata["tested_auc"], arrays["scores.null"]
        test = PermutationTest(metrics.p_value, observed, null, tuple(metrics.pair_p_values))
    absent_keys = ["class_differences", "direction_alone"] + ([] if test else ["p_value"])
    if not settings.validation.bootstraps:
        absent_keys += ["direction_stability", "pattern_stability"]
    sites = [
        _SITE.deserialize(
            migrate_site(site),
            metrics=site["metrics"] and _deserialize_outcome_metrics(site["metrics"]),
        )
        for site in design["sites"]
    ]
    return fit_result.FitResult(
        surface=_deserialize_surface(arrays),
        blocks={
            name: _deserialize_block(arrays, f"{index}.", absent_keys)
            for index, name in enumerate(document["blocks"])
        },
        metrics=metrics,
        scores=_SCORES.deserialize(arrays, "scores."),
        permutation_test=test,
        settings=settings,
        design=_DESIGN.deserialize({"method_revision": 1, "visits": None} | design, sites=sites),
        tuning=_TUNING.deserialize(
            tuning,
            errors=np.array(tuning["errors"], float),
            penalties={name: np.array(rows, float) for name, rows in tuning["penalties"].items()},
            paths=[_PATH.deserialize(record) for record in tuning["mixes"]],
            best_point=tuple(tuning["chosen"]),
        ),
        registration=(record := metadata["registration"])
        and _deserialize_registration(record, arrays),
        has_user_template=metadata["template_given"],
        regions=[_deserialize_region(record) for record in metadata["regions"]],
        environment=_ENVIRONMENT.deserialize(metadata["environment"]),
        notes=metadata["notes"],
        axis_class_means=arrays.get("scores.axis_class_means"),
        template=(template := metadata.get("template")) and TemplateSummary(**template),
        demographics=[VariableSummary(**row) for row in metadata.get("demographics", ())],
        atlas=Atlas(torch.from_numpy(arrays["anatomy.regions"]).long(), tuple(region_names))
        if (region_names := metadata.get("region_names"))
        else None,
    )


def _deserialize_surface(arrays: Record) -> OrientedSurface:
    components, names = arrays["anatomy.pieces"], tuple(arrays["anatomy.piece_names"].tolist())
    parts = dict(zip(names, np.bincount(components).tolist(), strict=True))
    vertices, faces = arrays["anatomy.vertices"], arrays["anatomy.faces"]
    mesh = Surface(vertices, faces, None if names == UNNAMED_COMPONENTS else parts)
    return OrientedSurface(mesh, components, names)


def _deserialize_block(arrays: Record, prefix: str, absent_keys: list[str]) -> BlockMaps:
    is_shape = arrays[f"{prefix}direction"].ndim == 2
    defaults = {prefix + key: None for key in absent_keys + (["mean"] if is_shape else [])}
    has_endpoints = is_shape and prefix == "0."  # A later block of shape is a slope.
    endpoints = arrays["anatomy.ends"] if has_endpoints else None
    axes = [
        BlockTrajectory(
            direction=direction,
            mean=arrays.get(f"{prefix}mean"),
            endpoints=arrays["anatomy.axis_ends"][index] if has_endpoints else None,
        )
        for index, direction in enumerate(arrays.get(f"{prefix}axes", ()))
    ]
    return _BLOCK.deserialize(defaults | arrays, prefix, endpoints=endpoints, axes=axes)


def _deserialize_registration(record: Record, arrays: Record) -> fit_result.RegistrationSummary:
    return _REGISTRATION.deserialize(
        record,
        worst_subjects=[_SUBJECT.deserialize(subject) for subject in record["worst"]],
        residual_ids=arrays["misfits.ids"],
        residual_vertices=arrays["misfits.vertices"],
        residual_distances=arrays["misfits.distances"],
        previews=deserialize_previews(arrays),
    )
