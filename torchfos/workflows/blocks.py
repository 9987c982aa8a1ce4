"""A cohort's data in the terms of the estimators: blocks, covariates and design."""

import numpy as np
import pandas as pd

from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list
from torchfos.base.units import SLOPE_SUFFIX
from torchfos.cohort.cohort import Cohort
from torchfos.cohort.metadata import SubjectMetadata
from torchfos.cohort.validation import find_used_vertices
from torchfos.config.settings import ModelSettings, Settings
from torchfos.estimators.options import SHAPE_METRICS, ClassifierOptions
from torchfos.stats.covariates import Covariates
from torchfos.stats.design import Design
lazy from torchfos.estimators.blocks.map_block import MapBlock
lazy from torchfos.estimators.blocks.protocol import Block
lazy from torchfos.estimators.blocks.shape_block import ShapeBlock
lazy from torchfos.estimators.blocks.tabular_block import TabularBlock
lazy from torchfos.workflows.longitudinal import RegisteredPeople
lazy from torchfos.workflows.registered_cohort import RegisteredCohort

#: The names of the blocks of shape and of log size, beside those of the maps.
SHAPE, SIZE = "shape", "log size"
SHAPE_SLOPE, SIZE_SLOPE = SHAPE + SLOPE_SUFFIX, SIZE + SLOPE_SUFFIX
#: The block of size that is drawn with each block of shape.
SIZE_BLOCKS = {SHAPE: SIZE, SHAPE_SLOPE: SIZE_SLOPE}
#: Surfaces that were scaled to one size before they were saved have no size block.
MIN_LOG_SIZE_STD = 1e-4


def build_covariates(metadata: SubjectMetadata) -> Covariates:
    numeric: dict[str, np.ndarray] = {}
    categorical: dict[str, np.ndarray] = {}
    for name, column in () if metadata.covariates is None else metadata.covariates.items():
        is_numeric = pd.api.types.is_float_dtype(column)
        (numeric if is_numeric else categorical)[str(name)] = column.to_numpy()
    return Covariates(numeric, categorical)


def build_design(metadata: SubjectMetadata) -> Design:
    """A split column of `train` and `test` is one fixed split; any other holds sites."""
    groups, covariates, split = metadata.groups, build_covariates(metadata), metadata.split
    if split is None:
        return Design(groups, covariates)
    if missing_ids := [metadata.ids[row] for row, value in enumerate(split) if value is None]:
        raise InputError(f"validation.split: has no value for {format_list(missing_ids)}")
    values = np.strings.lower(split.astype(str))
    if not {"train", "test"} & set(values):
        return Design(groups, covariates, sites=split)
    if set(values) != {"train", "test"}:
        raise InputError(
            f"validation.split: has {format_list(sorted(set(split)))}; a fixed split has "
            "`train` and `test`, and nothing else"
        )
    return Design(groups, covariates, test=values == "test")


def build_classifier_options(model: ModelSettings, block_names: list[str]) -> ClassifierOptions:
    """Return the classifier, with the penalties that the user fixed for these blocks."""
    penalties = dict.fromkeys(block_names, model.map_penalty) | {SIZE: None, SIZE_SLOPE: None}
    for name in SHAPE, SHAPE_SLOPE:
        penalties[name] = model.shape_penalty if name in block_names else None
    return ClassifierOptions(
        model.kind, {name: value for name, value in penalties.items() if value}
    )


def check_map_blocks(cohort: Cohort) -> None:
    """Reject, before registration, maps that `build_blocks` cannot use."""
    if names := cohort.maps.keys() & {SHAPE, SIZE, SHAPE_SLOPE, SIZE_SLOPE}:
        raise InputError(f"maps: '{min(names)}' stands for the surfaces; give the map another name")
    names = cohort.maps.keys() & {name + SLOPE_SUFFIX for name in cohort.maps}
    if names and cohort.time is not None:
        raise InputError(f"maps: '{min(names)}' is the name of a derived block; rename the map")
    for name in () if cohort.surfaces else cohort.maps:  # Others are known once resampled.
        cohort.find_used_vertices(name)


def build_blocks(registered: RegisteredCohort, settings: Settings) -> dict[str, Block]:
    """Return the blocks of shape and log size, if there are any, and then each map's.

    People also have `NAME_slope` for each of these that changes between visits.
    """
    model, blocks = settings.model, dict[str, Block]()
    people = registered if isinstance(registered, RegisteredPeople) else None
    if shapes := registered.shapes:
        metrics = SHAPE_METRICS[:1] if model.shape_penalty else SHAPE_METRICS
        metrics = metrics if model.shape_metric == "auto" else (model.shape_metric,)
        points = shapes.space.template.vertices
        blocks[SHAPE] = ShapeBlock(shapes.momenta, points, shapes.space.operator, metrics)
        if settings.keep_size is None and shapes.sizes.log().std() > MIN_LOG_SIZE_STD:
            blocks[SIZE] = TabularBlock(shapes.sizes.log())
        if people and (slopes := people.shape_slopes) and slopes.momenta.any():
            blocks[SHAPE_SLOPE] = ShapeBlock(slopes.momenta, points, shapes.space.operator, metrics)
            size_changes = slopes.log_sizes.numpy() * people.people.follow_ups
            if settings.keep_size is None and size_changes.std() > MIN_LOG_SIZE_STD:
                blocks[SIZE_SLOPE] = TabularBlock(slopes.log_sizes)
    for name, values in registered.maps.items():
        if people and name not in people.scans.maps and not values.nan_to_num().any():
            continue
        mask = find_used_vertices(name, values, registered.mask)
        blocks[name] = MapBlock(registered.template, values, mask, model.epsilon)
    return blocks
