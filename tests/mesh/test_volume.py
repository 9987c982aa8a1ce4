import math

import pytest
import torch
from helpers.meshes import sphere

from torchfos.mesh.surface import Surface, join_parts
from torchfos.mesh.volume import compute_enclosed_volume

BALL = sphere(600)


@pytest.mark.parametrize(("offset", "sign"), [(0, -1), (0.8, 1), (3, 1)])
def test_only_nested_component_is_cavity(offset, sign):
    small = Surface(BALL.vertices / 2 + torch.tensor([offset, 0, 0]), BALL.faces.flip(1))
    volume = compute_enclosed_volume(join_parts({"large": BALL, "small": small}))
    assert volume == pytest.approx(4 / 3 * math.pi * (1 + sign / 8), rel=0.02)


def test_open_surface_has_no_volume():
    assert math.isnan(compute_enclosed_volume(Surface(BALL.vertices, BALL.faces[1:])))
