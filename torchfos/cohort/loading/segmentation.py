"""Subjects' surfaces from label volumes: the study key `segmentations`."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list
from torchfos.cohort.loading.file_reader import FileReader, LoadedSurface
from torchfos.cohort.loading.source import Scan, ScanSource
from torchfos.config.study import SegmentationSettings
from torchfos.io.segmentations import (
    MeshedSegmentation,
    PartLabels,
    mesh_segmentation,
    normalize_part_labels,
)

type Mesher = Callable[[Path, PartLabels], MeshedSegmentation]


class SegmentationSource(ScanSource):
    """One label map per subject. `mesher` is `mesh_segmentation`, or a cache of it."""

    def __init__(self, settings: SegmentationSettings, mesher: Mesher | None) -> None:
        self.patterns, self.has_correspondence = [settings.file], False
        self._parts, self._mesher = (
            normalize_part_labels(settings.parts),
            mesher or mesh_segmentation,
        )
        self._warnings: dict[str, list[str]] = {}
        self._segment_labels: dict[str, dict[str, int]] = {}

    def read_into(self, scan: Scan, reader: FileReader) -> LoadedSurface:
        path = reader.locate(self.patterns[0])
        result = self._mesher(path, self._parts)
        scan.set_surface(result.surface, str(path))
        self._warnings[str(path)] = result.warnings
        self._segment_labels[str(path)] = result.segment_labels
        return LoadedSurface(result.surface)

    def update_cohort_arguments(self, arguments: dict[str, Any], scans: list[Scan]) -> list[str]:
        self._check_segment_labels(scans)
        ids_by_warning = defaultdict(list)
        for scan in scans:
            for warning in self._warnings[scan.files["surfaces"]]:
                ids_by_warning[warning].append(scan.id)
        return [
            f"subject{'s' * (len(ids) > 1)} {format_list(ids)}: {warning}"
            for warning, ids in ids_by_warning.items()
        ]

    def _check_segment_labels(self, scans: list[Scan]) -> None:
        """Refuse a segment whose label puts it into different parts in different files."""
        ids: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for scan in scans:
            for name, label in self._segment_labels[scan.files["surfaces"]].items():
                ids[name][label].append(scan.id)
        if messages := [
            f"segmentations: the segment '{name}' has "
            + "; ".join(f"label {label} in {format_list(each)}" for label, each in by_label.items())
            + ". 3D Slicer numbers segments by their order; export all with one color table"
            for name, by_label in ids.items()
            if any(len({x in (part or ()) for x in by_label}) > 1 for part in self._parts.values())
        ]:
            raise InputError(*messages)
