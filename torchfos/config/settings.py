"""The settings of a fit: a study file's sections, and the keywords of `torchfos.fit`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from torchfos.base.errors import InputError
from torchfos.config.schema import NonNegative, Positive, Section
from torchfos.estimators.options import ClassifierOptions
from torchfos.lddmm.options import DataTermName, RegistrationOptions, StoppingCriteria
from torchfos.stats.options import InferenceOptions, OperatingPoint, ValidationOptions
lazy from torchfos.kernels.backends.selection import select_backend
lazy from torchfos.kernels.gaussian import GaussianKernel


class KernelSettings(Section):
    widths: Annotated[tuple[Positive, ...], Field(min_length=1, max_length=12)] | None = None
    """Each w of the kernel's terms exp(-r²/w²), in the surfaces' unit. The default follows the
    template; see [choosing the widths](registration.md#choosing-the-widths)."""


class RegistrationSettings(Section):
    regularization: Positive = RegistrationOptions.regularization
    """Weight of the deformation's energy against the squared distances to the subject."""
    tolerance: NonNegative | None = None
    """RMS distance to the subject, in the surfaces' unit, at which optimization stops. By
    default it is derived from the template; 0 runs to the optimum."""
    max_iterations: Annotated[int, Field(ge=1)] = StoppingCriteria.max_iterations
    """Maximum number of gradient evaluations per subject."""
    data_term: Literal["auto", "landmarks", "currents", "varifold", "sinkhorn"] = "auto"
    """How a deformed template is compared with a subject. `auto` is landmarks where the meshes
    correspond, and otherwise the varifold."""
    rotate: bool = RegistrationOptions.rotate
    """Rotate each subject to fit the template. Set it to false if the files share an orientation
    that the shapes alone do not determine, as for a nearly round organ."""
    reflect: bool = RegistrationOptions.reflect
    """Mirror each subject that then fits the template better, as for left and right organs in one
    study. Otherwise such subjects are rejected."""
    template_rounds: Annotated[int, Field(ge=0, le=100)] | None = None
    """Iterations that move the template along the subjects' mean momenta. By default 0; but
    3, on at most 40 subjects, if there is neither correspondence nor a `template`."""
    on_failure: Literal["stop", "exclude"] = "stop"
    """Whether a failed registration stops the fit, or its subject is reported and excluded."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.reflect and not self.rotate:
            raise ValueError("`reflect` needs `rotate`, as the plane of the mirror is unknown")
        return self


class ModelSettings(Section):
    kind: Literal["flda", "fqda"] = ClassifierOptions.kind
    """Linear or quadratic discriminant analysis."""
    shape_penalty: Positive | None = None
    """The penalty λ on the shape direction. Tuned if omitted."""
    shape_metric: Literal["auto", "paper", "kernel", "high_pass", "momenta"] = "auto"
    """The [inner product of shapes](statistics.md#shape-and-size). `auto` tunes among all four,
    or is `paper` if `shape_penalty` is given."""
    map_penalty: Positive | None = None
    """The penalty λ on each map's direction. Tuned if omitted."""
    epsilon: Positive | None = None
    """Weight of a map direction's size against its roughness. Tuned if omitted."""
    sensitivity: Annotated[float, Field(gt=0, lt=1)] | None = None
    """For two classes: set the threshold for this sensitivity, instead of equal error rates."""
    specificity: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Likewise, for this specificity."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.sensitivity and self.specificity:
            raise ValueError("give `sensitivity` or `specificity`, as one threshold sets both")
        return self

    @property
    def operating_point(self) -> OperatingPoint | None:
        if self.sensitivity:
            return OperatingPoint("sensitivity", self.sensitivity)
        return OperatingPoint("specificity", self.specificity) if self.specificity else None


class ValidationSettings(Section):
    folds: Annotated[int, Field(ge=2)] = ValidationOptions.fold_count
    """Outer folds of the nested cross-validation."""
    repeats: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Repetitions of the cross-validation. By default 10, falling to 1 between 500 and 5,000
    subjects."""
    permutations: Annotated[int, Field(ge=0, le=1_000_000)] | None = None
    """Label permutations for the p-values; 0 skips the tests. By default 1,000, or 199
    for the test of FQDA."""
    bootstraps: Annotated[int, Field(ge=0, le=100_000)] = ValidationOptions.bootstrap_count
    """Bootstrap resamples for the stability maps; 0 skips them."""
    split: str | None = None
    """A column that fixes the folds: `train` and `test`, or sites to leave out in turn."""


class GlmSettings(Section):
    test: str | None = None
    """The column that `torchfos glm` tests, or the interaction `"a:b"`. By default the outcome."""
    smoothing: NonNegative = 0
    """Full width at half maximum of the smoothing along the surface, in the surfaces' unit."""
    correction: Literal["tfce", "max", "cluster"] = InferenceOptions.correction
    """The family-wise correction: TFCE, the maximum statistic, or cluster area."""
    cluster_threshold: Annotated[float, Field(gt=0, lt=1)] = InferenceOptions.cluster_threshold
    """The uncorrected p-value that forms the clusters of `correction: cluster`."""
    permutations: Annotated[int, Field(ge=0, le=100_000)] = InferenceOptions.permutation_count
    """Resamples of `torchfos glm`; 0 skips the p-values. A fit uses `validation.permutations`."""


class Settings(Section):
    keep_size: bool | None = None
    """If omitted, shapes are scaled to the cohort's mean size, and log size is a predictor of its
    own. `true` leaves size in the shapes. `false` removes it everywhere, as Lila et al. do."""
    units: dict[str, Annotated[str, Field(max_length=24)]] = Field(default_factory=dict)
    """The [unit](results.md#units) of `length`, and of any map or column, for the reports. No value
    is converted. By default, what the files imply; and mm for length."""
    kernel: KernelSettings = KernelSettings()
    """The kernel of the deformations."""
    registration: RegistrationSettings = RegistrationSettings()
    """How the template is registered to each subject."""
    model: ModelSettings = ModelSettings()
    """The classifier."""
    validation: ValidationSettings = ValidationSettings()
    """How the classifier is validated."""
    glm: GlmSettings = GlmSettings()
    """The [tests at each vertex](glm.md), of `torchfos glm` and in the report of a fit."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:N`, or `auto` for CUDA if available."""
    backend: Literal["auto", "keops", "numba", "triton"] = "auto"
    """The kernel back end; `auto` selects the [fastest](registration.md#back-ends)."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = ValidationOptions.seed
    """Seed of the folds, permutations and resamples."""

    @property
    def maps_keep_size(self) -> bool:
        """Whether the tests at each vertex see size, which only `keep_size: false` prevents."""
        return self.keep_size is not False

    def with_data_term(self, data_term: DataTermName) -> Self:
        """Return a copy with another `registration.data_term`."""
        registration = self.registration.model_copy(update={"data_term": data_term})
        return self.model_copy(update={"registration": registration})

    def resolve_data_term(self, meshes_correspond: bool) -> Self:
        """Return the settings that a run stores; in them, `auto` can only mean landmarks."""
        data_term = self.registration.data_term
        if not meshes_correspond and data_term == "landmarks":
            raise InputError(
                "registration.data_term: landmarks need meshes that correspond; pass those as "
                "`vertices`, or omit the setting"
            )
        is_varifold = not meshes_correspond and data_term == "auto"
        return self.with_data_term("varifold") if is_varifold else self

    def build_registration_options(self) -> RegistrationOptions:
        """Select the back end and convert settings that `resolve_data_term` returned."""
        section = self.registration
        return RegistrationOptions(
            data_term="landmarks" if section.data_term == "auto" else section.data_term,
            selection=select_backend(self.backend, self.device),
            kernel=GaussianKernel(self.kernel.widths) if self.kernel.widths else None,
            regularization=section.regularization,
            stopping=StoppingCriteria(section.tolerance, section.max_iterations),
            rotate=section.rotate,
            reflect=section.reflect,
        )

    def build_inference_options(self) -> InferenceOptions:
        """Convert the `glm` section and the `seed`."""
        glm = self.glm
        return InferenceOptions(glm.correction, glm.permutations, glm.cluster_threshold, self.seed)

    def build_validation_options(self) -> ValidationOptions:
        """Convert the `validation` section and the `seed`."""
        return ValidationOptions(
            fold_count=self.validation.folds,
            repeat_count=self.validation.repeats,
            permutation_count=self.validation.permutations,
            bootstrap_count=self.validation.bootstraps,
            seed=self.seed,
        )
