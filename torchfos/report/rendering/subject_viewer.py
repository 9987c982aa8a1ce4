"""The data of `templates/subjects.html`: each subject over its registered template."""

from typing import Any

import numpy as np

from torchfos.mesh.sampling import build_coarse_faces
from torchfos.report.rendering.interactive_viewer import describe_view, encode_array, encode_faces
from torchfos.report.rendering.overlays import compute_color_limit
from torchfos.results.registration_previews import RegistrationPreviews, describe_exclusion
from torchfos.results.surface_maps import OrientedSurface

_COLORMAP = "Oranges"
_COORDINATE_BITS = 10  # A point is one uint32.


def build_subject_scene(
    surface: OrientedSurface, previews: RegistrationPreviews | None, unit: str
) -> dict[str, Any] | None:
    """Return the table's `rows`, failures first and then by distance, and the viewer's `data`.

    `surface` has the template's faces and pose, and `unit` is its unit of length.
    """
    if not previews:
        return None
    arrays = previews.deformed, previews.subjects, previews.max_distances[..., None]
    is_drawable = np.logical_and.reduce([np.isfinite(array).all((1, 2)) for array in arrays])
    is_valid = previews.statuses == "ok"
    order = np.lexsort((-np.nan_to_num(previews.distances), is_valid))
    rows = [
        {
            "id": str(previews.ids[row]),
            "initial_distance": float(previews.initial_distances[row]),
            "distance": float(previews.distances[row]),
            "max_distance": float(previews.max_distances[row].max()),
            "folded_face_count": int(previews.folded_face_counts[row]),
            "failure": describe_exclusion(previews.statuses[row]),
            "is_drawable": bool(is_drawable[row]),
        }
        for row in order
    ]
    typical_distances = previews.max_distances[is_drawable & is_valid]
    # With twice the usual limit, typical subjects are pale, and their wireframes stand out.
    limit = 2 * compute_color_limit(typical_distances) if typical_distances.size else 1
    data = {
        **describe_view(surface, [_COLORMAP], previews.seeds),
        "faces": encode_faces(
            build_coarse_faces(surface.faces, previews.cells), len(previews.seeds)
        ),
        "hasCorrespondence": previews.has_correspondence,
        "coordinateBits": _COORDINATE_BITS,
        "legend": {"colormap": _COLORMAP, "limits": (0, limit), "unit": unit},
        "subjects": [_encode_subject(previews, row) if is_drawable[row] else None for row in order],
    }
    vertex_counts = len(previews.seeds), len(surface.vertices)
    return {"rows": rows, "unit": unit, "vertex_counts": vertex_counts, "data": data}


def _encode_subject(previews: RegistrationPreviews, row: int) -> dict[str, Any]:
    """Quantize a subject. The square root keeps small distances precise next to a large one."""
    distances = previews.max_distances[row]
    max_distance = float(distances.max())
    return {
        "deformed": _encode_points(previews.deformed[row]),
        "points": _encode_points(previews.subjects[row]),
        "distances": encode_array((255 * np.sqrt(distances / (max_distance or 1))).round(), "u1"),
        "maxDistance": max_distance,
    }


def _encode_points(points: np.ndarray) -> dict[str, Any]:
    """Quantize (k, 3) `points` within their bounding box."""
    coordinates = np.ascontiguousarray(points.T, float)
    origin, steps = coordinates.min(1), np.ptp(coordinates, axis=1) / (2**_COORDINATE_BITS - 1)
    levels = ((coordinates - origin[:, None]) / np.where(steps, steps, 1)[:, None]).round()
    packed = 2.0 ** (_COORDINATE_BITS * np.arange(3)) @ levels
    return {
        "origin": origin.tolist(),
        "steps": steps.tolist(),
        "levels": encode_array(packed, "<u4"),
    }
