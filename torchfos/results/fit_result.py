"""The result of a fit: everything that its report shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchfos.base.units import divide_units, get_unit
from torchfos.config.settings import Settings
from torchfos.estimators.analysis import TuningSummary
from torchfos.estimators.cross_validation import PermutationTest, Predictions
from torchfos.mesh.atlas import Atlas
from torchfos.results.registration_previews import RegistrationPreviews
from torchfos.results.study_summary import StudySummary, TemplateSummary, VariableSummary
from torchfos.results.surface_maps import SIGNIFICANCE_LEVEL, BlockMaps, OrientedSurface
from torchfos.stats.outcome import OutcomeMetrics, count_tested_repeats

type ClassLabel = str | int | float | bool


def name_class(label: ClassLabel) -> str:
    """Return `label` as a noun; a bare 0 or True would read as a value."""
    return label if isinstance(label, str) and not label.isdigit() else f"class {label}"


def exceeds_chance(metrics: OutcomeMetrics | None) -> bool:
    """Return whether the whole 95% interval is above 0.5 for an AUC, or 0 for a partial R²."""
    return metrics is not None and metrics.exceeds_chance


@dataclass(frozen=True)
class FitMetrics[Metrics: OutcomeMetrics = Any]:
    """The content of `metrics.json`. A saved model includes it, so it identifies no subject.

    A target has a `target_name` and no classes. Two classes are in the order negative, positive.
    With more, `pair_p_values` follow `full_model.pairs`.
    """

    full_model: Metrics
    p_value: float | None
    permutation_count: int
    class_labels: Sequence[ClassLabel]
    class_counts: Sequence[int]
    subject_count: int
    excluded_count: int
    single_block_metrics: Mapping[str, Metrics]
    size_metrics: Metrics | None
    covariate_metrics: Metrics | None
    penalties: Mapping[str, Sequence[float]]
    epsilons: Mapping[str, float]
    is_testable: bool = True
    shape_metric: str | None = None
    target_name: str | None = None
    pair_p_values: Sequence[float] = ()

    @property
    def is_binary(self) -> bool:
        return len(self.class_labels) == 2

    @property
    def class_names(self) -> list[str]:
        return list(map(name_class, self.class_labels))

    @property
    def direction_names(self) -> list[str]:
        """What negative and positive steps along a direction lead to."""
        if self.is_binary:
            return self.class_names
        name = self.target_name or "score on the axis"
        return [f"a lower {name}", f"a higher {name}"]

    @property
    def tested_repeat_count(self) -> int | None:
        """The most repeats that the permutation test of more than two classes uses."""
        return count_tested_repeats(count) if (count := len(self.class_labels)) > 2 else None

    @property
    def ranked_block_names(self) -> list[str]:
        """The blocks' names, by decreasing single-block AUC or partial R²."""
        metrics = self.single_block_metrics
        return sorted(metrics, key=lambda name: -metrics[name].skill)

    @property
    def is_tested(self) -> bool:
        """Whether `permutation_count` allows a significant p-value."""
        return 1 / (self.permutation_count + 1) < SIGNIFICANCE_LEVEL

    @property
    def is_significant(self) -> bool:
        """The decision of the permutation test; without one, that of `exceeds_chance`."""
        if not self.is_testable:
            return False
        if self.p_value is None or not self.is_tested:
            return exceeds_chance(self.full_model)
        return self.p_value < SIGNIFICANCE_LEVEL and self.full_model.skill > 0


