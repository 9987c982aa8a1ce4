"""Products with the kernel matrices K, K₂ and K₃ of fixed points, which are never stored."""

import torch

from torchfos.base.chunking import compute_inner_products
from torchfos.base.progress import track_progress
from torchfos.kernels.backends.registry import EXACT_CUTOFF, Backend
from torchfos.kernels.gaussian import GaussianKernel
from torchfos.kernels.normalization import CoordinateNormalizer

_MAX_BATCH_ELEMENTS = 2**25


class KernelOperator:
    """The matrices of a kernel and its convolutions (`power` 1, 2 or 3) at (s, 3) points."""

    def __init__(self, points: torch.Tensor, kernel: GaussianKernel, backend: Backend) -> None:
        self.kernel, self.backend = kernel, backend
        self.normalizer = CoordinateNormalizer(points.double(), kernel)
        self.points = self.normalizer.normalize_points(points.double())

    def _multiply_fields(self, fields: torch.Tensor, power: int, half: bool) -> torch.Tensor:
        """Return K or its half U times (m, s, 3) fields, as (s, m, 3)."""
        terms = self.kernel.build_mixture(power, self.normalizer.unit).build_term_table(
            EXACT_CUTOFF[fields.dtype]
        )
        columns = fields.to(self.points.device).transpose(0, 1)[self.normalizer.order].flatten(1)
        product = self.backend.apply_kernel(terms, self.points.to(fields.dtype), columns, half=half)
        # Each convolution adds a factor of volume.
        product *= self.normalizer.unit ** (3 * (power - 1))
        return product.unflatten(1, (-1, 3))[self.normalizer.inverse]

    def apply(self, fields: torch.Tensor, power: int = 1) -> torch.Tensor:
        """Return the product with each of (m, s, 3) fields, in their own precision."""
        return self._multiply_fields(fields, power, half=False).transpose(0, 1).to(fields.device)

    def compute_gram(self, momenta: torch.Tensor) -> torch.Tensor:
        """Return the (n, n) float64 Sigma: p_iᵀ K₃ p_j for (n, s, 3) momenta, after centering.

        The momenta are read a few subjects at a time, so they may be mapped from a file.
        """
        mean = momenta.mean(0)
        batches = momenta.tensor_split(-(-momenta.numel() // _MAX_BATCH_ELEMENTS))
        half_columns = []
        for batch in track_progress(batches, "Shape Gram matrix", len(batches)):
            fields = self._multiply_fields(batch - mean, 3, half=True).transpose(0, 1)
            half_columns.append(
                compute_inner_products(momenta, fields, self.points.device, center_right=False)
            )
        half = torch.cat(half_columns, 1)
        return half + half.T
