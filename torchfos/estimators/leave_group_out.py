"""Residuals of groups that are left out of a linear smoother in turn: A[g, g]^-1 (Ay)[g]."""

import numpy as np
import torch

from torchfos.stats.design import list_members_by_size
from torchfos.stats.folds import Fold


def build_null_projectors(rows: torch.Tensor) -> torch.Tensor:
    """Return projectors on the null spaces of I - B B', for (..., m, r) `rows` B of a basis.

    A covariate that only these subjects have, such as their own site, makes their block of A
    singular. Adding the projector turns its inverse into the pseudoinverse.
    """
    left, values, _ = torch.linalg.svd(rows, full_matrices=False)
    return left * (values > 1 - 1e-9)[..., None, :] @ left.mT


class LeaveGroupOutResiduals:
    """Leaves out each group of a fold's training set, in one batch per group size.

    `rows` has the t training subjects, in the order that the methods take and return them.
    """

    def __init__(self, fold: Fold, groups: np.ndarray, device: torch.device) -> None:
        basis, self._batches = fold.residualizer.basis.to(device), []
        for all_members in list_members_by_size(groups):
            members = torch.as_tensor(all_members[fold.train[all_members[:, 0]]], device=device)
            if len(members):
                self._batches.append((members, build_null_projectors(basis[members])))
        self.rows = torch.cat([members.flatten() for members, _ in self._batches])
        self._sizes = [members.numel() for members, _ in self._batches]

    def invert_blocks(self, matrices: torch.Tensor, updates: torch.Tensor) -> list[torch.Tensor]:
        """Return each batch's A[g, g]^-1, for b smoothers A = `matrices` - U U'.

        `matrices` is (b, n, n), and `updates` has the (b, t, m) `rows` of U.
        """
        inverses = []
        for (members, projectors), rows in zip(
            self._batches, updates.split(self._sizes, 1), strict=True
        ):
            rows = rows.unflatten(1, members.shape)
            blocks = matrices[:, members[:, :, None], members[:, None]] + projectors
            if members.shape[1] == 1:
                inverses.append(1 / (blocks - rows.square().sum(3, keepdim=True)))
            else:
                inverses.append(torch.linalg.inv_ex(blocks - rows @ rows.mT).inverse)
        return inverses

    def compute_residuals(self, inverses: list[torch.Tensor], duals: torch.Tensor) -> torch.Tensor:
        """Return the (b, t, c) residuals, given `invert_blocks` and c columns of Ay."""
        residuals = torch.empty_like(duals)
        batches = (tensor.split(self._sizes, 1) for tensor in (duals, residuals))
        for blocks, values, out in zip(inverses, *batches, strict=True):
            blocks = blocks.to(duals.dtype)
            if blocks.shape[2] == 1:
                torch.mul(blocks[..., 0], values, out=out)
            else:
                out.copy_((blocks @ values.unflatten(1, blocks.shape[1:3])).flatten(1, 2))
        return residuals
