"""The shape and maps of a fitted run, on its template. The run directory is not modified."""

from pathlib import Path

import numpy as np
import torch

from torchfos.base.errors import InputError
from torchfos.base.formatting import format_count, format_list, suggest_name
from torchfos.cohort.cohort import Cohort
from torchfos.cohort.validation import find_used_vertices
from torchfos.config.loader import load_study_config, read_config_content
from torchfos.config.study import StudyConfig
from torchfos.mesh.validation import have_same_faces
from torchfos.store.keys import build_registration_hasher
from torchfos.store.layout import FIT_RESULT_FILE, STUDY_FILE
from torchfos.store.registrations import RegistrationStore
from torchfos.store.results import read_fit_result
from torchfos.store.run_directory import RunDirectory
from torchfos.workflows.blocks import SHAPE
from torchfos.workflows.model import load
from torchfos.workflows.registered_cohort import build_registered_cohort, list_surfaces


class RunReader:
    """Reads every subject that a run's study lists, of any class, from the current files.

    Attributes
    ----------
    row_by_id : the row of each subject's first scan
    exclusion_reasons : by id, why a subject cannot be used
    surface : the run's mean surface
    notes : messages for the user
    """

    def __init__(self, path: Path) -> None:
        self.path, run_directory = path, RunDirectory.open(path, "run")
        if not (result_path := run_directory.get_result_path(FIT_RESULT_FILE)).exists():
            raise InputError(f"{path}: has no {FIT_RESULT_FILE}; run `torchfos fit`")
        config, self._cohort = _load_cohort(run_directory)
        model = load(path, device="cpu", backend=config.settings.backend)
        self.surface = read_fit_result(result_path).surface
        self._space, self._store = model.space, RegistrationStore(path, read_only=True)
        if not self._space or self._space.has_correspondence:
            faces = self._cohort.faces
            if faces is None or not have_same_faces(faces, model.template.faces):
                raise InputError(
                    f"{path}: its subjects' files no longer have the mesh that it was fitted on; "
                    "run `torchfos fit` again"
                )
        self.row_by_id: dict[str, int] = {}
        for row, name in enumerate(self._cohort.ids):
            self.row_by_id.setdefault(name, row)
        self.notes = []
        if repeat_count := len(self._cohort) - len(self.row_by_id):
            count_text = format_count(repeat_count, "later scan")
            self.notes.append(f"{path.name}: dropped {count_text}; each subject's first is used")
        self.exclusion_reasons: dict[str, str] = {}
        self._unregistered_ids: set[str] = set()
        if self._space:
            surfaces = list_surfaces(self._cohort)
            compute_key = build_registration_hasher(self._space)
            for name, row in self.row_by_id.items():
                if not (registration := self._store.read(compute_key(surfaces[row]))):
                    self._unregistered_ids.add(name)
                elif registration.failure:
                    self.exclusion_reasons[name] = "the registration failed"

    def check_field(self, name: str) -> None:
        """Raise unless `name` is the run's shape or one of its maps."""
        fields = [SHAPE] * bool(self._space) + list(self._cohort.maps)
        if name not in fields:
            raise InputError(
                f"{self.path}: has no '{name}'{suggest_name(name, fields)}; the block's name, or "
                f"its `field`, must be one of {format_list(fields)}"
            )

    def read_field(self, name: str, ids: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return (n, s) map values or (n, s, 3) displacements, and the (s,) mask of used vertices.

        Displacements are those of the aligned surfaces. Momenta are unsuitable, as very different
        ones give nearly the same surface.
        """
        cohort, space = self._cohort.subset([self.row_by_id[name] for name in ids]), self._space
        maps, surfaces = cohort.maps, list_surfaces(cohort)
        if space and not space.has_correspondence:
            self._check_registered(ids)
            registered = build_registered_cohort(cohort, space, self._store)
            maps, vertices = registered.maps, registered.shapes.vertices  # type: ignore[union-attr]
        if name != SHAPE:
            return maps[name].numpy(), find_used_vertices(name, maps[name], cohort.mask).numpy()
        assert space
        if space.has_correspondence:  # Alignment suffices, so subjects need no registration.
            vertices = torch.stack([space.align_surface(x).vertices.float() for x in surfaces])
        return vertices.sub_(space.template.vertices).numpy(), np.ones(vertices.shape[1], bool)

    def _check_registered(self, ids: list[str]) -> None:
        if missing_ids := [name for name in ids if name in self._unregistered_ids]:
            raise InputError(
                f"{self.path}: has no registration of {format_count(len(missing_ids), 'subject')}: "
                f"{format_list(missing_ids)}. `torchfos register`, on the study of this run, adds "
                "subjects of other classes; after surfaces or settings change, use `torchfos fit`."
            )


def _load_cohort(run_directory: RunDirectory) -> tuple[StudyConfig, Cohort]:
    """Load the study that is stored in `run_directory`, and its subjects."""
    study_path = run_directory.get_result_path(STUDY_FILE)
    if "subjects" not in read_config_content(study_path):
        raise InputError(
            f"{run_directory.path}: was fitted to a Cohort in memory, so it has no paths to read "
            "the subjects from; fit a study file"
        )
    try:
        config = load_study_config(study_path)
        return config, Cohort.from_study(config)
    except InputError as error:
        raise InputError(
            *error.problems,
            f"{run_directory.path}: reads its subjects from the paths in {STUDY_FILE}. If they "
            "have moved, run `torchfos fit` again; it reuses the registrations.",
        ) from None
