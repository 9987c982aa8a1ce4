"""A diffeomorphism of space, given by momenta at control points."""

import math
import zipfile
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchfos.base.arrays import Array, compute_batch_shape, parse_points
from torchfos.base.errors import InputError
from torchfos.base.torch_modes import is_tracing, use_default_modes
from torchfos.kernels.gaussian import GaussianKernel
from torchfos.lddmm.shooting import (
    DEFAULT_STEP_COUNT,
    integrate_geodesic,
    parse_count,
    parse_geodesic,
)
from torchfos.lddmm.transport import transport_points
from torchfos.mesh.converters import convert_mesh, get_points, is_mesh

_MAX_TIME = 100
_MAX_STEP_COUNT = 1280
# The RMS integration error may be this fraction of the displacement, plus this of the widest width.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 3e-3, 1e-4
# Autograd stores every stage of this many points at once.
_JACOBIAN_BATCH_SIZE = 2**16


class Deformation:
    """The flow of the geodesic that starts at (s, 3) `points` with `momenta`, under `kernel`.

    `points` may be a mesh, and `momenta` a (b, s, 3) batch. Results are differentiable, once, in
    both. They are float64 if any input is, and on the device of the input points.

    `steps` is the number of integration steps per unit of time. By default it is 20, doubled until
    the error is 0.3% of the displacement; under `torch.compile` and `torch.func` it stays 20.
    """

    def __init__(
        self, points: Array, momenta: Array, kernel: GaussianKernel, *, steps: int | None = None
    ) -> None:
        self.points, self.momenta = parse_geodesic(points, momenta, kernel)
        self.kernel = kernel
        self.steps = None if steps is None else parse_count("steps", steps)

    def __repr__(self) -> str:
        return f"<Deformation: {self.points.shape[-2]:,} control points; {self.kernel}>"

    @torch.no_grad()
    def _choose_step_count(self, time: float = 1.0) -> int:
        """Return the steps per unit of time that are accurate up to `time`, and at least to ±1."""
        if self.steps or is_tracing():
            return self.steps or DEFAULT_STEP_COUNT
        duration = max(1.0, abs(time))
        momenta = self.momenta * math.copysign(duration, time)

        def compute_displacements(step_count: int) -> torch.Tensor:
            steps = math.ceil(step_count * duration)
            return integrate_geodesic(self.points, momenta, self.kernel, steps)[..., :3]

        step_count = DEFAULT_STEP_COUNT
        coarse = compute_displacements(step_count // 2)
        floor = _ABSOLUTE_TOLERANCE * max(self.kernel.widths) * math.sqrt(momenta.shape[-2])
        while step_count <= _MAX_STEP_COUNT:
            fine = compute_displacements(step_count)
            # The method is of second order, so the finer error is a third of the difference.
            errors = torch.linalg.matrix_norm(fine - coarse) / 3
            if (errors <= _RELATIVE_TOLERANCE * torch.linalg.matrix_norm(fine) + floor).all():
                return step_count
            coarse, step_count = fine, 2 * step_count
        raise InputError(
            f"the geodesic to time {time:g} does not converge with {_MAX_STEP_COUNT:,} steps; the "
            "momenta are too large for the kernel. Check that they belong to it, or set `steps`"
        )

    def transform(self, points: Any, time: float = 1.0) -> Any:
        """Return (m, 3) `points` at `time`, which may be negative or above 1.

        A mesh gives a `Surface`, or a list of them for a batch of momenta.
        """
        if is_mesh(points):
            surface = convert_mesh(points)
            moved = self.transform(surface.vertices, time)
            if moved.ndim == 2:
                return surface.with_vertices(moved)
            return list(map(surface.with_vertices, moved.flatten(0, -3)))
        time = _parse_time(time)
        points, momenta = parse_points(points=points, momenta=self.momenta)
        steps = max(1, math.ceil(self._choose_step_count(time) * abs(time)))
        controls, momenta = self.points.to(points), momenta.to(points) * time
        return transport_points(controls, momenta, self.kernel, steps, points)

    def invert(self) -> Deformation:
        """Return the inverse: the same geodesic, run backward from its end."""
        change = integrate_geodesic(
            self.points, self.momenta, self.kernel, self._choose_step_count()
        )
        end_points, end_momenta = self.points + change[..., :3], self.momenta + change[..., 3:]
        return Deformation(end_points, -end_momenta, self.kernel, steps=self.steps)

    def compute_path(self, points: Any = None, frame_count: int = 11) -> torch.Tensor:
        """Return the (frame_count, m, 3) `points` at even times from 0 to 1.

        By default they are the control points.
        """
        frame_count = parse_count("frame_count", frame_count, 2)
        points, momenta = parse_points(
            points=self.points if points is None else get_points(points), momenta=self.momenta
        )
        controls, momenta = self.points.to(points), momenta.to(points) / (frame_count - 1)
        steps, frames = -(-self._choose_step_count() // (frame_count - 1)), [points]
        for _ in range(frame_count - 1):
            frames.append(transport_points(controls, momenta, self.kernel, steps, frames[-1]))
            change = integrate_geodesic(controls, momenta, self.kernel, steps)
            controls, momenta = controls + change[..., :3], momenta + change[..., 3:]
        return torch.stack(torch.broadcast_tensors(*frames))

    @use_default_modes()
    def compute_jacobian_determinant(self, points: Any, time: float = 1.0) -> torch.Tensor:
        """Return the (m,) local volume ratios at `points`. They are not differentiable."""
        points, momenta = parse_points(points=get_points(points), momenta=self.momenta)
        steps = self._choose_step_count(_parse_time(time))
        constant = Deformation(self.points.detach(), momenta.detach(), self.kernel, steps=steps)
        batch_shape = compute_batch_shape(points, momenta, self.points)
        determinants = []
        for batch in points.detach().expand(*batch_shape, -1, -1).split(_JACOBIAN_BATCH_SIZE, -2):
            with torch.enable_grad():
                start = batch.clone().requires_grad_()
                # Points do not interact, so the gradient of a sum has each point's own derivative.
                sums = constant.transform(start, time).flatten(0, -2).sum(0)
                rows = [torch.autograd.grad(total, start, retain_graph=True)[0] for total in sums]
            determinants.append(torch.linalg.det(torch.stack(rows, -2)))
        return torch.cat(determinants, -1)

    def save(self, path: str | PathLike[str]) -> None:
        """Write an npz archive with the arrays `points`, `momenta`, `widths` and `steps`."""
        points, momenta = self.points.numpy(force=True), self.momenta.numpy(force=True)
        with Path(path).open("wb") as file:
            np.savez(
                file,
                points=points,
                momenta=momenta,
                widths=self.kernel.widths,
                steps=self.steps or 0,
            )

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Deformation:
        """Read what `save` wrote, onto the CPU."""
        try:
            arrays = np.load(path)
            points, momenta, widths = (arrays[name] for name in ("points", "momenta", "widths"))
            steps = int(arrays["steps"]) if "steps" in arrays else 0
        except (OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: cannot be read as a saved Deformation ({error})") from None
        return cls(points, momenta, GaussianKernel(widths), steps=steps or None)


def _parse_time(time: Any) -> float:
    if isinstance(time, torch.Tensor) and time.ndim == 0 and not time.requires_grad:
        time = time.item()
    if not (isinstance(time, int | float | np.number) and abs(float(time)) <= _MAX_TIME):
        raise InputError(f"time must be a number from -{_MAX_TIME} to {_MAX_TIME}, not {time!r}")
    return float(time)
