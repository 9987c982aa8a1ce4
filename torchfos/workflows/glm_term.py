"""The term that `glm` tests: its columns, its subjects, and its designs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list, suggest_name
from torchfos.base.units import SLOPE_SUFFIX
from torchfos.cohort.cohort import Cohort
from torchfos.cohort.labels import choose_classes
from torchfos.cohort.metadata import SubjectMetadata
from torchfos.cohort.repeats import infer_person_ids
from torchfos.config.loader import StudySource
from torchfos.config.study import StudyConfig
from torchfos.io.files import FilePath
from torchfos.stats.design import Design
from torchfos.stats.glm_design import (
    Factor,
    GlmDesign,
    build_factor,
    build_glm_design,
    check_covariate_rank,
)
from torchfos.stats.longitudinal import PersonContrasts
from torchfos.workflows.blocks import SHAPE, build_covariates, build_design, check_map_blocks
from torchfos.workflows.check import CheckedStudy, check_study, check_unlabeled_cohort, parse_study
from torchfos.workflows.vertex_tests import SHAPE_AREA, SHAPE_VECTOR


@dataclass(frozen=True, eq=False)
class ScanSummary:
    """The rows of a test: the scans themselves, or (rows, scans) `weights` of them.

    `suffix` ends the names of its blocks.
    """

    factors: list[Factor]
    design: GlmDesign
    weights: torch.Tensor | None = None
    suffix: str = ""

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        """Return the (rows, s, ...) summaries of (scans, s, ...) `values`."""
        if self.weights is None:
            return values
        return torch.tensordot(self.weights.to(values), values, 1)


@dataclass(frozen=True, eq=False)
class Term:
    """One factor, or the two of an interaction, with a value for each scan.

    `time_name` is the name that denotes the scans' times.
    """

    factors: list[Factor]
    time_name: str

    @property
    def name(self) -> str:
        return ":".join(factor.name for factor in self.factors)

    def select_subjects(self, rows: np.ndarray) -> Term:
        return replace(self, factors=[factor.select_rows(rows) for factor in self.factors])

    def list_covariates(self, metadata: SubjectMetadata) -> list[str]:
        """Return the names of all that the test is adjusted for."""
        names = [] if metadata.covariates is None else list(map(str, metadata.covariates))
        factor_names = [factor.name for factor in self.factors]
        names = [name for name in names if name not in factor_names]
        names += [] if build_design(metadata).sites is None else ["the sites"]
        if metadata.time is not None and self.time_name not in [*names, *factor_names]:
            people = PersonContrasts.from_scans(infer_person_ids(metadata.ids), metadata.time)
            if _compute_mean_times(people, metadata.time) is not None:
                names.append(f"each person's mean {self.time_name} (except the slopes)")
        return names + (factor_names if len(factor_names) > 1 else [])

    def plan_summaries(
        self, metadata: SubjectMetadata, device: torch.device | str = "cpu"
    ) -> list[ScanSummary]:
        """Return the designs to test. Raises `InputError` if the term cannot be tested."""
        design = build_design(metadata)
        check_covariate_rank(self.factors, design)
        if metadata.time is not None:
            return self._plan_longitudinal(metadata, design, device)
        glm_design = build_glm_design(self.factors, design, len(metadata), device)
        return [ScanSummary(self.factors, glm_design)]

    def _plan_longitudinal(
        self, metadata: SubjectMetadata, design: Design, device: torch.device | str
    ) -> list[ScanSummary]:
        """Test the people's means and slopes; a term that contains time concerns slopes alone."""
        assert metadata.time is not None
        everyone = PersonContrasts.from_scans(infer_person_ids(metadata.ids), metadata.time)
        repeated = everyone.select_people(np.flatnonzero(everyone.slopes.any(1)))
        if not len(repeated.slopes):
            raise InputError(f"time: no id has scans at two values of '{self.time_name}'")
        factors = [factor for factor in self.factors if factor.name != self.time_name]
        for factor in factors:
            if factor.levels and not everyone.is_constant(factor.values):
                raise InputError(
                    f"glm.test: '{factor.name}' changes within a person, so it cannot be tested on "
                    "means and slopes; omit `time` to compare each person's scans"
                )
        summaries = []
        for people, suffix in ((everyone, ""), (repeated, SLOPE_SUFFIX)):
            if not suffix and len(factors) < len(self.factors):
                continue
            person_factors = [
                factor.select_rows(people.first_rows)
                if factor.levels
                else Factor(factor.name, people.means @ factor.values)
                for factor in factors
            ]
            person_design = people.summarize_design(design, for_slopes=bool(suffix))
            glm_design = build_glm_design(person_factors, person_design, len(people.means), device)
            if not suffix and (times := _compute_mean_times(people, metadata.time)) is not None:
                glm_design = self._adjust_for_time(person_factors, person_design, times, device)
            # Both summaries number the groups alike, and so share their resamples.
            groups = torch.as_tensor(person_design.groups, device=device)
            weights = torch.from_numpy(people.slopes if suffix else people.means)
            summaries.append(
                ScanSummary(person_factors, replace(glm_design, groups=groups), weights, suffix)
            )
        return summaries

    def _adjust_for_time(
        self, factors: list[Factor], design: Design, times: np.ndarray, device: torch.device | str
    ) -> GlmDesign:
        """Return the design of the means, with the people's mean `times` as a covariate.

        Otherwise a class with missing visits differs by the change that all people share.
        """
        numeric = {**design.covariates.numeric, self.time_name: times}
        design = replace(design, covariates=replace(design.covariates, numeric=numeric))
        try:
            return build_glm_design(factors, design, len(times), device)
        except InputError:
            alternative = f"{factors[0].name}:{self.time_name}"
            raise InputError(
                f"glm.test: the effect of '{self.name}' on the people's means cannot be separated "
                f"from that of their mean '{self.time_name}'; test '{alternative}' to compare the "
                "slopes alone, or list only the visits that all have"
            ) from None


