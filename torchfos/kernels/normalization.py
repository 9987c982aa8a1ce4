"""The coordinates in which kernel sums are computed."""

import torch

from torchfos.kernels.gaussian import GaussianKernel
from torchfos.kernels.tiling import compute_spatial_order


class CoordinateNormalizer:
    """Points in spatial order, centered, and measured in the kernel's widest width.

    Float32 is then accurate enough for any unit of length and any origin.
    """

    def __init__(self, points: torch.Tensor, kernel: GaussianKernel) -> None:
        self.unit = max(kernel.widths)
        self.center = points.detach().mean(0)
        self.order = compute_spatial_order(points)
        self.inverse = self.order.argsort()

    def normalize_vectors(self, vectors: torch.Tensor) -> torch.Tensor:
        return vectors[..., self.order, :] / self.unit

    def denormalize_vectors(self, vectors: torch.Tensor) -> torch.Tensor:
        return vectors[..., self.inverse, :] * self.unit

    def normalize_points(self, points: torch.Tensor) -> torch.Tensor:
        return self.normalize_vectors(points - self.center)

    def denormalize_points(self, points: torch.Tensor) -> torch.Tensor:
        return self.denormalize_vectors(points) + self.center
