"""Options of a classifier, and their defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

type ClassifierKind = Literal["flda", "fqda"]
type ShapeMetric = Literal["paper", "kernel", "momenta", "high_pass"]

#: In the order of a map's epsilons, with which they share an index: from smooth to local.
SHAPE_METRICS: tuple[ShapeMetric, ...] = ("paper", "kernel", "high_pass", "momenta")


@dataclass(frozen=True)
class ClassifierOptions:
    """The classifier, and the penalty lambda by block name. A block with no entry is tuned."""

    kind: ClassifierKind = "flda"
    penalties: Mapping[str, float] = field(default_factory=dict)
