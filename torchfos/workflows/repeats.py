"""Grouping of subjects whose data show them to be repeats."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list
from torchfos.cohort.cohort import Cohort
from torchfos.cohort.labels import LabeledSubjects
from torchfos.cohort.metadata import SubjectMetadata
from torchfos.cohort.repeats import find_similar_pairs, merge_groups
from torchfos.config.settings import Settings
from torchfos.mesh.procrustes import align_vertices
from torchfos.mesh.validation import sample_vertices
from torchfos.workflows.registered_cohort import RegisteredCohort

logger = logging.getLogger(__name__)

_COPY_SAMPLE_SIZE = 100


def group_repeats(
    registered: RegisteredCohort, strata: np.ndarray | None, notes: list[str]
) -> RegisteredCohort:
    """Join the groups of subjects that are nearly equal in some block, and append to `notes`.

    Raises `InputError` if subjects with identical data are in different (n,) `strata`.
    """
    blocks = list(registered.maps.values())
    blocks += [registered.shapes.compute_aligned_vertices()] if registered.shapes else []
    metadata, note = _join_groups(registered.metadata, blocks, strata)
    if not note:
        return registered
    logger.warning(note)
    notes += [] if note in notes else [note]
    return replace(registered, metadata=metadata)


def group_unregistered_repeats(
    cohort: Cohort, labeled: LabeledSubjects | None, settings: Settings
) -> Cohort:
    """Return `cohort` with the groups and the note that `group_repeats` will give, or raise as it.

    Among meshes that do not correspond, only copies can be found before registration.
    """
    blocks = list(cohort.maps.values())
    if surfaces := cohort.surfaces:
        blocks = [
            torch.stack([x[torch.linspace(0, len(x) - 1, _COPY_SAMPLE_SIZE).long()] for x in rows])
            for rows in (*blocks, [surface.vertices for surface in surfaces])
        ]
    if cohort.vertices is not None:
        indices, reflect = sample_vertices(cohort.vertices.shape[1]), settings.registration.reflect
        reference, size = cohort.vertices[0, indices], None if settings.keep_size else 1.0
        reference = reference - reference.mean(0)
        shapes = (shape[indices] for shape in cohort.vertices)
        aligned = [align_vertices(x, reference, size, reflect=reflect).float() for x in shapes]
        blocks.append(torch.stack(aligned))
    strata, grouped = np.full(len(cohort), -1), copy.copy(cohort)
    if labeled:
        strata[labeled.rows] = np.unique(labeled.values, return_inverse=True)[1]
    grouped.metadata, note = _join_groups(
        cohort.metadata, blocks, strata, only_copies=bool(surfaces)
    )
    grouped.notes = [*cohort.notes, note] if note else cohort.notes
    return grouped


def _join_groups(
    metadata: SubjectMetadata,
    blocks: Sequence[torch.Tensor],
    strata: np.ndarray | None,
    *,
    only_copies: bool = False,
) -> tuple[SubjectMetadata, str]:
    """Return `metadata` with joined groups, and a note that is empty if no group changed.

    In `strata`, -1 is a subject without a label. With `only_copies`, a pair must be equal in the
    last block.
    """
    pairs = np.any([find_similar_pairs(block) for block in blocks], 0)
    for i, j in np.argwhere(pairs).tolist() if only_copies else ():
        pairs[i, j] = torch.equal(blocks[-1][i], blocks[-1][j])
    rows = np.argwhere(np.triu(pairs)).tolist()
    if conflicts := [
        f"subjects {metadata.ids[i]} and {metadata.ids[j]} have identical data but different "
        "labels; correct their files or labels, or exclude one"
        for i, j in rows
        if strata is not None and 0 <= strata[i] != strata[j] >= 0
        if all(_are_equal(block[i], block[j]) for block in blocks)
    ]:
        raise InputError(*conflicts)
    groups = np.array(metadata.ids, object) if metadata.groups is None else metadata.groups
    if not (rows := [[i, j] for i, j in rows if groups[i] != groups[j]]):
        return metadata, ""
    names = [f"{metadata.ids[i]} and {metadata.ids[j]}" for i, j in rows]
    note = f"nearly equal data, so each pair is treated as one person: {format_list(names)}"
    return replace(metadata, groups=merge_groups(groups, pairs)), note


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    tolerance = 1e-5 * float(first.nan_to_num().abs().max())  # Alignment rounds a moved copy.
    return torch.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True)
