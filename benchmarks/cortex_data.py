"""The cortex benchmark's surfaces, from ../shared/data."""

from pathlib import Path

import nibabel
import numpy as np
import torch

from torchfos.mesh.geometry import compute_rms_radius
from torchfos.mesh.procrustes import align_vertices
from torchfos.mesh.surface import Surface

DATA = Path(__file__).parents[2] / "shared" / "data"


def _load_hemispheres(pattern: str, sides: tuple[str, str]) -> Surface:
    (left, left_faces), (right, right_faces) = (
        nibabel.load(DATA / "cortex" / pattern.format(side)).agg_data(("pointset", "triangle"))
        for side in sides
    )
    return Surface(np.vstack([left, right]), np.vstack([left_faces, right_faces + len(left)]))


def load_cortex_pair(depth: float = 0.5) -> tuple[Surface, Surface]:
    """conte69 and one person's cortex aligned to it: white at depth 0, pial at 1."""
    template = _load_hemispheres("conte69_32k_{}.gii", ("lh", "rh"))
    white, pial = (
        _load_hemispheres(f"sub-02_space-32k_hemi-{{}}_{name}.surf.gii", ("L", "R")).vertices
        for name in ("white", "pial")
    )
    size = float(compute_rms_radius(template.vertices))
    target = align_vertices(white.lerp(pial, depth), template.vertices, size)
    return template, Surface(target.float(), template.faces)


def split_faces(surface: Surface, selected: torch.Tensor | None = None) -> Surface:
    """The surface with each face, or each of the (f,) `selected` ones, split into four."""
    selected = torch.ones(len(surface.faces), dtype=torch.bool) if selected is None else selected
    corners = surface.faces[selected]
    half_edges = torch.stack([corners, corners.roll(-1, 1)], -1).sort(-1).values
    edges, midpoints = half_edges.flatten(0, 1).unique(dim=0, return_inverse=True)
    midpoints = midpoints.view(-1, 3) + len(surface.vertices)
    outer = torch.stack([corners, midpoints, midpoints.roll(1, 1)], -1).flatten(0, 1)
    return Surface(
        torch.cat([surface.vertices, surface.vertices[edges].mean(1)]),
        torch.cat([surface.faces[~selected], outer, midpoints]),
    )
