"""`Cohort`: the validated subjects of a study, in memory."""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Self

import numpy as np
import torch

from torchfos.base.arrays import Array
from torchfos.base.errors import ErrorCollector, InputError
from torchfos.base.formatting import format_count, format_list
from torchfos.cohort import arguments, metadata, selection, validation
from torchfos.cohort.geometry import CorrespondingMeshes, Geometry, IndependentMeshes, TemplateMaps
from torchfos.mesh.atlas import Atlas
from torchfos.mesh.surface import Surface
lazy from torchfos.cohort.loading.load import read_study_data
lazy from torchfos.config.loader import StudySource, load_study_config
lazy from torchfos.config.study import StudyConfig


class Cohort:
    """n subjects: their surfaces, the maps on them, and their metadata.

    A cohort has one of three forms: `vertices` and `faces` for meshes that correspond; a
    `template` with `maps` alone; or `surfaces` for meshes that do not correspond. Arrays may be
    NumPy or torch. They are held on the CPU, and shared rather than copied where possible. A mesh
    may be a Surface, a pyvista or nilearn mesh, or a dict of named parts. Each parameter but
    `exclude`, `files`, `continuous` and `new_levels` becomes the attribute of its name, of the type
    given first.

    Parameters
    ----------
    faces : (f, 3) int64 tensor
        Of the common mesh. With `surfaces`, of the template, or None without one.
    vertices : (n, s, 3) float tensor or None
        Also given as a list of meshes.
    template : Surface or None
        Also given as (s, 3) positions. Alone, the mesh that the maps lie on; otherwise what to
        register from.
    surfaces : list of Surface, or None
    maps : dict of (n, s) float tensors
        With `surfaces`, each is a list of one tensor per subject. Also given as nilearn surface
        images. Outside `mask`, values may be NaN.
    labels : (n,) array or None
        The user's own values; None where one is missing.
    target : (n,) float64 array or None
        A continuous outcome, in place of `labels`; NaN where it is missing. A Series names it.
    ids : list of str
        By default the row indices.
    mask : (s,) bool tensor or None
        The vertices of the common mesh or template whose map values are used.
    atlas : Atlas or None
        Also given as a region code or name per vertex.
    covariates : DataFrame or None
        Columns are float64 or categorical. Also given as a dict of columns or an (n, k) array.
        Few, repeated integers are categorical, unless their column is named in `continuous`.
    new_levels : names of covariates
        For scoring: those that may have a level which the model's fit lacked, such as a new site.
    groups : (n,) array of str, or None
        Rows that must share a fold. Rows with one id, or `sub-01_ses-1` and `sub-01_ses-2`, do.
    split : (n,) array of str, or None
        Fixed folds; None where one is missing.
    time : (n,) float64 array or None
        When each scan was made. The scans of one id then become a mean and a slope.
    parts : dict of int
        The vertex count of each part, in order. With `surfaces`, the template's or else the first
        subject's.
    exclude : list of str
        The ids of subjects to omit, before their meshes and maps are validated.
    accept : frozenset of str
        The ids of subjects that stay although they fail a plausibility check. Those checks run
        when the cohort is analyzed or scored, as they depend on the settings.
    files : dict of list of str
        For messages: where `surfaces` and each `maps.NAME` of each subject were read.

    Attributes
    ----------
    geometry : CorrespondingMeshes, TemplateMaps or IndependentMeshes
    metadata : SubjectMetadata
    notes : list of str
        Warnings about the data that do not prevent a fit.
    units : dict of str
        Those that a study or its files state. An analysis's setting `units` overrides them.
    """

    def __init__(
        self,
        faces: Array | None = None,
        vertices: Any = None,
        *,
        template: Any = None,
        surfaces: Sequence[Any] | None = None,
        maps: Mapping[str, Any] | None = None,
        labels: Any = None,
        target: Any = None,
        ids: Any = None,
        mask: Any = None,
        atlas: Any = None,
        covariates: Any = None,
        continuous: Sequence[str] = (),
        new_levels: Sequence[str] = (),
        groups: Any = None,
        split: Any = None,
        time: Any = None,
        parts: Mapping[str, int] | None = None,
        exclude: Any = None,
        accept: Any = None,
        files: Mapping[str, list[str]] | None = None,
    ) -> None:
        if faces is None and vertices is None and template is None and surfaces is None:
            template = arguments.find_image_mesh(maps)
        geometry = arguments.parse_geometry(faces, vertices, template, surfaces, maps, parts)
        ids = metadata.parse_ids(ids, arguments.count_subjects(geometry))

        errors, columns = ErrorCollector(), dict[str, Any]()
        continuous = [continuous] if isinstance(continuous, str) else list(map(str, continuous))
        for name, parse, values in (
            ("labels", metadata.parse_labels, labels),
            ("target", metadata.parse_target, target),
            ("covariates", partial(metadata.parse_covariates, continuous=continuous), covariates),
            ("groups", metadata.parse_groups, groups),
            ("split", metadata.parse_split, split),
            ("time", metadata.parse_time, time),
        ):
            with errors.collect_errors():
                metadata.check_row_order(name, values, ids)
                columns[name] = parse(values, ids)
        if labels is not None and target is not None:
            errors.append("give `labels` or `target`, not both")
        columns["target_name"] = str(getattr(target, "name", None) or "target")
        if not errors:
            metadata.parse_covariate_names("continuous", continuous, frame := columns["covariates"])
            columns["new_levels"] = metadata.parse_covariate_names("new_levels", new_levels, frame)
        self.geometry: Geometry = geometry
        self.metadata = metadata.SubjectMetadata(ids, **columns, files=dict(files or {}))
        self.accept = selection.parse_id_list("accept", accept, ids)
        if len(rows := selection.find_included_rows(exclude, ids)) < len(ids):
            self.geometry = geometry = geometry.select_subjects(rows)
            self.metadata = self.metadata.select_subjects(rows)
            ids = self.metadata.ids
        self.mask: torch.Tensor | None = None
        self.atlas: Atlas | None = None
        self.notes: list[str] = []
        self.units: dict[str, str] = {}
        with errors.collect_errors():
            self.mask = None if mask is None else arguments.parse_mask(mask, geometry)
            self.atlas = None if atlas is None else arguments.parse_atlas(atlas, geometry)
            self.notes += validation.check_maps(geometry, self.metadata, self.mask)
        with errors.collect_errors():
            self.notes += validation.check_meshes(geometry, self.metadata, self.mask, self.accept)
        errors.raise_if_any()
        if self.labels is not None and (
            unlabeled_ids := [ids[row] for row, label in enumerate(self.labels) if label is None]
        ):
            self.notes.append(
                f"without a label, and so not classified in a fit: {format_list(unlabeled_ids)}"
            )
        if self.target is not None and len(rows := np.flatnonzero(np.isnan(self.target))):
            unlabeled_ids = [ids[row] for row in rows]
            self.notes.append(f"without a target, and so not fitted: {format_list(unlabeled_ids)}")

    @classmethod
    def from_study(cls, study: StudySource | StudyConfig) -> Cohort:
        """Read every subject that `study` lists, regardless of class."""
        return read_study_data(load_study_config(study)).cohort

    ids = property(attrgetter("metadata.ids"))
    labels = property(attrgetter("metadata.labels"))
    target = property(attrgetter("metadata.target"))
    covariates = property(attrgetter("metadata.covariates"))
    groups = property(attrgetter("metadata.groups"))
    split = property(attrgetter("metadata.split"))
    time = property(attrgetter("metadata.time"))
    faces = property(attrgetter("geometry.faces"))
    template = property(attrgetter("geometry.template"))
    parts = property(attrgetter("geometry.parts"))
    maps = property(attrgetter("geometry.maps"))

    @property
    def vertices(self) -> torch.Tensor | None:
        return self.geometry.vertices if isinstance(self.geometry, CorrespondingMeshes) else None

    @property
    def surfaces(self) -> list[Surface] | None:
        return self.geometry.surfaces if isinstance(self.geometry, IndependentMeshes) else None

    @property
    def has_shape(self) -> bool:
        """Whether the subjects have surfaces of their own, as opposed to maps alone."""
        return not isinstance(self.geometry, TemplateMaps)

    def __len__(self) -> int:
        return len(self.metadata)

    def __repr__(self) -> str:
        mesh = format_count(sum(self.parts.values()), "vertex", "vertices")
        mesh = "meshes without correspondence" if self.surfaces else mesh
        predictors = ", ".join(["shape", *self.maps] if self.has_shape else self.maps)
        return f"<Cohort: {format_count(len(self), 'subject')}; {mesh}; {predictors}>"

    def subset(self, indices: Any) -> Self:
        """Return the subjects that `indices` selects: integers, a slice or (n,) booleans."""
        if not isinstance(indices, slice):
            indices = np.asarray(indices) if np.size(indices) else np.empty(0, int)
        rows = np.atleast_1d(np.arange(len(self))[indices])
        subset = object.__new__(type(self))  # The components are already validated.
        subset.geometry = self.geometry.select_subjects(rows)
        subset.metadata = self.metadata.select_subjects(rows)
        subset.mask, subset.atlas, subset.notes = self.mask, self.atlas, list(self.notes)
        subset.accept, subset.units = self.accept, self.units
        return subset

    def find_used_vertices(self, map_name: str) -> torch.Tensor:
        """Return the (s,) `mask` without the vertices where the map is missing or constant."""
        if isinstance(self.geometry, IndependentMeshes):
            raise InputError(f"map '{map_name}': resample it to a template to select its vertices")
        return validation.find_used_vertices(map_name, self.geometry.maps[map_name], self.mask)
