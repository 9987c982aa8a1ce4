"""Accumulation of scans into a cohort's arrays, grouped by mesh topology."""

from collections import Counter

import torch

from torchfos.base.formatting import format_count
from torchfos.base.row_storage import allocate_rows
from torchfos.cohort.loading.source import Scan
from torchfos.mesh.surface import Surface
from torchfos.mesh.validation import compute_face_keys


class ScanAccumulator:
    """Collects scans. Those with the first scan's mesh are copied directly into (n, s) arrays.

    Attributes
    ----------
    mesh_indices : list of int
        Equal for scans with equal meshes; the first scan's is 0.
    part_sizes : list of tuple
        Each scan's vertex count per part.
    arrays : dict of tensors
        Each map by name, and the vertices under None. Only the first `row_count` rows are set.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.row_count = capacity, 0
        self.scans: list[Scan] = []
        self.mesh_indices: list[int] = []
        self.part_sizes: list[tuple[int, ...]] = []
        self.arrays: dict[str | None, torch.Tensor] = {}
        self._mesh_index_by_key: dict[tuple[int, ...], int] = {}
        self._mesh_by_index: dict[int, Surface] = {}

    def add_scan(self, scan: Scan) -> None:
        """Add `scan`, replacing its tensors by views of shared ones where possible."""
        surface = scan.surface
        mesh_index = 0
        if surface:
            mesh_index, mesh = self._match_mesh(surface)
            vertices = surface.vertices if mesh_index else self._store_row(None, surface.vertices)
            scan.surface = mesh.with_vertices(vertices)
        if not mesh_index:
            scan.maps = {name: self._store_row(name, values) for name, values in scan.maps.items()}
            self.row_count += 1
        self.scans.append(scan)
        self.mesh_indices.append(mesh_index)
        self.part_sizes.append(tuple(surface.parts.values()) if surface else ())

    @property
    def has_majority_mesh(self) -> bool:
        """Whether more than half of the scans have the same mesh."""
        return 2 * max(Counter(self.mesh_indices).values()) > len(self.scans)

    def select_common_mesh(self, errors: list[str]) -> ScanAccumulator:
        """Keep the scans with the most frequent mesh, and add the others to `errors`."""
        common_index, scan_count = Counter(self.mesh_indices).most_common(1)[0]
        if scan_count == len(self.scans):
            return self
        reference_row, selected = self.mesh_indices.index(common_index), ScanAccumulator(scan_count)
        subjects = format_count(scan_count, "subject")
        size_texts = [" + ".join(f"{size:,}" for size in sizes) for sizes in self.part_sizes]
        for row, scan in enumerate(self.scans):
            if self.mesh_indices[row] == common_index:
                selected.add_scan(scan)
                continue
            cause = f"{size_texts[row]} vertices, against {size_texts[reference_row]} in {subjects}"
            if size_texts[row] == size_texts[reference_row]:
                cause = f"other faces than {subjects} with as many vertices"
            errors.append(
                f"subject {scan.id}: {scan.files['surfaces']}: has {cause}, such as "
                f"{self.scans[reference_row].id}; resample it to their mesh, or register without "
                "correspondence (`registration.data_term: varifold`)"
            )
        return selected

    def _store_row(self, name: str | None, values: torch.Tensor) -> torch.Tensor:
        if name not in self.arrays:
            self.arrays[name] = allocate_rows(self.capacity, values.shape, values.dtype)
        return self.arrays[name][self.row_count].copy_(values)

    def _match_mesh(self, surface: Surface) -> tuple[int, Surface]:
        """Return the mesh index of `surface`, and the first surface with identical faces."""

        def is_identical(index: int) -> bool:
            mesh = self._mesh_by_index[index]
            return mesh.parts == surface.parts and torch.equal(mesh.faces, surface.faces)

        if self.mesh_indices and is_identical(index := self.mesh_indices[-1]):
            return index, self._mesh_by_index[index]
        key = (*surface.parts.values(), hash(compute_face_keys(surface.faces).numpy().tobytes()))
        index = self._mesh_index_by_key.setdefault(key, len(self._mesh_index_by_key))
        mesh = self._mesh_by_index.setdefault(index, surface)
        return index, mesh if is_identical(index) else surface  # Its faces may be reordered.
