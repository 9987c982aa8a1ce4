"""`Explanation`: what each subject's score consists of, and how atypical the subject is."""

from dataclasses import dataclass

import numpy as np
lazy import pandas as pd
lazy from scipy.special import ndtr

from torchfos.base.errors import InputError
from torchfos.estimators.attribution import Attribution


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Attribution):
    """What `Model.explain` returns. For K > 2 classes, each part ends in an axis of K scores.

    `scores` = `intercept` + the sum of `covariates` + the sum of `blocks`.

    Attributes
    ----------
    ids : list of str
    scores, intercept : (m,) arrays
        The intercept is the score of the mean subject at the covariates' means.
    covariates, blocks : dict of (m,) arrays
        A block's part comes from its difference from the training mean.
    vertices : dict of (m, s) arrays
        For each map and shape block, parts that sum to its entry in `blocks`.
    atypicality : dict of (m,) arrays
        For each block, the z-score of the subject's distance from the training mean, among the
        training subjects. It is empty for a model of format 1.
    classes : list
        The model's; empty for a target.
    """

    ids: list[str]
    atypicality: dict[str, np.ndarray]
    classes: list[object]

    def __repr__(self) -> str:
        return f"<Explanation: {len(self.ids):,} subjects; {', '.join(self.blocks)}>"

    @property
    def atypicality_percentiles(self) -> np.ndarray:
        """The (m,) estimated percentage of training subjects who are less atypical.

        It compares the highest z-score of the blocks, which are taken to be independent.
        """
        if not self.atypicality:
            return np.full(len(self.ids), np.nan)
        return 100 * ndtr(np.max(list(self.atypicality.values()), 0)) ** len(self.atypicality)

    def to_frame(self, class_label: object = None) -> pd.DataFrame:
        """Return each subject's score and its parts; with K > 2 classes, of `class_label`."""
        if (len(self.classes) > 2) != (class_label in self.classes):
            raise InputError(
                f"class_label: must be one of {self.classes}"
                if len(self.classes) > 2
                else "class_label: must be omitted, as each subject has one score"
            )
        columns = {"score": self.scores, "intercept": self.intercept}
        columns |= {f"covariate {name}": parts for name, parts in self.covariates.items()}
        columns |= {f"block {name}": parts for name, parts in self.blocks.items()}
        if len(self.classes) > 2:
            index = self.classes.index(class_label)
            columns = {name: parts[:, index] for name, parts in columns.items()}
        return pd.DataFrame(columns, pd.Index(self.ids, name="id"))