@dataclass(frozen=True, eq=False)
class OutOfFoldScores:
    """Arrays with a row per subject and test set. `score` has K columns for K > 2 classes.

    `value` is the true target or class index; for two classes it is boolean.
    """

    subject_index: np.ndarray
    test_set_index: np.ndarray
    value: np.ndarray
    score: np.ndarray

    def average_repeats(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each tested subject's true value, and the mean of its scores."""
        subjects, test_sets = self.subject_index, self.test_set_index
        means = Predictions(subjects, 0 * test_sets, test_sets, self.score).average_repeats()[1]
        return self.value[np.unique(subjects, return_index=True)[1]], means


@dataclass(frozen=True)
class SiteSummary:
    """A site that was held out. `metrics` is None if it lacks a class, or its target is constant.

    For a target, `class_counts` has one entry, for all of its subjects.
    """

    name: str
    class_counts: Sequence[int]
    metrics: OutcomeMetrics | None

    negative_count = property(lambda self: self.class_counts[0])
    positive_count = property(lambda self: self.class_counts[-1])


@dataclass(frozen=True)
class DesignSummary:
    """The validation design. A `held_out_count` or `group_count` of None means no split or groups.

    In runs of `method_revision` 1, covariates were linear and sites had equal weights.
    """

    fold_count: int
    repeat_count: int
    person_count: int
    held_out_count: int | None
    sites: Sequence[SiteSummary]
    group_count: int | None
    covariate_names: Sequence[str]
    method_revision: int = 2
    visit_count: int | None = None  # With `time`, the scans of all people.


@dataclass(frozen=True)
class SubjectRegistration:
    """One subject's RMS distances. `failure` is the reason for exclusion, or empty."""

    id: str
    failure: str
    initial_distance: float
    distance: float
    folded_face_count: int


@dataclass(frozen=True, eq=False)
class RegistrationSummary:
    """Median distances, and the `worst_subjects`: failures first, then by decreasing distance.

    The m analyzed subjects with the largest residuals have (m,) `residual_ids`, (m, s, 3) aligned
    `residual_vertices`, and (m, s) `residual_distances` from the deformed template.
    Runs of format 1 have no `previews`.
    """

    subject_count: int
    median_initial_distance: float
    median_distance: float
    worst_subjects: Sequence[SubjectRegistration]
    residual_ids: np.ndarray
    residual_vertices: np.ndarray
    residual_distances: np.ndarray
    previews: RegistrationPreviews | None = None


@dataclass(frozen=True)
class RegionSummary:
    """One block in one atlas region. `field_means` and `significant_fraction` are area-weighted."""

    block: str
    region: str
    vertex_count: int
    field_means: Mapping[str, float]
    significant_fraction: float | None
    min_p_value: float | None


@dataclass(frozen=True)
class Environment:
    """The content of `environment.json`. `backend` is None without registration."""

    backend: str | None
    device: str
    versions: Mapping[str, str]
    fallback_reasons: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class FitResult:
    """A validated fit on the cohort's mean `surface`. It identifies subjects.

    `settings` has the kernel widths and data term that were used. `registration` is None without
    shape, and `permutation_test` without permutations. For K > 2 classes, `axis_class_means` has
    their (K - 1, K) means on each discriminant axis, in SDs of the training subjects.
    """

    surface: OrientedSurface
    blocks: Mapping[str, BlockMaps]
    metrics: FitMetrics
    scores: OutOfFoldScores
    permutation_test: PermutationTest | None
    settings: Settings
    design: DesignSummary
    tuning: TuningSummary
    registration: RegistrationSummary | None
    has_user_template: bool
    regions: Sequence[RegionSummary]
    environment: Environment
    notes: Sequence[str]
    template: TemplateSummary | None = None
    demographics: Sequence[VariableSummary] = ()
    atlas: Atlas | None = None
    axis_class_means: np.ndarray | None = None

    @property
    def study(self) -> StudySummary:
        return StudySummary(
            settings=self.settings,
            has_shape=self.registration is not None,
            has_user_template=self.has_user_template,
            excluded_count=self.metrics.excluded_count,
            notes=self.notes,
            template=self.template,
            demographics=self.demographics,
            atlas=self.atlas,
            previews=self.registration.previews if self.registration else None,
        )

    @property
    def target_unit(self) -> str:
        units = self.settings.units
        return get_unit(units, "target") or get_unit(units, self.metrics.target_name or "target")

    def get_difference_unit(self, block: str) -> str:
        """Return the unit of a block's `difference`, which for a target is a slope."""
        unit, name = get_unit(self.settings.units, block), self.metrics.target_name
        if not name:
            return unit
        return divide_units(unit, self.target_unit or f"unit of {name}")

    @property
    def ranked_blocks(self) -> dict[str, BlockMaps]:
        return {name: self.blocks[name] for name in self.metrics.ranked_block_names}

    @property
    def predictor_names(self) -> list[str]:
        """The model's blocks: those of `blocks`, and log size if it is one."""
        return list(self.metrics.penalties)

    def list_axis_ends(self) -> list[tuple[str, str]]:
        """Return the classes with the lowest and the highest mean on each discriminant axis."""
        if self.axis_class_means is None:
            return []
        names = self.metrics.class_names
        return [(names[means.argmin()], names[means.argmax()]) for means in self.axis_class_means]

    def list_informative_blocks(self) -> list[str]:
        """Return the blocks that exceed chance alone or have a significant vertex."""
        return [
            name
            for name, metrics in self.metrics.single_block_metrics.items()
            if self.blocks[name].has_significant_vertices or exceeds_chance(metrics)
        ]

    def is_block_active(self, name: str) -> bool:
        """Return False if the tuned penalty nearly excludes the block from the final model."""
        path, model = self.tuning.paths[self.tuning.best_point[0]], self.settings.model
        block = self.blocks.get(name)
        fixed_penalty = block and (model.shape_penalty if block.is_shape else model.map_penalty)
        return fixed_penalty is not None or path.relative_rate > 0 or path.favored_block == name

    def rank_regions(self, block: str) -> list[RegionSummary]:
        """Return the regions of `block`, by significant fraction and then absolute difference."""
        return sorted(
            (row for row in self.regions if row.block == block),
            key=lambda row: (-(row.significant_fraction or 0), -abs(row.field_means["difference"])),
        )
