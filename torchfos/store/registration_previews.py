"""Serializers between `RegistrationPreviews` and the optional `previews.*` arrays of a result."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchfos.results.registration_previews import RegistrationPreviews

_PREFIX = "previews."
# fmt: off
_KEYS = (
    "ids", "statuses", "initial_distances", "distances", "folded_face_counts", "seeds", "cells",
    "deformed", "subjects", "max_distances", "has_correspondence",
)
# fmt: on


def serialize_previews(previews: RegistrationPreviews | None) -> dict[str, np.ndarray]:
    return {_PREFIX + key: np.asarray(getattr(previews, key)) for key in _KEYS} if previews else {}


def deserialize_previews(arrays: Mapping[str, Any]) -> RegistrationPreviews | None:
    if f"{_PREFIX}ids" not in arrays:
        return None
    fields = {key: arrays[_PREFIX + key] for key in _KEYS}
    fields["has_correspondence"] = bool(fields["has_correspondence"])
    return RegistrationPreviews(**fields)
