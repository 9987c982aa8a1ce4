"""Threshold-free cluster enhancement (Smith and Nichols 2009) on a triangle mesh.

TFCE(v) = ∫ e(v, h) h² dh from 0 to the height of v, where e(v, h) is the area of the cluster
that contains v at threshold h. Positive and negative values form separate clusters.

Exchanging sum and integral gives TFCE(v) = Σ_u area(u) m(u, v)³ / 3, with m the highest threshold
at which u and v are connected. One sweep from the highest vertex to the lowest finds every m.
"""

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components

from torchfos.base.jit import jit_compile
from torchfos.mesh.geometry import compute_vertex_areas
from torchfos.mesh.surface import Surface
from torchfos.mesh.topology import build_adjacency_matrix, find_edges

# Heights are sorted by the leading bits of their float32 form: 256 bins per octave, 2⁻⁶ to 2¹⁰.
_BIN_COUNT = 16 * 256
_BIN_SHIFT = 15
_FIRST_BIN = (127 - 6) * 256
_ROW_WIDTH = 6


class VertexGraph:
    """The m vertices of `surface` within the (s,) `mask`, and the edges between them.

    Attributes
    ----------
    edges : (e, 2) array
        Indices among the m vertices.
    areas : (m,) float32 array
        Vertex areas on the whole surface.
    """

    def __init__(self, surface: Surface, mask: torch.Tensor) -> None:
        is_used = mask.numpy(force=True)
        edges = find_edges(surface.faces.numpy(force=True)).endpoints
        self.edges = (is_used.cumsum() - 1)[edges[is_used[edges].all(1)]]
        self.areas = compute_vertex_areas(surface).float().numpy(force=True)[is_used]
        self._table = _build_neighbor_table(self.edges, len(self.areas))

    def compute_tfce(self, heights: np.ndarray, is_counted: np.ndarray | bool = True) -> np.ndarray:
        """Return the signed (m,) TFCE of (m,) finite `heights`, in units of a t statistic.

        Vertices outside the (m,) mask `is_counted` connect clusters, but add no area.
        """
        heights = np.ascontiguousarray(heights, np.float32)
        enhanced = np.zeros(len(heights))
        _sweep(heights, *self._table, self.areas * is_counted, enhanced)
        return np.sign(heights) * enhanced

    def compute_max_tfce(self, heights: np.ndarray) -> np.ndarray:
        """Return the (b,) largest absolute TFCE of each row of (b, m) `heights`."""
        rows, no_output = np.ascontiguousarray(heights, np.float32), np.empty(0)
        return np.array([_sweep(row, *self._table, self.areas, no_output) for row in rows])

    def label_clusters(self, signs: np.ndarray) -> np.ndarray:
        """Return (m,) labels of the connected sets of equal nonzero `signs`, and -1 elsewhere."""
        edges = self.edges[np.equal(*signs[self.edges].T)]
        labels = connected_components(build_adjacency_matrix(edges, len(signs)), directed=False)[1]
        return np.where(signs == 0, -1, labels)


