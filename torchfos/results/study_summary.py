"""What every report says of a study: its subjects, its template and its warnings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy import pandas as pd

from torchfos.config.settings import Settings
from torchfos.mesh.atlas import Atlas
from torchfos.results.registration_previews import SINGLE_VISIT_STATUS, RegistrationPreviews


@dataclass(frozen=True)
class TemplateSummary:
    """The surfaces that a template was estimated from.

    Of these `source_count`, `sample_count` determined its shape. `retained_count` are among the
    `study_count` that the study lists now.
    """

    source_count: int
    sample_count: int
    retained_count: int
    study_count: int


@dataclass(frozen=True)
class VariableSummary:
    """A variable among the `count` subjects of `group` who have it; None is all subjects.

    For a `level` of a categorical variable, `mean` is its fraction. A row without a `variable`
    counts the group's subjects.
    """

    variable: str
    level: str | None
    group: str | None
    count: int
    mean: float | None = None
    sd: float | None = None


@dataclass(frozen=True, eq=False)
class StudySummary:
    """`settings` has the kernel widths and data term that were used.

    `template` is None if it was not estimated. Runs of format 1 lack the last three attributes.
    """

    settings: Settings
    has_shape: bool
    has_user_template: bool
    excluded_count: int
    notes: Sequence[str]
    template: TemplateSummary | None
    demographics: Sequence[VariableSummary]
    atlas: Atlas | None
    previews: RegistrationPreviews | None = None

    @property
    def single_visit_count(self) -> int:
        """How many of the `excluded_count` scans were their subject's only valid visit."""
        return int((self.previews.statuses == SINGLE_VISIT_STATUS).sum()) if self.previews else 0


def summarize_variables(
    variables: pd.DataFrame,
    group_indices: np.ndarray,
    group_names: Sequence[str],
    person_ids: np.ndarray,
) -> list[VariableSummary]:
    """Summarize float and categorical columns of n scans, in all and in each of the groups.

    Each of the (n,) `person_ids` counts once in a group, by its first row there.
    """
    variables = variables.set_axis(list(person_ids))
    groups = [(None, variables)] + [
        (name, variables[group_indices == index]) for index, name in enumerate(group_names)
    ]
    subsets = [(name, scans[~scans.index.duplicated()]) for name, scans in groups]
    rows = [VariableSummary("", None, group, len(subset)) for group, subset in subsets]
    for name, column in variables.items():
        is_numeric = pd.api.types.is_float_dtype(column)
        for level in [None] if is_numeric else column.dropna().sort_values().unique():
            for group, subset in subsets:
                values = subset[name].dropna()
                values = values if is_numeric else values == level
                mean = float(values.mean()) if len(values) else None
                sd = float(values.std(ddof=int(is_numeric))) if len(values) > 1 else None
                text = None if is_numeric else str(level)
                rows.append(VariableSummary(str(name), text, group, len(values), mean, sd))
    return rows
