"""Sums and means of per-vertex values over the regions of an atlas."""

import numpy as np
import scipy.sparse
import torch

from torchfos.base.chunking import iterate_rows
from torchfos.mesh.atlas import Atlas


def build_membership_matrix(atlas: Atlas) -> scipy.sparse.csr_array:
    """Return the (s, regions) matrix that is 1 where a vertex is in a region."""
    regions = atlas.regions.numpy()
    vertices = np.flatnonzero(regions >= 0)
    entries = np.ones(len(vertices)), (vertices, regions[vertices])
    return scipy.sparse.csr_array(entries, shape=(len(regions), len(atlas.names)))


def average_regions(values: torch.Tensor, atlas: Atlas, areas: np.ndarray) -> np.ndarray:
    """Return the (n, regions) float64 means of (n, s) `values`, weighted by (s,) `areas`.

    Vertices of zero area are ignored, and a region that has no others is NaN.
    """
    weights = (build_membership_matrix(atlas) * areas[:, None]).tocsr()
    weights.eliminate_zeros()  # A stored zero would propagate the NaN of a masked vertex.
    sums, totals = [rows.numpy() @ weights for _, rows in iterate_rows(values)], weights.sum(0)
    return np.concatenate(sums) / np.where(totals > 0, totals, np.nan)
