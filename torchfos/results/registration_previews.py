"""Every subject's registration on a coarse mesh, for quality control in a report."""

from dataclasses import dataclass

import numpy as np

from torchfos.lddmm.result import FAILURE_DESCRIPTIONS

#: The status of a valid registration that is excluded because its subject's other visits failed.
SINGLE_VISIT_STATUS = "single_visit"


def describe_exclusion(status: str) -> str:
    """Return why a scan with this `status` of `registration.csv` is excluded; empty for `ok`."""
    reasons = {str(key): text for key, text in FAILURE_DESCRIPTIONS.items()}
    reasons[SINGLE_VISIT_STATUS] = "the registrations of the subject's other visits failed"
    return reasons.get(status, "").replace("`", "")


@dataclass(frozen=True, eq=False)
class RegistrationPreviews:
    """n subjects, with failed ones, at k of the template's s vertices and in the template's pose.

    Attributes
    ----------
    ids, statuses : (n,) arrays of str
    initial_distances, distances, folded_face_counts : (n,) arrays
        As in `registration.csv`.
    seeds : (k,) array
        The template's vertex indices.
    cells : (s,) array
        Each vertex's nearest seed, or -1.
    deformed, subjects : (n, k, 3) float32 arrays
        The registered templates' seeds, and points of the subjects. NaN where none are stored.
    max_distances : (n, k) float32 array
        The largest distance from the registered template to the subject in each cell.
    has_correspondence : bool
        Whether the points of `subjects` correspond to the seeds.
    """

    ids: np.ndarray
    statuses: np.ndarray
    initial_distances: np.ndarray
    distances: np.ndarray
    folded_face_counts: np.ndarray
    seeds: np.ndarray
    cells: np.ndarray
    deformed: np.ndarray
    subjects: np.ndarray
    max_distances: np.ndarray
    has_correspondence: bool
