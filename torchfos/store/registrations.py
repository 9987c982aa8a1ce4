"""Registrations in a run directory: one file each, named by a hash of all its inputs."""

import json
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from torchfos.lddmm.result import FAILURE_DESCRIPTIONS, Quality, Registration
from torchfos.mesh.closest_points import ClosestPoints
from torchfos.mesh.sampling import select_sample_indices
from torchfos.mesh.surface import Surface
from torchfos.store import layout
from torchfos.store.atomic import CorruptFileError, read_arrays, write_arrays

_WRITE_TIMEOUT_SECONDS = 3600


@dataclass(frozen=True, eq=False)
class StoredRegistration:
    """One subject's float32 (s, 3) momenta and (s,) residual distances.

    Without correspondence, also the (s, 3) deformed template and its closest points on the subject.
    An attempt that raised has the `error`'s text, and empty arrays.

    `deformed_sample` and `subject_sample` are the vertices of `select_sample_indices` of the
    deformed template and of the aligned subject. Files of format 1 lack them.
    """

    momenta: torch.Tensor
    distances: torch.Tensor
    quality: Quality
    backend: str
    deformed: torch.Tensor | None = None
    closest: ClosestPoints | None = None
    error: str = ""
    deformed_sample: torch.Tensor | None = None
    subject_sample: torch.Tensor | None = None

    @classmethod
    def from_registration(cls, result: Registration, target: Surface, backend: str) -> Self:
        """Keep what is stored of a `result` on the CPU, for the aligned subject `target`."""
        momenta, distances = result.momenta.float(), result.distances.float()
        deformed = result.deformed.float() if result.closest else None
        samples = (
            points[select_sample_indices(len(points))].float()
            for points in (result.deformed, target.vertices)
        )
        quality = result.quality
        return cls(momenta, distances, quality, backend, deformed, result.closest, "", *samples)

    @classmethod
    def from_error(cls, error: str, backend: str) -> Self:
        quality = Quality("error", math.nan, math.nan, 0, math.nan, 0)
        return cls(torch.empty(0, 3), torch.empty(0), quality, backend, error=error)

    @property
    def failure(self) -> str:
        """Why it must not be used; empty if it is valid."""
        quality = self.quality
        if quality.status == "ok":
            return ""
        details = f"RMS distance {quality.distance:.3g}, initially {quality.initial_distance:.3g}"
        cause = FAILURE_DESCRIPTIONS[quality.status]
        return f"the registration failed: {cause} ({self.error or details})"


def serialize_quality(quality: Quality) -> dict[str, object]:
    """Return the stored `quality`, whose keys are also the columns of `registration.csv`."""
    return {
        "status": quality.status,
        "initial_distance": quality.initial_distance,
        "distance": quality.distance,
        "folded_faces": quality.folded_faces,
        "energy": quality.energy,
        "iterations": quality.iterations,
        "surface_distance": quality.surface_distance,
    }


class RegistrationStore:
    """Any number of processes may share it, as files are written atomically."""

    def __init__(self, run_path: Path, *, read_only: bool = False) -> None:
        self._run_path, self.read_only = run_path, read_only

    def read(self, key: str) -> StoredRegistration | None:
        """Return the latest attempt, or None if there is none or its file is corrupt."""
        try:
            arrays = read_arrays(self._run_path / layout.get_registration_filename(key))
            metadata = json.loads(arrays.pop("about").item())
            tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
            momenta, distances = tensors["momenta"], tensors["distances"]
        except FileNotFoundError, CorruptFileError, KeyError:
            return None
        deformed, closest, values = tensors.get("deformed"), None, metadata["quality"]
        if deformed is not None:
            closest = ClosestPoints(tensors["corners"], tensors["weights"], distances.double())
        quality = Quality(
            values["status"],
            values["initial_distance"],
            values["distance"],
            values["folded_faces"],
            values["energy"],
            values["iterations"],
            values["surface_distance"],
        )
        backend, error = metadata["backend"], metadata["error"]
        samples = tensors.get("deformed_sample"), tensors.get("subject_sample")
        return StoredRegistration(
            momenta, distances, quality, backend, deformed, closest, error, *samples
        )

    def read_completed(self, key: str) -> StoredRegistration | None:
        """Return the registration, or None if it must be computed. Errors are retried."""
        registration = self.read(key)
        return None if registration and registration.error else registration

    def write(self, key: str, registration: StoredRegistration) -> None:
        if self.read_only:
            return
        metadata = {
            "quality": serialize_quality(registration.quality),
            "backend": registration.backend,
            "error": registration.error,
            "failure": registration.failure,
        }
        arrays = {"momenta": registration.momenta, "distances": registration.distances}
        if (closest := registration.closest) and registration.deformed is not None:
            arrays |= {"corners": closest.corners, "weights": closest.weights}
            arrays["deformed"] = registration.deformed
        if registration.deformed_sample is not None and registration.subject_sample is not None:
            arrays["deformed_sample"] = registration.deformed_sample
            arrays["subject_sample"] = registration.subject_sample
        path = self._run_path / layout.get_registration_filename(key)
        path.parent.mkdir(exist_ok=True)
        write_arrays(path, arrays | {"about": json.dumps(metadata)})

    def remove_partial_files(self) -> None:
        """Remove the incomplete files that killed processes left."""
        directory = self._run_path / layout.REGISTRATIONS_DIRECTORY
        for path in directory.glob(f"*{layout.PARTIAL_SUFFIX}"):
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _WRITE_TIMEOUT_SECONDS:
                    path.unlink()
