"""The stored parameters of a `ShapeSpace`, which models and plans share."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torchfos.config.settings import Settings
from torchfos.kernels.gaussian import GaussianKernel
from torchfos.lddmm.shape_space import ShapeSpace
from torchfos.mesh.surface import Surface


def serialize_space(space: ShapeSpace) -> dict[str, Any]:
    return {"size": space.size, "widths": space.kernel.widths}


def deserialize_space(
    record: Mapping[str, Any], template: Surface, settings: Settings
) -> ShapeSpace:
    """Rebuild a space on the device and back end that `settings` select."""
    kernel = GaussianKernel(record["widths"])
    options = dataclasses.replace(settings.build_registration_options(), kernel=kernel)
    return ShapeSpace(template, record["size"], options)
