"""Reading a study or cohort, with every check that is possible before registration."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from torchfos.base.devices import choose_device
from torchfos.base.errors import ErrorCollector, InputError
from torchfos.cohort.cohort import Cohort
from torchfos.cohort.labels import LabeledSubjects, choose_classes, choose_target
from torchfos.cohort.loading.load import read_study_data
from torchfos.cohort.plausibility.baselines import Baselines
from torchfos.cohort.plausibility.check import check_plausibility
from torchfos.cohort.selection import find_included_rows, parse_id_list
from torchfos.cohort.units import check_unit_names
from torchfos.config.loader import StudySource, format_source, load_config, load_study_config
from torchfos.config.settings import Settings
from torchfos.config.study import StudyConfig
from torchfos.io.files import FilePath
from torchfos.store.meshes import MeshCache
from torchfos.workflows.run_inputs import find_output_errors, relocate_output
lazy from torchfos.stats.folds import plan_folds
lazy from torchfos.workflows.blocks import build_design, check_map_blocks
lazy from torchfos.workflows.outcome import build_outcome
lazy from torchfos.workflows.repeats import group_unregistered_repeats
lazy from torchfos.workflows.visits import check_people

type Purpose = Literal["check", "fit", "glm", "register", "predict", "pca", "export", "analyze"]

_REQUIRED_KEYS = {
    "fit": ("label", "output"),
    "register": ("output",),
    "glm": ("output",),
    "pca": ("output",),
    "export": ("output",),
}


@dataclass(frozen=True, eq=False)
class CheckedStudy:
    """A valid cohort with its settings. `config` is None for a cohort in memory.

    `labeled` is None unless an outcome was needed or could be chosen.
    """

    cohort: Cohort
    labeled: LabeledSubjects | None
    settings: Settings
    output: Path | None
    config: StudyConfig | None = None
    baselines: Baselines = field(default_factory=Baselines)


def build_overrides(
    positive: Any, negative: Any, output: FilePath | None, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the study keys that the arguments of `torchfos.fit` stand for."""
    keys = dict(settings)
    label = {"positive": positive, "negative": negative, "classes": keys.pop("classes", None)}
    return keys | {"label": label, "output": output}


def parse_study(
    source: StudySource | StudyConfig,
    purpose: Purpose,
    overrides: Mapping[str, Any] | None = None,
    *,
    local: bool = False,
) -> StudyConfig:
    """Parse a study once. If a key is invalid, the error also lists those of its files."""
    errors, prefix = ErrorCollector(), f"{format_source(source)}: "
    with errors.collect_errors():
        config = load_study_config(source, overrides=overrides, local=local, errors=errors)
        if not (overrides or {}).get("output"):
            config = relocate_output(source, config)
        errors += [
            f"{prefix}{key}: this key is required to {'run pca' if purpose == 'pca' else purpose}"
            for key in _REQUIRED_KEYS.get(purpose, ())
            if getattr(config, key) is None and not (key == "label" and config.target)
        ]
        if purpose == "register" and not config.has_shape:
            errors.append(f"{prefix}has maps alone, so there is nothing to register")
        with errors.collect_errors(prefix):
            # A study is often checked or submitted on a login node, without its GPU.
            if purpose == "predict" or not (purpose == "check" or config.cluster):
                choose_device(config.settings.device)
        if errors:
            check_study(config, purpose)
    errors.raise_if_any()
    return config


def check_study(config: StudyConfig, purpose: Purpose = "check") -> CheckedStudy:
    """Read all files of a study. One `InputError` lists every error."""
    errors = ErrorCollector()
    if config.output and purpose != "predict":
        errors += find_output_errors(config, config.output, "run")
    with errors.collect_errors():
        mesher = MeshCache(config.output, read_only=purpose == "predict")
        data = read_study_data(
            config,
            mesher=mesher,
            select_outcome=purpose in ("check", "fit"),
            is_prediction=purpose == "predict",
        )
        if purpose == "check":  # The analyses group repeats after registration.
            cohort = group_unregistered_repeats(data.cohort, data.labeled, config.settings)
            data = replace(data, cohort=cohort)
        if data.labeled:
            _check_fit(data.cohort, data.labeled, config.settings, f"{config.subjects}: ")
    errors.raise_if_any()
    settings = config.settings.model_copy(update={"units": data.cohort.units})
    return CheckedStudy(data.cohort, data.labeled, settings, config.output, config, data.baselines)


def check_cohort(
    cohort: Cohort, positive: Any, negative: Any, output: FilePath | None, keys: Mapping[str, Any]
) -> CheckedStudy:
    """Check a cohort in memory, and the other arguments of `torchfos.fit`."""
    keys = dict(keys)
    classes = keys.pop("classes", None)
    study = check_unlabeled_cohort(cohort, output, keys)
    cohort, settings = study.cohort, study.settings
    if cohort.target is None:
        labeled = choose_classes(cohort.labels, positive, negative, classes)
    elif positive is None and negative is None and classes is None:
        labeled = choose_target(cohort.target, cohort.metadata.target_name)
    else:
        raise InputError("the cohort has a `target`, so omit `positive`, `negative` and `classes`")
    if settings.validation.split and cohort.split is None:
        raise InputError("validation.split: give a Cohort its column as `split=`")
    _check_fit(cohort, labeled, settings)
    return replace(study, labeled=labeled)


def check_unlabeled_cohort(
    cohort: Cohort, output: FilePath | None, keys: Mapping[str, Any]
) -> CheckedStudy:
    """Parse the settings in `keys`, apply `exclude` and `accept`, and check plausibility."""
    keys = dict(keys)
    accept = cohort.accept | parse_id_list("accept", keys.pop("accept", None), cohort.ids)
    rows = find_included_rows(keys.pop("exclude", None), cohort.ids)
    cohort = cohort.subset(rows) if len(rows) < len(cohort) else copy.copy(cohort)
    cohort.accept, settings = accept, load_config(keys, Settings)
    covariate_names = [] if cohort.covariates is None else map(str, cohort.covariates)
    check_unit_names(settings.units, [*cohort.maps, *covariate_names, *cohort.units])
    settings = settings.model_copy(update={"units": cohort.units | settings.units})
    choose_device(settings.device)
    baselines = check_plausibility(cohort, settings.registration)
    return CheckedStudy(cohort, None, settings, Path(output) if output else None, None, baselines)


def _check_fit(
    cohort: Cohort, labeled: LabeledSubjects, settings: Settings, prefix: str = ""
) -> None:
    """Raise if the `labeled` subjects cannot give a validated model."""
    errors, subjects = ErrorCollector(), cohort.subset(labeled.rows)
    if notes := labeled.describe_other_labels(cohort.labels):
        cohort.notes = cohort.notes + notes  # A new list: the caller may fit other classes next.
    with errors.collect_errors(prefix):
        outcome = build_outcome(labeled.definition, labeled.values, settings.model)
        metadata, outcome = check_people(cohort, labeled.rows, outcome, settings.model.kind)
        plan_folds(outcome, build_design(metadata), settings.build_validation_options())
    with errors.collect_errors():
        check_map_blocks(subjects)
    errors.raise_if_any()
