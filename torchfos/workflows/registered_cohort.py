"""`RegisteredCohort`: subjects on one template, without labels. Every analysis starts from it."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from torchfos.base.chunking import iterate_chunks
from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list
from torchfos.base.row_storage import allocate_rows, take_rows
from torchfos.cohort.cohort import Cohort
from torchfos.cohort.metadata import SubjectMetadata
from torchfos.cohort.validation import check_part_names, find_used_vertices
from torchfos.estimators.blocks.field_block import FieldBlock
from torchfos.execution.local import register_subjects
from torchfos.kernels.gaussian import GaussianKernel
from torchfos.lddmm.alignment import compute_size
from torchfos.lddmm.shape_space import ShapeSpace
from torchfos.mesh.atlas import Atlas
from torchfos.mesh.surface import Surface
from torchfos.results.registration_previews import RegistrationPreviews
from torchfos.store.keys import build_registration_hasher
from torchfos.store.registrations import RegistrationStore, StoredRegistration, serialize_quality
from torchfos.workflows.registration_previews import PreviewCollector

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class RegisteredShapes:
    """The shapes of n subjects in one `space`.

    Attributes
    ----------
    momenta : (n, s, 3) float32 tensor
    vertices : (n, s, 3) tensor
        The subjects' own, in their own pose; without correspondence, the deformed templates.
    distances : (n, s) float32 tensor
        From each deformed vertex to the subject.
    sizes : (n,) float64 tensor
        The RMS radii of the surfaces as they were given.
    table : DataFrame
        The content of `registration.csv`. It keeps the rows of subjects that are excluded.
    failures : dict of str
        A message for each row whose registration must not be used.
    previews : RegistrationPreviews or None
        For a report. Like `table`, it keeps the subjects that are excluded.
    """

    space: ShapeSpace
    momenta: torch.Tensor
    vertices: torch.Tensor
    distances: torch.Tensor
    sizes: torch.Tensor
    table: pd.DataFrame
    failures: dict[int, str]
    previews: RegistrationPreviews | None = None

    def compute_aligned_vertices(self) -> torch.Tensor:
        """Return a float32 copy of `vertices` in the template's pose and size."""
        aligned = allocate_rows(len(self.vertices), self.vertices.shape[1:], torch.float32)
        if not self.space.has_correspondence:
            return aligned.copy_(self.vertices)
        for row, surface in enumerate(map(self.space.template.with_vertices, self.vertices)):
            aligned[row] = self.space.align_surface(surface).vertices
        return aligned


@dataclass(frozen=True, eq=False)
class RegisteredCohort:
    """n subjects with (n, s) `maps` on one `template`. `shapes` is None for maps alone."""

    metadata: SubjectMetadata
    template: Surface
    shapes: RegisteredShapes | None
    maps: dict[str, torch.Tensor]
    mask: torch.Tensor | None
    atlas: Atlas | None

    @property
    def ids(self) -> list[str]:
        """The n subjects' ids, in the order of the rows."""
        return self.metadata.ids

    @property
    def block_names(self) -> list[str]:
        return ["shape", *self.maps] if self.shapes else list(self.maps)

    @property
    def momenta(self) -> torch.Tensor:
        """The (n, s, 3) momenta that `shoot` the template to each subject."""
        return self.require_shapes().momenta

    @cached_property
    def vertices(self) -> torch.Tensor:
        """The (n, s, 3) corresponding vertices, in the template's pose and size."""
        return self.require_shapes().compute_aligned_vertices()

    @property
    def kernel(self) -> GaussianKernel:
        """The kernel of the `momenta`."""
        return self.require_shapes().space.kernel

    def require_shapes(self) -> RegisteredShapes:
        if not self.shapes:
            raise InputError("these subjects have maps alone, and no shapes")
        return self.shapes

    def compute_velocities(self) -> torch.Tensor:
        """Return the (n, s, 3) initial velocities K p at the template's vertices."""
        momenta, operator = self.momenta, self.require_shapes().space.operator
        velocities = allocate_rows(len(momenta), momenta.shape[1:], momenta.dtype)
        for rows in iterate_chunks(len(momenta), momenta[0].numel(), 2**25):
            velocities[rows] = operator.apply(momenta[rows])
        return velocities

    def build_field_block(self, block: str) -> FieldBlock:
        """Return the velocities for `shape`, or a map on the vertices that it uses."""
        if block not in self.block_names:
            raise InputError(f"block: '{block}' is not one of {format_list(self.block_names)}")
        if block not in self.maps:
            return FieldBlock.on_surface(self.template, self.compute_velocities(), None)
        mask = find_used_vertices(block, self.maps[block], self.mask)
        return FieldBlock.on_surface(self.template, self.maps[block], mask)

    def compute_gram(self, block: str = "shape") -> torch.Tensor:
        """Return the (n, n) float64 Gram matrix of a block, centered on the subjects' mean.

        For `shape` it is pᵀ K₃ p, the Sigma of Lila et al. 2024. For a map it is the mean product
        over the template's area.
        """
        if block == "shape" and self.shapes:
            return self.shapes.space.operator.compute_gram(self.momenta)
        return self.build_field_block(block).compute_gram()

    def exclude_failures(self) -> tuple[RegisteredCohort, np.ndarray]:
        """Return the subjects whose registration is valid, and their rows in this cohort."""
        rows, shapes = np.arange(len(self.metadata)), self.shapes
        if not (shapes and shapes.failures):
            return self, rows
        rows = np.setdiff1d(rows, list(shapes.failures))
        arrays = shapes.momenta, shapes.vertices, shapes.distances, shapes.sizes
        momenta, vertices, distances, sizes = (take_rows(array, rows) for array in arrays)
        shapes = RegisteredShapes(
            shapes.space, momenta, vertices, distances, sizes, shapes.table, {}, shapes.previews
        )
        maps = {name: take_rows(values, rows) for name, values in self.maps.items()}
        metadata = self.metadata.select_subjects(rows)
        return replace(self, metadata=metadata, shapes=shapes, maps=maps), rows