def _compute_mean_times(people: PersonContrasts, times: np.ndarray) -> np.ndarray | None:
    """Return each person's mean of the scans' `times`, or None if all means are equal."""
    means = people.means @ times
    return means if np.ptp(means) > 1e-9 * np.abs(times).max() else None


def check_glm_source(
    source: StudySource | StudyConfig | Cohort, output: FilePath | None, keys: Mapping[str, Any]
) -> tuple[CheckedStudy, Term, np.ndarray]:
    """Read and check a source; return also its term, and the rows that have a value of it."""
    if isinstance(source, Cohort):
        study = check_unlabeled_cohort(source, output, keys)
        names = _parse_term(study.settings.glm.test, _get_outcome_name(study))
    else:
        config = parse_study(source, "check", {**keys, "output": output}, local=True)
        label = config.label.column if config.label else config.target
        names = _parse_term(config.settings.glm.test, label)
        extra_names = [name for name in names if name not in (label, config.time)]
        columns = dict.fromkeys([*config.covariates, *extra_names])
        study = check_study(config.model_copy(update={"covariates": tuple(columns)}), "glm")
    check_map_blocks(study.cohort)
    map_names, reserved = study.cohort.maps.keys(), {SHAPE_AREA, SHAPE_VECTOR}
    if study.cohort.time is not None:
        reserved |= {name + SLOPE_SUFFIX for name in (SHAPE, *reserved, *map_names)}
    if conflicts := reserved & map_names:
        raise InputError(f"maps: '{min(conflicts)}' is the name of a derived block; rename the map")
    factors = [_read_factor(study, name) for name in names]
    rows = np.flatnonzero(np.all([factor.has_value for factor in factors], 0))
    term = Term(factors, _get_time_name(study)).select_subjects(rows)
    term.plan_summaries(study.cohort.metadata.select_subjects(rows))
    return study, term, rows


def _parse_term(text: str | None, default: str | None) -> list[str]:
    if text is None and default is None:
        raise InputError("glm.test: name the column to test, such as `glm: {test: age}`")
    names = [default or ""] if text is None else [name.strip() for name in text.split(":")]
    if len(names) > 2 or len(set(names)) < len(names) or not all(names):
        raise InputError(f"glm.test: '{text}' is neither a column nor two columns as in `a:b`")
    return names


def _get_outcome_name(study: CheckedStudy) -> str | None:
    if study.cohort.target is not None:
        return study.cohort.metadata.target_name
    if study.config and study.config.label:
        return study.config.label.column
    return None if study.cohort.labels is None else "label"


def _get_time_name(study: CheckedStudy) -> str:
    return (study.config.time if study.config else None) or "time"


def _read_factor(study: CheckedStudy, name: str) -> Factor:
    cohort, covariates = study.cohort, build_covariates(study.cohort.metadata)
    label = study.config.label if study.config else None
    if name == (label_name := _get_outcome_name(study)):
        if cohort.target is not None:
            return Factor(name, cohort.target)
        if label and (label.positive is not None or label.classes):
            labeled = choose_classes(cohort.labels, label.positive, label.negative, label.classes)
            indices = np.full(len(cohort), -1)
            indices[labeled.rows] = labeled.values
            return Factor(name, indices, tuple(map(str, labeled.definition.classes)))
        return build_factor(name, cohort.labels, is_categorical=True)
    if name == _get_time_name(study) and cohort.time is not None:
        return Factor(name, cohort.time)
    for is_categorical, columns in ((False, covariates.numeric), (True, covariates.categorical)):
        if name in columns:
            return build_factor(name, np.asarray(columns[name]), is_categorical=is_categorical)
    names = [*covariates.numeric, *covariates.categorical]
    names += [label_name] if label_name else []
    raise InputError(
        f"glm.test: the cohort has no column '{name}'{suggest_name(name, names)}; it has "
        f"{format_list(names) or 'none'}. Add the column to its `covariates`"
    )
