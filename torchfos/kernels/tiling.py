"""An order of points in which neighbors are consecutive, so that far tiles can be skipped."""

import numpy as np
import torch

_CELL_SIZES = (4096, 256, 16)


def compute_spatial_order(points: torch.Tensor) -> torch.Tensor:
    """Return the (s,) permutation that sorts (s, 3) points into the leaves of a k-d tree.

    Cuts fall so that every aligned run of 16, 32, … or 4,096 points is one compact cell.
    """
    coordinates = points.detach().double()
    order = torch.arange(len(points), device=points.device)
    sizes = np.array([len(points)])
    while sizes.max() > _CELL_SIZES[-1]:  # One level of the tree, in one sort.
        lengths = torch.from_numpy(sizes).to(points.device)
        low, high = (
            torch.segment_reduce(coordinates, end, lengths=lengths, unsafe=True)
            for end in ("min", "max")
        )
        extents, axes = (high - low).max(1, keepdim=True)
        cells = torch.repeat_interleave(lengths, output_size=len(points))
        offsets = coordinates.gather(1, axes[cells]) - low.gather(1, axes)[cells]
        permutation = (cells + (offsets / (2 * extents[cells] + 1e-300))[:, 0]).argsort(stable=True)
        order, coordinates = order[permutation], coordinates[permutation]
        cell_sizes = np.select([cell_size < sizes for cell_size in _CELL_SIZES], _CELL_SIZES, sizes)
        left_sizes = cell_sizes * -(-sizes // (2 * cell_sizes))
        sizes = np.stack([left_sizes, sizes - left_sizes], 1).ravel()
        sizes = sizes[sizes > 0]
    return order


def compute_tile_distances(points: torch.Tensor, tile_size: int) -> torch.Tensor:
    """Return the (..., tiles, tiles) squared distances between the tiles' bounding boxes."""
    padding = -points.shape[-2] % tile_size
    padded = torch.cat([points, points[..., -1:, :].expand(*points.shape[:-2], padding, 3)], -2)
    low, high = padded.unflatten(-2, (-1, tile_size)).aminmax(dim=-2)
    box_distances = (low.unsqueeze(-2) - high.unsqueeze(-3)).clamp_(min=0).square_().sum(-1)
    return box_distances + box_distances.mT


def find_true_ranges(matrix: torch.Tensor) -> torch.Tensor:
    """Return (ranges, 3): the row, start and stop of each range of True, row by row."""
    edges = torch.nn.functional.pad(matrix, (1, 1)).diff().nonzero()
    return torch.cat([edges[::2], edges[1::2, 1:]], 1)
