"""Options of validation and of tests at each vertex, and their defaults."""

from dataclasses import dataclass
from typing import Literal

DEFAULT_PERMUTATION_COUNT = 1000


@dataclass(frozen=True)
class ValidationOptions:
    """How a model is validated and tested.

    `fold_count` is reduced if a class has fewer groups. `permutation_count` defaults to
    `DEFAULT_PERMUTATION_COUNT`, or to fewer for a classifier that is refitted to each permutation.
    """

    fold_count: int = 5
    repeat_count: int | None = None
    permutation_count: int | None = None
    bootstrap_count: int = 200
    seed: int = 0

    def get_repeat_count(self, subject_count: int) -> int:
        """Return `repeat_count`; by default 10, falling to 1 between 500 and 5,000 subjects."""
        return self.repeat_count or min(10, max(1, 5000 // subject_count))


@dataclass(frozen=True)
class OperatingPoint:
    """The `rate`, between 0 and 1, that a threshold is to give for `metric`."""

    metric: Literal["sensitivity", "specificity"]
    rate: float


@dataclass(frozen=True)
class InferenceOptions:
    """How tests at each vertex are corrected for their number.

    `cluster_threshold` is the uncorrected p-value that forms the clusters of `cluster`.
    """

    correction: Literal["tfce", "max", "cluster"] = "tfce"
    permutation_count: int = 5000
    cluster_threshold: float = 0.001
    seed: int = 0
