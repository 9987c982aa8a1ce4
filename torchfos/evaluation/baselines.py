"""The eight classifiers of Lila et al. 2024, each with the same number of candidates.

A method has a complexity from 0 (the simplest model) to 1 (the most flexible), and a few variants,
such as epsilons or kernel widths. Evenly spaced complexities are assigned to the variants round
robin. The candidate with the highest validation AUC is selected; a tie goes to the simplest.
For a target, each method but FQDA is the corresponding regressor, selected by the squared error.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.svm import SVC, SVR

from torchfos.base.chunking import iterate_chunks
from torchfos.estimators.flda import DualFLDA
from torchfos.estimators.fqda import DualFQDA, solve_classes
from torchfos.evaluation.lasso import fit_lasso_path, fit_least_squares_path
from torchfos.evaluation.split_features import PrincipalComponents, SplitFeatures
from torchfos.stats.likelihood_ratio import fit_likelihood_ratios
from torchfos.stats.metrics import compute_aucs
from torchfos.stats.outcome import BinaryOutcome
from torchfos.stats.quadratic_form import QuadraticForm

type Scorer = Callable[[np.ndarray], np.ndarray]
"""Maps row indices to scores; a higher score means the positive class."""

type Candidates = Iterator[tuple[float, Scorer]]

CANDIDATE_COUNT = 24
TREE_COUNT = 100
_BATCH_SIZE, _MIN_STEPS, _MAX_STEPS = 64, 10, 400


def select_best_candidate(
    method: str, features: SplitFeatures, rows: np.ndarray, labels: np.ndarray
) -> Scorer:
    """Return the candidate of `method` that best predicts `labels`, or a target, at `rows`."""
    _, scorers = zip(*sorted(METHODS[method](features), key=lambda pair: pair[0]), strict=True)
    if features.is_regression:
        errors = [features.predict_target(rows, scorer(rows)) - labels for scorer in scorers]
        best = scorers[np.square(errors).sum(1).argmin()]
        return lambda indices: features.predict_target(indices, best(indices))
    scores = np.column_stack([scorer(rows) for scorer in scorers])
    return scorers[compute_aucs(scores, labels[:, None]).argmax()]


def fit_flda(features: SplitFeatures) -> Candidates:
    classifier, counts = DualFLDA(features.outcome), np.ones(len(features.train))
    residualizer = features.fold.residualizer
    for options, complexities in _assign_complexities(features.list_inner_products(smooth=True)):
        components = features.compute_components(options)
        points = torch.from_numpy(components.scores[features.train])
        for complexity in complexities:
            scaled = points / compute_penalties(components, complexity)
            duals = classifier.solve_duals(scaled[None] @ points.T, counts, residualizer)
            weights = (duals[:, 0] @ scaled).numpy()
            yield complexity, partial(_score_linear, components.scores, weights)


def fit_fpca(features: SplitFeatures) -> Candidates:
    """Fit LDA to the leading smooth principal components.

    These minimize |X - u f'|^2 + |u|^2 |Laplacian f|^2 / epsilon, so their scores u are the
    eigenvectors of FLDA's Gram matrix. On uncorrelated scores, LDA is a regression on each.
    """
    for options, complexities in _assign_complexities(features.list_inner_products(smooth=True)):
        components = features.compute_components(options)
        scores = components.scores
        weights = features.response @ scores[features.train] / components.eigenvalues
        for complexity in complexities:
            count = round(min(len(weights), len(features.train) // 2) ** complexity)
            yield complexity, partial(_score_linear, scores[:, :count], weights[:count])


def fit_lasso(features: SplitFeatures) -> Candidates:
    def score_rows(columns: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return features.build_table(rows, columns) @ weights

    complexities = np.linspace(0, 1, CANDIDATE_COUNT)
    fractions = _interpolate_log(0.9, 0.01, complexities)
    fit_path = fit_least_squares_path if features.is_regression else fit_lasso_path
    path = fit_path(features.training_table, features.response, fractions)
    for complexity, (columns, weights) in zip(complexities, path, strict=True):
        yield complexity, partial(score_rows, columns, weights)


def fit_ridge(features: SplitFeatures) -> Candidates:
    for options, complexities in _assign_complexities(features.list_inner_products(smooth=False)):
        components = features.compute_components(options)
        model = LogisticRegression(solver="newton-cholesky", warm_start=True, tol=1e-6)
        for complexity in complexities:
            if features.is_regression:  # The principal scores are uncorrelated.
                variances = components.eigenvalues + compute_penalties(components, complexity)
                weights = features.response @ components.scores[features.train] / variances
                yield complexity, partial(_score_linear, components.scores, weights)
                continue
            # The logistic loss has at most a quarter of the squared loss's curvature.
            model.alpha = compute_penalties(components, complexity) / 4
            model.fit(components.scores[features.train], features.outcome.values)
            yield complexity, partial(_score_linear, components.scores, model.coef_[0].copy())


def fit_fqda(features: SplitFeatures) -> Candidates:
    def score_rows(
        scores: np.ndarray, directions: torch.Tensor, ratio: QuadraticForm, rows: np.ndarray
    ) -> np.ndarray:
        return ratio(torch.from_numpy(scores[rows]) @ directions).numpy()

    classifier = DualFQDA(BinaryOutcome(features.response), features.groups, features.seed)
    fold, labels = features.fold, features.outcome.values[None]
    for options, complexities in _assign_complexities(features.list_inner_products(smooth=True)):
        components = features.compute_components(options)
        points = torch.from_numpy(components.scores[features.train])
        grams, penalties = (points @ points.T)[None], compute_penalties(components, complexities)
        inverses = torch.from_numpy(1 / penalties)[None, :, None]
        left_out = classifier.project_left_out(grams, inverses, fold, labels)
        ratios = fit_likelihood_ratios(left_out[0], labels)
        duals = solve_classes(grams, inverses, labels, fold.train)
        directions = (points.T @ (inverses[..., None] * duals))[0]
        for i, complexity in enumerate(complexities):
            yield complexity, partial(score_rows, components.scores, directions[i], ratios[i])


def fit_forest(features: SplitFeatures) -> Candidates:
    """Fit forests with several minimum node sizes, each truncated from one fully grown forest."""
    labels, seed = features.response, features.seed
    forest_class = RandomForestRegressor if features.is_regression else RandomForestClassifier
    for max_features, complexities in _assign_complexities(["sqrt", "log2"]):
        model = forest_class(TREE_COUNT, max_features=max_features, random_state=seed)
        forest = _TruncatedForest(model.fit(features.training_table, labels), features)
        for complexity in complexities:
            min_split_size = _interpolate_log(len(features.train) / 2, 2, complexity)
            yield complexity, partial(forest.score_rows, min_split_size)


def fit_svm(features: SplitFeatures) -> Candidates:
    """Fit Gaussian kernels whose squared widths are 1/4 to 16 times the mean squared distance."""

    def score_rows(points: np.ndarray, model: SVC | SVR, rows: np.ndarray) -> np.ndarray:
        support, weights = points[features.train[model.support_]], model.dual_coef_[0]
        chunks = (points[rows[chunk]] for chunk in iterate_chunks(len(rows), len(support), 2**17))
        scores = np.concatenate([_compute_rbf(chunk, support) @ weights for chunk in chunks])
        return scores + model.intercept_[0]

    variants = itertools.product((1, 4, 0.25, 16), features.list_inner_products(smooth=False))
    for (width, options), complexities in _assign_complexities(list(variants)):
        points = features.compute_coordinates(options) / np.sqrt(2 * width)
        kernel = _compute_rbf(points[features.train], points[features.train])
        for complexity in complexities:
            cost = _interpolate_log(0.05, 50, complexity) * max(1, width)  # Wide kernels vary less.
            model = (SVR if features.is_regression else SVC)(C=cost, kernel="precomputed")
            model.fit(kernel, features.response)
            yield complexity, partial(score_rows, points, model)


def fit_network(features: SplitFeatures) -> Candidates:
    """Fit one or two hidden layers to all principal scores by Adam, with early stopping."""

    def score_rows(inputs: np.ndarray, model: Any, rows: np.ndarray) -> np.ndarray:
        if features.is_regression:
            return model.predict(inputs[rows])
        return model.predict_proba(inputs[rows])[:, 1]

    rng, labels = np.random.default_rng(features.seed), features.response
    network_class = MLPRegressor if features.is_regression else MLPClassifier
    keywords = {} if features.is_regression else {"classes": [False, True]}
    batch_size = min(_BATCH_SIZE, len(labels))
    epoch_count = _MAX_STEPS * batch_size // len(labels) + 1
    order = np.concatenate([rng.permutation(len(labels)) for _ in range(epoch_count)])
    variants = itertools.product([(64,), (64, 32)], features.list_inner_products(smooth=False))
    for (layers, options), complexities in _assign_complexities(list(variants)):
        inputs, start = 3 * features.compute_components(options).scores, 0
        model = network_class(
            hidden_layer_sizes=layers, alpha=0.1, batch_size=batch_size, learning_rate_init=0.003
        )
        model.set_params(shuffle=False, random_state=features.seed)
        for complexity in complexities:
            stop = batch_size * round(_interpolate_log(_MIN_STEPS, _MAX_STEPS, complexity))
            rows, start = order[start:stop], stop
            model.partial_fit(inputs[features.train[rows]], labels[rows], **keywords)
            yield complexity, partial(score_rows, inputs, copy.deepcopy(model))


METHODS: dict[str, Callable[[SplitFeatures], Candidates]] = {
    "FLDA": fit_flda,
    "FPCA+LDA": fit_fpca,
    "lasso": fit_lasso,
    "ridge": fit_ridge,
    "FQDA": fit_fqda,
    "forest": fit_forest,
    "SVM": fit_svm,
    "network": fit_network,
}
LINEAR_METHODS = tuple(METHODS)[:4]


def compute_penalties(components: PrincipalComponents, complexities: np.ndarray) -> np.ndarray:
    """Return values of n lambda, over the range that `PenaltyGrid` covers."""
    eigenvalues = components.eigenvalues
    return _interpolate_log(3 * eigenvalues[0], np.median(eigenvalues) / 10, complexities)


def _assign_complexities[T](variants: Sequence[T]) -> Iterator[tuple[T, np.ndarray]]:
    complexities = np.linspace(0, 1, CANDIDATE_COUNT)
    return ((variant, complexities[i :: len(variants)]) for i, variant in enumerate(variants))


def _interpolate_log[T: (float, np.ndarray)](start: float, stop: float, fraction: T) -> T:
    return start * (stop / start) ** fraction


def _score_linear(points: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return points[rows] @ weights


def _compute_rbf(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    exponents = 2 * first @ second.T
    exponents -= np.square(first).sum(1)[:, None]
    exponents -= np.square(second).sum(1)
    return np.exp(exponents, out=exponents)


class _TruncatedForest:
    """The nodes of a forest, indexed consecutively over its trees."""

    def __init__(
        self, model: RandomForestClassifier | RandomForestRegressor, features: SplitFeatures
    ) -> None:
        self._trees, self._features = [estimator.tree_ for estimator in model.estimators_], features
        self._roots = np.cumsum([0, *(tree.node_count for tree in self._trees[:-1])])
        self._sizes = np.concatenate([tree.n_node_samples for tree in self._trees])
        self._predictions = np.concatenate([tree.value[:, 0, -1] for tree in self._trees])
        self._parents = np.arange(len(self._sizes))
        for root, tree in zip(self._roots, self._trees, strict=True):
            internal_nodes = np.flatnonzero(tree.children_left >= 0)
            for children in (tree.children_left, tree.children_right):
                self._parents[root + children[internal_nodes]] = root + internal_nodes
        columns = np.unique(np.concatenate([tree.feature for tree in self._trees]))
        self._used_columns = columns[columns >= 0]
        self._cached_leaves: tuple[np.ndarray, np.ndarray] | None = None

    def score_rows(self, min_split_size: float, rows: np.ndarray) -> np.ndarray:
        """Return the mean prediction if no node smaller than `min_split_size` is split."""
        is_pruned = self._sizes[self._parents] < min_split_size
        terminals = np.where(is_pruned, self._parents, range(len(self._sizes)))
        while (terminals[terminals] != terminals).any():
            terminals = terminals[terminals]
        if self._cached_leaves is None or self._cached_leaves[0] is not rows:
            chunks = iterate_chunks(len(rows), self._trees[0].n_features, 2**26)
            tables = (self._build_table(rows[chunk]) for chunk in chunks)
            leaves = [np.stack([tree.apply(table) for tree in self._trees], 1) for table in tables]
            self._cached_leaves = rows, np.concatenate(leaves)
        return self._predictions[terminals][self._cached_leaves[1] + self._roots].mean(1)

    def _build_table(self, rows: np.ndarray) -> np.ndarray:
        """Return the table of `rows`, with zeros in the columns that no tree reads."""
        table = np.zeros((len(rows), self._trees[0].n_features), np.float32, order="F")
        table[:, self._used_columns] = self._features.build_table(rows, self._used_columns)
        return table
