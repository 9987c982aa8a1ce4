"""From stored registrations to `RegistrationPreviews`."""

import numpy as np
import pandas as pd

from torchfos.mesh.sampling import (
    find_geodesic_cells,
    select_farthest_points,
    select_sample_indices,
)
from torchfos.mesh.surface import Surface
from torchfos.results.registration_previews import RegistrationPreviews
from torchfos.store.registrations import StoredRegistration

# A report spends 12 bytes on each vertex of each subject, so 9.6 MB in all.
_TOTAL_VERTEX_COUNT, _MIN_VERTEX_COUNT, _MAX_VERTEX_COUNT = 800_000, 100, 2600


class PreviewCollector:
    """Reduces each of `subject_count` registrations as it arrives, from any thread."""

    def __init__(self, template: Surface, subject_count: int, has_correspondence: bool) -> None:
        vertices, self._has_correspondence = template.vertices.numpy(), has_correspondence
        count = np.clip(_TOTAL_VERTEX_COUNT // subject_count, _MIN_VERTEX_COUNT, _MAX_VERTEX_COUNT)
        sample_indices = select_sample_indices(len(vertices))
        self._selection = select_farthest_points(vertices[sample_indices], int(count))
        self._seeds = sample_indices[self._selection]
        self._cells = find_geodesic_cells(template, self._seeds)
        self._order = np.argsort(self._cells)
        self._cell_starts = np.searchsorted(self._cells[self._order], np.arange(len(self._seeds)))
        shape = (subject_count, len(self._seeds))
        self._deformed, self._subjects = np.full((2, *shape, 3), np.nan, np.float32)
        self._max_distances = np.full(shape, np.nan, np.float32)

    def add_registration(self, row: int, registration: StoredRegistration) -> None:
        if registration.deformed_sample is None or registration.subject_sample is None:
            return
        points, selection = registration.subject_sample.numpy(), self._selection
        self._deformed[row] = registration.deformed_sample.numpy()[selection]
        if not self._has_correspondence:
            selection = np.linspace(0, len(points) - 1, len(selection)).round().astype(int)
        self._subjects[row] = points[selection]
        distances = registration.distances.numpy()[self._order]
        self._max_distances[row] = np.maximum.reduceat(distances, self._cell_starts)

    def build_previews(self, table: pd.DataFrame) -> RegistrationPreviews:
        """Combine the added registrations with `table`, the content of `registration.csv`."""
        return RegistrationPreviews(
            table["id"].to_numpy(str),
            table["status"].to_numpy(str),
            table["initial_distance"].to_numpy(float),
            table["distance"].to_numpy(float),
            table["folded_faces"].to_numpy(int),
            self._seeds,
            self._cells.astype(np.int32),
            self._deformed,
            self._subjects,
            self._max_distances,
            self._has_correspondence,
        )
