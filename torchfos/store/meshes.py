"""A run's meshes of segmentations, found by the content of the volume and the labels.

All processes of a run read the same mesh, even on processors that would round differently.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

import numpy as np

from torchfos.base.errors import InputError
from torchfos.base.hashing import hash_content
from torchfos.io.segmentations import MeshedSegmentation, PartLabels, mesh_segmentation
from torchfos.mesh.surface import Surface
from torchfos.store.atomic import CorruptFileError, read_arrays, write_arrays
from torchfos.store.layout import MESHES_DIRECTORY
from torchfos.store.run_directory import RunDirectory

_MESHING_VERSION = "2"
_MAX_HASHED_BYTES = 2**32  # Reading the header of a larger file may refuse it sooner.


class MeshCache:
    """`mesh_segmentation`, cached in the run directory `output` if there is one."""

    def __init__(self, output: Path | None, *, read_only: bool = False) -> None:
        self._output, self._read_only = output, read_only

    def __call__(self, path: Path, parts: PartLabels) -> MeshedSegmentation:
        try:
            if not self._output or path.stat().st_size > _MAX_HASHED_BYTES:
                return mesh_segmentation(path, parts)
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise InputError(f"{path}: cannot be opened: {error.strerror}") from None
        key = hash_content(_MESHING_VERSION, digest, json.dumps(parts))
        cache_path = self._output / MESHES_DIRECTORY / f"{key}.npz"
        with suppress(OSError, CorruptFileError, KeyError):
            arrays = read_arrays(cache_path)
            metadata = json.loads(arrays["about"].item())
            surface = Surface(arrays["vertices"], arrays["faces"], metadata["parts"])
            return MeshedSegmentation(surface, metadata["warnings"], metadata["segment_labels"])
        result = mesh_segmentation(path, parts)
        if not self._read_only:
            # The command reports an unusable `output` once, not for each subject.
            with suppress(OSError, InputError):
                RunDirectory.create(self._output, "run")
                cache_path.parent.mkdir(exist_ok=True)
                _write_mesh(cache_path, result)
        return result


def _write_mesh(path: Path, mesh: MeshedSegmentation) -> None:
    metadata = {
        "parts": mesh.surface.parts,
        "warnings": mesh.warnings,
        "segment_labels": mesh.segment_labels,
    }
    arrays = {
        "vertices": mesh.surface.vertices.float().numpy(),  # As a cohort holds them.
        "faces": mesh.surface.faces.numpy().astype(np.int32),
        "about": json.dumps(metadata),
    }
    write_arrays(path, arrays)
