"""Reading a study's subjects from its source, singly or in parallel."""

from collections.abc import Iterator
from itertools import batched, chain
from pathlib import Path

import numpy as np
import torch

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.base.parallel import parallel_map
from torchfos.base.progress import track_progress
from torchfos.cohort.loading.file_reader import FileReader, LoadedSurface
from torchfos.cohort.loading.segmentation import Mesher, SegmentationSource
from torchfos.cohort.loading.source import Scan, ScanSource, SurfaceFileSource, TemplateSource
from torchfos.config.study import StudyConfig
from torchfos.io.path_patterns import PathPattern
from torchfos.io.tables.table import Table
from torchfos.mesh.surface import Surface
lazy from torchfos.cohort.loading.freesurfer import FreeSurferSource

_BATCH_SIZE = 16  # Bounds the threads, and the scans that are in memory at once.
_MISSING_FILE_MESSAGE = "a file is missing"


def build_source(
    config: StudyConfig, template: LoadedSurface | None, mesher: Mesher | None
) -> ScanSource:
    """Return the source for the type of input that `config` names."""
    if config.segmentations:
        return SegmentationSource(config.segmentations, mesher)
    if config.freesurfer:
        return FreeSurferSource(config.freesurfer)
    return SurfaceFileSource(config) if config.surfaces else TemplateSource(template)


class ScanReader:
    """Reads the rows of `table`. `path_errors` has a message for each missing or shared file."""

    def __init__(
        self,
        config: StudyConfig,
        table: Table,
        template: LoadedSurface | None = None,
        mesher: Mesher | None = None,
    ) -> None:
        self.source, self.table = build_source(config, template, mesher), table
        self.map_sources, self.path_errors = config.maps, ErrorCollector()
        self.convert_lps = config.convert_lps
        map_files = [source.file for parts in config.maps.values() for source in parts.values()]
        self.paths = {
            pattern: PathPattern(pattern).locate_files(table, self.path_errors)
            for pattern in dict.fromkeys(filter(None, [*self.source.patterns, *map_files]))
        }

    def describe_unlisted_files(self, table: Table) -> list[str]:
        """Return a note about subjects that have files but no row in `table`, if there are any."""
        return PathPattern(next(iter(self.paths))).describe_unlisted_files(table)

    def read_surface(self, row: int) -> Surface:
        """Read one subject's float32 surface, equal to that in the cohort."""
        scan = Scan(self.table.ids[row])
        errors = ErrorCollector()
        with errors.collect_errors(f"subject {scan.id}: "):
            self.source.read_into(scan, self._build_file_reader(row))
        errors.raise_if_any()
        if scan.surface is None:
            raise InputError("the study has maps alone, and no surfaces")
        return scan.surface

    def iterate_scans(self, errors: ErrorCollector) -> Iterator[Scan]:
        """Yield the readable scans in order; `errors` receives the messages about the others."""
        errors += self.path_errors
        # The first subject is read alone, as threads must not import a format's libraries at once.
        batches = [(0,), *batched(range(1, len(self.table)), _BATCH_SIZE, strict=False)]
        results = chain.from_iterable(parallel_map(self._read_scan, rows) for rows in batches)
        for result in track_progress(results, "reading subjects", len(self.table)):
            if isinstance(result, Scan):
                yield result
            else:
                errors += [text for text in result if not text.endswith(_MISSING_FILE_MESSAGE)]

    def _build_file_reader(self, row: int) -> FileReader:
        def locate_file(pattern: str) -> Path:
            if path := self.paths[pattern][row]:
                return path
            raise InputError(_MISSING_FILE_MESSAGE)

        return FileReader(locate_file, self.convert_lps)

    def _read_scan(self, row: int) -> Scan | ErrorCollector:
        scan, reader = Scan(self.table.ids[row]), self._build_file_reader(row)
        mesh, errors, prefix = None, ErrorCollector(), f"subject {scan.id}: "
        with errors.collect_errors(prefix):
            mesh = self.source.read_into(scan, reader)
        for name, sources in self.map_sources.items():
            with errors.collect_errors(prefix):
                if mesh is None:  # Corrupt map files are still reported.
                    for part, source in sources.items():
                        if source.file:
                            reader.read_file(source.file, part)
                    continue
                arrays, scan.files[f"maps.{name}"] = reader.read_arrays(sources, mesh)
                values = [array.values for array in arrays.values()]
                with np.errstate(over="ignore"):  # `check_maps` reports infinite values.
                    scan.maps[name] = torch.from_numpy(np.concatenate(values, dtype=np.float32))
        return scan if mesh and not errors else errors