def _build_neighbor_table(edges: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return rows of `_ROW_WIDTH` neighbors, and for each row the next of its vertex, or 0.

    Row v is the first of vertex v. Unused entries hold the vertex itself.
    """
    adjacency = build_adjacency_matrix(edges, size)
    degrees = np.diff(adjacency.indptr)
    owners = np.repeat(np.arange(size), degrees)
    levels, columns = np.divmod(np.arange(len(owners)) - adjacency.indptr[owners], _ROW_WIDTH)
    is_extra = (levels > 0) & (columns == 0)
    rows = np.where(levels > 0, size + is_extra.cumsum() - 1, owners)
    table = np.r_[np.arange(size), owners[is_extra]].repeat(_ROW_WIDTH).reshape(-1, _ROW_WIDTH)
    table[rows, columns] = adjacency.indices
    next_rows = np.zeros(len(table), np.uint32)
    next_rows[rows[np.flatnonzero(is_extra) - 1]] = rows[is_extra]
    return table.astype(np.min_scalar_type(max(size, 2**8))), next_rows


@jit_compile()
def compute_bin_indices(heights: np.ndarray) -> np.ndarray:
    """Return a bin for each of (m,) float32 `heights`, which increases with its absolute value."""
    bits, indices = heights.view(np.int32), np.empty(len(heights), np.uint16)
    for index in range(len(bits)):
        key = ((bits[index] & 0x7FFFFFFF) >> _BIN_SHIFT) - _FIRST_BIN
        indices[index] = min(max(key, 0), _BIN_COUNT - 1)
    return indices


@jit_compile()
def count_bins(heights: np.ndarray) -> np.ndarray:
    """Return the histogram of (b, m) float32 `heights` over `compute_bin_indices`."""
    counts = np.zeros(_BIN_COUNT, np.int64)
    for row in range(len(heights)):
        for key in compute_bin_indices(heights[row]):
            counts[key] += 1
    return counts


@jit_compile()
def _sort_descending(heights: np.ndarray) -> np.ndarray:
    """Return the indices of the `heights` above the first bin, from the highest bin down."""
    bins, positions = compute_bin_indices(heights), np.zeros(_BIN_COUNT, np.uint32)
    for key in bins:
        positions[key] += 1
    start = 0
    for key in range(_BIN_COUNT - 1, -1, -1):
        start, positions[key] = start + positions[key], start
    count, order = positions[0], np.empty(len(bins), np.uint32)
    for index, key in enumerate(bins):
        order[positions[key]] = index
        positions[key] += 1
    return order[:count]


@jit_compile(fastmath=True, error_model="numpy")
def _sweep(
    heights: np.ndarray,
    neighbors: np.ndarray,
    next_rows: np.ndarray,
    areas: np.ndarray,
    enhanced: np.ndarray,
) -> float:
    """Return the largest absolute TFCE, and write each vertex's to `enhanced` unless it is empty.

    Each local maximum starts a label, and `roots` maps a label to its cluster in one step. All
    vertices of a cluster gain the same, so each stores only its offset from the cluster's `gains`.
    """
    size = len(heights)
    order = _sort_descending(heights)
    labels = np.zeros((2, size), neighbors.dtype)  # by sign; 0 until the vertex is reached
    roots, successors = np.zeros(size + 1, np.uint32), np.empty(size + 1, np.uint32)
    extents, gains = np.empty(size + 1), np.empty(size + 1)
    merges = np.empty((size, 2), np.uint32)
    label_count = merge_count = 0
    for vertex in order:
        height = np.float64(heights[vertex])
        weight, side = abs(height) * height * height / 3, np.uint8(height < 0)
        root, row = np.uint32(0), vertex
        while True:
            # Most vertices touch one cluster, which these two find without a branch.
            lowest, highest = np.uint32(root - 1), root
            for column in range(_ROW_WIDTH):
                other = roots[labels[side, neighbors[row, column]]]
                lowest, highest = min(lowest, np.uint32(other - 1)), max(highest, other)
            root, other = highest, np.uint32(lowest + 1)
            if other == root:
                row = next_rows[row]
                if row == 0:
                    break
                continue
            if extents[other] > extents[root]:
                root, other = other, root
            gains[root] += extents[other] * weight
            gains[other] += extents[root] * weight - gains[root]
            extents[root] += extents[other]
            merges[merge_count, 0], merges[merge_count, 1] = other, root
            merge_count += 1
            label = other
            while roots[label] != root:  # `successors` links a cluster's labels in a ring
                roots[label] = root
                label = successors[label]
            successors[root], successors[other] = successors[other], successors[root]
        if root == 0:
            label_count += 1
            root = roots[label_count] = successors[label_count] = np.uint32(label_count)
            extents[root] = gains[root] = 0
        labels[side, vertex] = root
        extents[root] += areas[vertex]
        gains[root] += areas[vertex] * weight
        if len(enhanced):
            enhanced[vertex] = extents[root] * weight - gains[root]
    for index in range(merge_count - 1, -1, -1):
        gains[merges[index, 0]] += gains[merges[index, 1]]
    if len(enhanced):
        for vertex in order:
            enhanced[vertex] += gains[labels[np.uint8(heights[vertex] < 0), vertex]]
    return gains[1 : label_count + 1].max() if label_count else 0.0
