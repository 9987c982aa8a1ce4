"""The user's choice of views and color limits for the static surface figures."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from torchfos.base.errors import InputError
from torchfos.report.rendering.cameras import Camera, build_axis_camera, build_standard_cameras
from torchfos.report.rendering.overlays import SurfaceOverlay
from torchfos.results.surface_maps import OrientedSurface

#: One number is the limit of the absolute value; two are the lower and the upper limit.
type ColorLimits = float | Sequence[float]

_MAX_VIEW_COUNT = 8


@dataclass
class _FigureOptions:
    views: Sequence[str] = ()
    color_limits: Mapping[str, ColorLimits] = field(default_factory=dict)
    available_names: list[str] = field(default_factory=list)
    used_names: set[str] = field(default_factory=set)
    has_cameras: bool = False


_options: ContextVar[_FigureOptions | None] = ContextVar("figure_options", default=None)


@contextmanager
def use_figure_options(
    views: Sequence[str] = (), color_limits: Mapping[str, ColorLimits] | None = None
) -> Iterator[None]:
    """Apply `views` and `color_limits` to each `SurfacePlotter` in this context.

    A key of `color_limits` is `BLOCK`, for the first row of the block's figure, or `BLOCK:WORD`,
    for its rows with WORD in their title. On exit, a key that matched no row raises `InputError`.
    """
    options = _FigureOptions([views] if isinstance(views, str) else views, color_limits or {})
    if len(options.views) > _MAX_VIEW_COUNT:
        raise InputError(f"views: {len(views)} are given, but a figure holds {_MAX_VIEW_COUNT}")
    for name, limits in options.color_limits.items():
        _resolve_limits(name, limits, is_signed=True)
    token = _options.set(options)
    try:
        yield
    finally:
        _options.reset(token)
    if (options.views or options.color_limits) and not options.has_cameras:
        raise InputError("views and color limits apply to surface figures, but this run has none")
    if unused := [name for name in options.color_limits if name not in options.used_names]:
        choices = ", ".join(f"'{name}'" for name in dict.fromkeys(options.available_names))
        raise InputError(*(f"color limits: '{name}' is not one of {choices}" for name in unused))


def parse_color_limits(arguments: Sequence[str]) -> dict[str, ColorLimits]:
    """Parse command-line `arguments` of the form `NAME=LIMIT` or `NAME=LOW,HIGH`."""
    color_limits: dict[str, ColorLimits] = {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        try:
            numbers = [float(word) for word in text.replace("\N{MINUS SIGN}", "-").split(",")]
        except ValueError:
            numbers = []
        if not (name and numbers):
            raise InputError(f"--color-limits: '{argument}' must be NAME=LIMIT or NAME=LOW,HIGH")
        color_limits[name.strip()] = numbers[0] if len(numbers) == 1 else numbers
    return color_limits


def select_cameras(surface: OrientedSurface) -> list[Camera] | None:
    """Return the cameras of the chosen views, or None if the user chose none."""
    if not (options := _options.get()):
        return None
    options.has_cameras, count = True, len(surface.component_names)
    cameras = build_standard_cameras(surface) + [
        build_axis_camera(surface, axis, sign, component)
        for component in (None, *range(count if count > 1 else 0))
        for axis in range(3)
        for sign in (-1, 1)
    ]
    by_name = {_normalize_view_name(camera.name): camera for camera in cameras}
    if unknown := [view for view in options.views if _normalize_view_name(view) not in by_name]:
        choices = ", ".join(f"'{name}'" for name in by_name)
        raise InputError(*(f"views: '{view}' is not one of {choices}" for view in unknown))
    return [by_name[_normalize_view_name(view)] for view in options.views] or None


def check_figure_options(surface: OrientedSurface, blocks: Sequence[str]) -> None:
    """Raise for a view that `surface` lacks, or color limits for none of the `blocks`."""
    select_cameras(surface)
    names = options.color_limits if (options := _options.get()) else {}
    prefixes, choices = tuple(f"{block}:" for block in blocks), ", ".join(map(repr, blocks))
    if unknown := [name for name in names if not f"{name}:".startswith(prefixes)]:
        raise InputError(*(f"color limits: '{name}' is not one of {choices}" for name in unknown))


def apply_color_limits(block: str, overlays: Sequence[SurfaceOverlay]) -> list[SurfaceOverlay]:
    """Return the rows of the figure of `block`, with the user's limits where there are any."""
    overlays = list(overlays)
    if not (options := _options.get()):
        return overlays
    options.available_names += [block, *(f"{block}:{overlay.title}" for overlay in overlays)]
    for name, limits in options.color_limits.items():
        word = name[len(block) + 1 :].strip().casefold() if name.startswith(f"{block}:") else ""
        for index, overlay in enumerate(overlays):
            if (name == block and index == 0) or (word and word in overlay.title.casefold()):
                resolved = _resolve_limits(name, limits, is_signed=overlay.limits[0] < 0)
                overlays[index] = replace(overlay, limits=resolved)
                options.used_names.add(name)
    return overlays


def _normalize_view_name(name: str) -> str:
    """Return `left lateral` for `Left-lateral`, and `left -x` for the label `left from -x`."""
    name = re.sub(r"\bfrom\b|_|(?<=\w)-(?=\w\w)", " ", name.replace("\N{MINUS SIGN}", "-"))
    return " ".join(name.casefold().split())


def _resolve_limits(name: str, limits: ColorLimits, *, is_signed: bool) -> tuple[float, float]:
    bounds = (
        (-limits if is_signed else 0, limits) if isinstance(limits, int | float) else tuple(limits)
    )
    if len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
        raise InputError(
            f"color limits: '{name}' must be one positive number or two increasing ones, "
            f"but is {limits}"
        )
    return bounds[0], bounds[1]
