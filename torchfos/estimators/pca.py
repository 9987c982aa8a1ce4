"""Principal components from a Gram matrix, and the usual measures of a shape model.

With G = U diag(λ) Uᵀ the centered Gram matrix of n subjects, the scores are U √λ, and mode k is
Σ_i U_ik / √λ_k (z_i - mean), of unit norm. All distances are in the norm that defines G.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

#: The model that subjects' distances refer to has the modes that hold this fraction of variance.
RETAINED_VARIANCE = 0.95

_RANK_TOLERANCE = 1e-9
_MAX_FOLD_COUNT, _MAX_FOLD_COST = 50, 5e10  # The cost is the sum of the folds' cubed sizes.
_MIN_FOLD_COUNT = 5
_SAMPLE_COUNT = 500


@dataclass(frozen=True, eq=False)
class GramPca:
    """The first k principal components of n subjects.

    Attributes
    ----------
    scores : (n, k) array
    variances : (k,) array
        Of the scores, in descending order.
    total_variance : float
        Over all modes, including those after k.
    generalization : (k + 1,) array
        The mean distance of a left-out subject from the model with 0 to k modes.
    specificity : (k + 1,) array
        The mean distance of the model's Gaussian samples from the nearest subject.
    retained_count : int
        The number of modes for `residuals` and `mahalanobis`.
    residuals, mahalanobis : (n,) arrays
        Each left-out subject's distance from the model, and within it in standard deviations.
    """

    scores: np.ndarray
    variances: np.ndarray
    total_variance: float
    generalization: np.ndarray
    specificity: np.ndarray
    retained_count: int
    residuals: np.ndarray
    mahalanobis: np.ndarray

    @property
    def variance_fractions(self) -> np.ndarray:
        return self.variances / self.total_variance

    @property
    def compactness(self) -> np.ndarray:
        """The (k + 1,) fraction of the variance in the first 0 to k modes."""
        return np.cumsum([0, *self.variance_fractions])

    @property
    def dual_weights(self) -> np.ndarray:
        """The (n, k) weights of the subjects in each mode of unit norm; columns sum to zero."""
        return self.scores / (self.variances * (len(self.scores) - 1))

    @property
    def atypicality(self) -> np.ndarray:
        """The (n,) larger of the two distances, each divided by that of a typical subject."""
        distances = np.array([self.residuals, self.mahalanobis])
        floors = np.sqrt([1e-6 * self.total_variance, self.retained_count])[:, None]
        return (distances / np.maximum(np.median(distances, 1, keepdims=True), floors)).max(0)


def fit_gram_pca(gram: np.ndarray, mode_count: int, groups: np.ndarray | None = None) -> GramPca:
    """Return at most `mode_count` modes of a nonzero, centered (n, n) `gram`.

    Subjects with equal `groups`, such as scans of one person, are left out together.
    """
    subject_count = len(gram)
    eigenvalues, vectors = _compute_eigenpairs(gram, mode_count)
    # The third moment does not depend on the subjects' order, as the largest entry's tie would.
    scores = vectors * np.sqrt(eigenvalues) * np.where((vectors**3).sum(0) < 0, -1, 1)
    variances, mode_count = eigenvalues / (subject_count - 1), len(eigenvalues)
    is_below = eigenvalues.cumsum() < RETAINED_VARIANCE * gram.trace()
    # Later modes are estimated too poorly to standardize a left-out score by their variance.
    retained_count = max(1, min(is_below.sum() + 1, mode_count, subject_count // 3))
    residuals, standardized = _cross_validate(gram, mode_count, groups)
    return GramPca(
        scores,
        variances,
        gram.trace() / (subject_count - 1),
        residuals.mean(0),
        _compute_specificity(scores, variances, gram.diagonal()),
        int(retained_count),
        residuals[:, retained_count],
        np.linalg.norm(standardized[:, :retained_count], axis=1),
    )


def _compute_eigenpairs(gram: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `count` positive eigenvalues, descending, and their eigenvectors."""
    values, vectors = scipy.linalg.eigh(
        gram, subset_by_index=(max(0, len(gram) - count), len(gram) - 1)
    )
    is_positive = values > _RANK_TOLERANCE * max(values[-1], 0)
    return values[is_positive][::-1], vectors[:, is_positive][:, ::-1]


def _cross_validate(
    gram: np.ndarray, mode_count: int, groups: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return left-out subjects' (n, k + 1) residual norms and (n, k) standardized scores."""
    subject_count = len(gram)
    codes = np.arange(subject_count)
    if groups is not None and len(set(groups.tolist())) > 1:
        codes = np.unique(groups, return_inverse=True)[1]
    fold_count = np.clip(_MAX_FOLD_COST // subject_count**3, _MIN_FOLD_COUNT, _MAX_FOLD_COUNT)
    folds = codes % int(fold_count)
    squares = np.zeros((subject_count, mode_count + 1))
    standardized = np.zeros((subject_count, mode_count))
    for fold in np.unique(folds):
        test, train = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        means = gram[:, train].mean(1)
        centered = gram - means - means[:, None] + means[train].mean()
        values, vectors = _compute_eigenpairs(centered[np.ix_(train, train)], mode_count)
        scores = centered[np.ix_(test, train)] @ vectors / np.sqrt(values)
        squares[test, 0], squares[test, 1 : len(values) + 1] = centered[test, test], -(scores**2)
        standardized[test, : len(values)] = scores * np.sqrt((len(train) - 1) / values)
    return np.sqrt(squares.cumsum(1).clip(0)), standardized


def _compute_specificity(
    scores: np.ndarray, variances: np.ndarray, squared_norms: np.ndarray
) -> np.ndarray:
    samples = np.random.default_rng(0).normal(size=(len(variances), _SAMPLE_COUNT, 1))
    squared_distances = np.tile(squared_norms, (_SAMPLE_COUNT, 1))
    minima = [squared_distances.min(1)]
    for sample, score in zip(samples * np.sqrt(variances)[:, None, None], scores.T, strict=True):
        squared_distances += sample * (sample - 2 * score)
        minima.append(squared_distances.min(1))
    return np.sqrt(np.clip(minima, 0, None)).mean(1)