def list_surfaces(cohort: Cohort) -> list[Surface]:
    """Return each subject's surface; there are none for maps alone."""
    return getattr(cohort.geometry, "surfaces", [])


def get_template(cohort: Cohort, space: ShapeSpace | None) -> Surface:
    """Return the surface that results lie on; without a `space`, that of the cohort's maps."""
    if space:
        return space.template
    return cohort.template or Surface(cohort.vertices[0], cohort.faces, cohort.parts)  # type: ignore[index]


def build_registered_cohort(
    cohort: Cohort,
    space: ShapeSpace | None,
    store: RegistrationStore | None = None,
    *,
    with_previews: bool = False,
) -> RegisteredCohort:
    """Register the subjects that `store` lacks, and resample their maps to the template."""
    metadata = replace(cohort.metadata, labels=None, target=None)
    if not space:
        template = get_template(cohort, None)
        return RegisteredCohort(metadata, template, None, cohort.maps, cohort.mask, cohort.atlas)
    surfaces, shape = list_surfaces(cohort), space.template.vertices.shape
    momenta = allocate_rows(len(cohort), shape, torch.float32)
    distances = allocate_rows(len(cohort), shape[:1], torch.float32)
    if space.has_correspondence and cohort.vertices is not None:
        vertices, maps = cohort.vertices, cohort.maps
    else:
        check_part_names(surfaces, metadata, space.template.parts)
        vertices = allocate_rows(len(cohort), shape, torch.float32).fill_(torch.nan)
        maps = {
            name: allocate_rows(len(cohort), shape[:1], values[0].dtype).fill_(torch.nan)
            for name, values in cohort.maps.items()
        }
    records: dict[int, dict[str, object]] = {}
    failures: dict[int, str] = {}
    collector = None
    if with_previews:
        collector = PreviewCollector(space.template, len(cohort), space.has_correspondence)

    def collect_result(row: int, result: StoredRegistration) -> None:
        if collector:
            collector.add_registration(row, result)
        if not result.error:
            momenta[row], distances[row] = result.momenta, result.distances
        quality = {k: v for k, v in serialize_quality(result.quality).items() if v is not None}
        records[row] = {"id": metadata.ids[row], **quality, "backend": result.backend}
        if result.failure:
            failures[row] = f"{metadata.format_subject(row)}: {result.failure}"
        if not space.has_correspondence:
            records[row]["data_term"] = space.options.data_term
        if result.closest and result.deformed is not None:
            vertices[row] = result.deformed
            for name, values in cohort.maps.items():
                maps[name][row] = result.closest(values[row])

    def store_result(row: int, result: StoredRegistration) -> None:
        if store:
            store.write(keys[row], result)
        collect_result(row, result)

    keys = list(map(build_registration_hasher(space), surfaces)) if store else []
    for row, key in enumerate(keys):
        if store and (stored := store.read_completed(key)):
            collect_result(row, stored)
    missing_rows = [row for row in range(len(cohort)) if row not in records]
    try:
        register_subjects(space, missing_rows, surfaces.__getitem__, store_result)
    except KeyboardInterrupt:
        if store and not store.read_only:
            logger.warning(
                f"{len(records):,} of {len(cohort):,} subjects are stored; rerun to resume"
            )
        raise
    sizes = [compute_size(surface, space.has_correspondence) for surface in surfaces]
    table = pd.DataFrame([records[row] for row in range(len(cohort))])
    shapes = RegisteredShapes(
        space,
        momenta,
        vertices,
        distances,
        torch.tensor(sizes, dtype=torch.float64),
        table,
        dict(sorted(failures.items())),
        collector.build_previews(table) if collector else None,
    )
    return RegisteredCohort(metadata, space.template, shapes, maps, cohort.mask, cohort.atlas)
