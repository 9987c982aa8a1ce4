"""What a model records about its training subjects, and what `Model.save` omits."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from torchfos.base.errors import InputError
from torchfos.base.hashing import hash_content
from torchfos.cohort.cohort import Cohort
from torchfos.cohort.levels import hash_levels
from torchfos.cohort.people import People
from torchfos.store.model import ModelParameters
from torchfos.workflows.outcome import match_labeled_subjects
from torchfos.workflows.registered_cohort import list_surfaces


def hash_subjects(cohort: Cohort, map_names: Sequence[str]) -> list[str]:
    """Return a hash of each subject's maps or, if there are none, of its vertices, in float32."""
    blocks = [cohort.maps[name] for name in map_names]
    blocks = blocks or [[surface.vertices for surface in list_surfaces(cohort)]]
    return [
        hash_content(*(values.float().numpy(force=True) for values in subject))
        for subject in zip(*blocks, strict=True)
    ]


def select_person_hashes(scan_hashes: np.ndarray, people: People) -> np.ndarray:
    """Return one of each person's `scan_hashes`, whatever the order of the scans."""
    return np.array([min(scan_hashes[rows].tolist()) for rows in people.scan_rows])


def find_fitted_subjects(model: ModelParameters, cohort: Cohort) -> np.ndarray:
    """Return (m,) booleans: which subjects, or other members of their group, were in training.

    A saved model has one hash of its whole training set, and so recognizes only all of them.
    """
    hashes = np.array(hash_subjects(cohort, model.map_names))
    is_fitted = np.isin(hashes, model.training_hashes)
    if labeled := match_labeled_subjects(model.definition, cohort.metadata):
        rows = labeled.rows
        is_train = (
            cohort.split is not None and np.strings.lower(cohort.split.astype(str)) == "train"
        )
        for candidates in (rows, np.intersect1d(rows, np.flatnonzero(is_train))):
            is_fitted[candidates] |= _hash_set(hashes[candidates].tolist()) in model.training_hashes
    if cohort.groups is not None:
        is_fitted = np.isin(cohort.groups, cohort.groups[is_fitted])
    if model.schedule:
        return People.from_scans(cohort.metadata).contrasts.means @ is_fitted > 0
    return is_fitted


def remove_subject_data[Model: ModelParameters](model: Model) -> Model:
    """Return a model with equal scores, but without mean maps, level names or data of subjects.

    An exact mean identifies its members, and two means give the subject that only one includes.
    """
    if model.has_subject_template:
        raise InputError(
            "the template is one subject's surface, so a saved model would disclose it; fit "
            "without `template`, or with one that is not a subject"
        )
    blocks = {
        name: replace(block, mean=_flatten_mean(block.mean, is_map=block.kind == "map"))
        for name, block in model.classifier.blocks.items()
    }
    encoder = replace(model.classifier.encoder, levels=hash_levels(model.classifier.encoder.levels))
    hashes = model.training_hashes
    return replace(
        model,
        classifier=replace(model.classifier, blocks=blocks, encoder=encoder),
        training_scores=None,
        training_hashes=(_hash_set(hashes),) if len(hashes) > 1 else hashes,
    )


def _flatten_mean(mean: torch.Tensor, *, is_map: bool) -> torch.Tensor:
    """Return a map's median to two digits at each vertex that has a value; otherwise zeros."""
    return mean * 0 + (float(f"{float(mean.nanmedian()):.2g}") if is_map else 0)


def _hash_set(hashes: Sequence[str]) -> str:
    return hash_content("".join(sorted(hashes)))
