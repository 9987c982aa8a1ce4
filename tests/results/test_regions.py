import numpy as np
import torch

from torchfos.mesh.atlas import Atlas
from torchfos.results.regions import average_regions


def test_regional_means_are_weighted_and_ignore_vertices_without_area():
    atlas = Atlas(torch.tensor([0, 0, 0, 1, -1]), ("used", "masked"))
    values = torch.tensor([[1, 4, torch.nan, torch.nan, 9], [2, 2, 7, 7, torch.nan]])
    means = average_regions(values, atlas, np.array([2.0, 1, 0, 0, 1]))
    np.testing.assert_allclose(means, [[2, np.nan], [2, np.nan]])
