"""Each person's mean and slope over time, as linear combinations of the scans."""

from dataclasses import dataclass

import numpy as np
import torch

from torchfos.base.chunking import to_float64
from torchfos.base.row_storage import allocate_rows
from torchfos.stats.covariates import Covariates
from torchfos.stats.design import Design, encode_categories


@dataclass(frozen=True, eq=False)
class PersonContrasts:
    """(p, n) weights of n scans that give the `means` and least-squares `slopes` of p people.

    A person who was scanned at one time only has a row of zeros in `slopes`.
    """

    means: np.ndarray
    slopes: np.ndarray

    @classmethod
    def from_scans(cls, person_ids: list[str], times: np.ndarray) -> PersonContrasts:
        people = encode_categories(person_ids)
        is_own = people == np.arange(people.max() + 1)[:, None]
        means = is_own / is_own.sum(1, keepdims=True)
        elapsed = times - times[is_own.argmax(1)][people]  # exactly 0 for a repeated time
        centered = is_own * (elapsed - (means @ elapsed)[:, None])
        squares = np.square(centered).sum(1, keepdims=True)
        return cls(means, centered / np.where(squares > 0, squares, 1))

    @property
    def first_rows(self) -> np.ndarray:
        """The (p,) row of each person's first listed scan."""
        return self.means.argmax(1)

    def select_people(self, rows: np.ndarray) -> PersonContrasts:
        return PersonContrasts(self.means[rows], self.slopes[rows])

    def find_changes(self, values: np.ndarray) -> np.ndarray:
        """Return (p,) booleans: for whom the (n,) `values` differ between scans."""
        people, scans = self.means.nonzero()
        is_changed = values[scans] != values[self.first_rows[people]]
        return np.bincount(people, is_changed, len(self.means)) > 0

    def is_constant(self, values: np.ndarray) -> bool:
        """Return whether the (n,) `values` are equal in all scans of each person."""
        return not self.find_changes(values).any()

    def summarize_values(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the (p, ...) means and slopes of (n, ...) `values`, each from one person's scans.

        The slope of a value that does not change is exactly 0.
        """
        means, slopes = (
            allocate_rows(len(self.means), values.shape[1:], values.dtype) for _ in range(2)
        )
        for person, weights in enumerate(zip(self.means, self.slopes, strict=True)):
            rows = np.flatnonzero(weights[0])
            scans = to_float64(values[rows])
            mean, slope = torch.tensordot(
                torch.from_numpy(np.stack([row[rows] for row in weights])), scans - scans[0], 1
            )
            means[person], slopes[person] = scans[0] + mean, slope
        return means, slopes

    def summarize_design(self, design: Design, *, for_slopes: bool) -> Design:
        """Return the people's design, with the means of the numeric covariates.

        A level that changes within people, such as a scanner, enters by its indicator.
        """
        first, covariates = self.first_rows, design.covariates
        numeric = {name: self.means @ np.asarray(x) for name, x in covariates.numeric.items()}
        columns, categorical = dict(covariates.categorical), {}
        if design.sites is not None:
            columns["validation.split"] = design.sites
        for name, column in columns.items():
            if self.is_constant(codes := encode_categories(column)):
                categorical[name] = codes[first]
                continue
            for code in range(1, codes.max() + 1):
                numeric[f"{name} {code}"] = (self.means @ (codes == code)).round(12)
                if for_slopes:
                    numeric[f"{name} {code} change"] = (self.slopes @ (codes == code)).round(12)
        groups = design.encode_groups(self.means.shape[1])[first]
        return Design(groups, Covariates(numeric, categorical))
