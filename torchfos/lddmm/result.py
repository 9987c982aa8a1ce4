"""The result of a registration, and its quality."""

from dataclasses import dataclass
from typing import Literal

import torch

from torchfos.kernels.gaussian import GaussianKernel
from torchfos.lddmm.deformation import Deformation
from torchfos.mesh.closest_points import ClosestPoints

type Status = Literal["ok", "diverged", "folded", "unfinished", "distant", "error"]

FAILURE_DESCRIPTIONS: dict[Status, str] = {
    "diverged": "integration with finer steps does not reproduce the result",
    "folded": "more than 5% of the faces are folded",
    "unfinished": "not converged after `registration.max_iterations` iterations",
    "distant": (
        "the residual is large; the subject may have extra components, another unit or another "
        "vertex order, or `kernel.widths` or `registration.regularization` may be too large"
    ),
    "error": "an error was raised",
}


@dataclass(frozen=True)
class Quality:
    """The quality of a registration. Distances are RMS over the vertices, in the surfaces' unit.

    Attributes
    ----------
    status : {"ok", "diverged", "folded", "unfinished", "distant", "error"}
    initial_distance, distance : float
        From the template, and from the deformed template, to the subject. Without
        correspondence they are between the surfaces, both ways and weighted by area.
    folded_faces : int
        Faces that point against both the template's and the subject's.
    energy : float
        The deformation's pᵀKp.
    iterations : int
        Gradient evaluations.
    surface_distance : float or None
        Without correspondence, the mean of the distances whose RMS is `distance`.
    """

    status: Status
    initial_distance: float
    distance: float
    folded_faces: int
    energy: float
    iterations: int
    surface_distance: float | None = None


@dataclass(frozen=True, eq=False)
class Registration:
    """The result of registering a template to one subject.

    Attributes
    ----------
    momenta : (s, 3) tensor
    deformed : (s, 3) tensor
        The vertices that `shoot` gives for the momenta, to within the error of its integration.
    distances : (s,) tensor
        From each deformed vertex to the subject.
    quality : Quality
    points : (s, 3) tensor
        The template's vertices.
    kernel : GaussianKernel
        The kernel that gives the momenta their meaning.
    closest : ClosestPoints or None
        Without correspondence, `closest(values)` resamples a subject's map onto the template.
    """

    momenta: torch.Tensor
    deformed: torch.Tensor
    distances: torch.Tensor
    quality: Quality
    points: torch.Tensor
    kernel: GaussianKernel
    closest: ClosestPoints | None = None

    @property
    def deformation(self) -> Deformation:
        """The flow from the template to the subject, which transforms any points."""
        return Deformation(self.points, self.momenta, self.kernel)

    def to(self, device: torch.device) -> Registration:
        """Return the registration with its tensors on `device`."""
        closest = self.closest and ClosestPoints(
            *(tensor.to(device) for tensor in vars(self.closest).values())
        )
        momenta, deformed, distances, points = (
            tensor.to(device)
            for tensor in (self.momenta, self.deformed, self.distances, self.points)
        )
        return Registration(
            momenta, deformed, distances, self.quality, points, self.kernel, closest
        )
