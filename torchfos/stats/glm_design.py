"""From named columns to the matrices of a general linear model."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list
from torchfos.stats.covariates import CovariateEncoder, Covariates
from torchfos.stats.design import Design
from torchfos.stats.linear_model import build_linear_model, compute_orthonormal_basis

_MAX_TESTED_COLUMNS = 20


@dataclass(frozen=True, eq=False)
class Factor:
    """A column of a tested term: (n,) numbers or, if there are `levels`, indices into them.

    The first level is the reference. A missing value is NaN, or the index -1.
    """

    name: str
    values: np.ndarray
    levels: tuple[str, ...] = ()

    @property
    def has_value(self) -> np.ndarray:
        return self.values >= 0 if self.levels else np.isfinite(self.values)

    def select_rows(self, rows: np.ndarray) -> Factor:
        """Return the factor on `rows`, which have values, without the levels that they lack."""
        if not self.levels:
            return Factor(self.name, self.values[rows])
        used, indices = np.unique(self.values[rows], return_inverse=True)
        return Factor(self.name, indices, tuple(self.levels[index] for index in used))

    def encode_columns(self) -> dict[str, np.ndarray]:
        """Return the (n,) float64 regressors, by the name of their coefficients."""
        if not self.levels:
            return {self.name: self.values - self.values.mean()}
        return {
            f"{level} - {self.levels[0]}": (self.values == index).astype(float)
            for index, level in enumerate(self.levels[1:], 1)
        }


@dataclass(frozen=True, eq=False)
class GlmDesign:
    """The float64 (n, q) `tested` and (n, p) `nuisance` columns, and the (n,) int64 `groups`.

    The intercept is among the columns. Blocks of one family use the same number for a group.
    If `groups` joins subjects that were listed as independent, `listed_groups` are those before.
    The ordinary statistic and the coefficients follow them, and so equal those of other programs.
    """

    tested: torch.Tensor
    nuisance: torch.Tensor
    groups: torch.Tensor
    coefficient_names: tuple[str, ...] = ()
    listed_groups: torch.Tensor | None = None


def build_factor(name: str, values: np.ndarray, *, is_categorical: bool) -> Factor:
    """Return the factor of a column. Its levels are sorted, and so the lowest is the reference."""
    if not is_categorical:
        return Factor(name, np.asarray(values, np.float64))
    texts = [None if value is None else str(value) for value in np.asarray(values).tolist()]
    levels = sorted(set(filter(None, texts)), key=lambda text: (text.isdigit() * len(text), text))
    indices = {level: index for index, level in enumerate(levels)}
    return Factor(name, np.array([indices.get(text or "", -1) for text in texts]), tuple(levels))


def build_glm_design(
    factors: Sequence[Factor], design: Design, row_count: int, device: torch.device | str = "cpu"
) -> GlmDesign:
    """Return the design that tests the product of `factors`; without factors, the mean.

    The nuisance columns are the covariates and sites of `design`, and the main effects of an
    interaction. Raises `InputError`, naming the columns, if the term cannot be tested.
    """
    covariates = _collect_covariates(factors, design)
    if design.sites is not None:
        categorical = {**covariates.categorical, "validation.split": design.sites}
        covariates = Covariates(covariates.numeric, categorical)
    term = ":".join(factor.name for factor in factors) or "the mean"
    encodings = [factor.encode_columns() for factor in factors]
    for factor in factors:
        if len(np.unique(factor.values)) < 2:
            raise InputError(f"glm.test: '{factor.name}' has the same value in all subjects")
    if (count := math.prod(map(len, encodings))) > _MAX_TESTED_COLUMNS:
        raise InputError(
            f"glm.test: '{term}' has {count} coefficients, and at most {_MAX_TESTED_COLUMNS} can "
            "be tested; merge levels, or list a column of numbers under `continuous`"
        )
    products = {
        " \N{MULTIPLICATION SIGN} ".join(names) or "mean": math.prod(
            (encoding[name] for encoding, name in zip(encodings, names, strict=True)),
            start=np.ones(row_count),
        )
        for names in itertools.product(*encodings)
    }
    tested = torch.from_numpy(np.column_stack(list(products.values())))
    if factors and (names := _find_dependency(tested, _encode_linearly(covariates))) is not None:
        cause = (
            f"is determined by {format_list([repr(name) for name in names])}, so its effect "
            "cannot be estimated; remove that covariate, or add the missing combinations of levels"
            if names
            else "lacks subjects in some combinations of levels"
        )
        raise InputError(f"glm.test: '{term}' {cause}")
    encoder = CovariateEncoder.fit(covariates, np.ones(row_count, bool))
    nuisance = encoder.build_matrix(covariates, row_count)[:, 0 if factors else 1 :]
    groups = torch.from_numpy(design.encode_groups(row_count))
    try:
        build_linear_model(tested, nuisance, groups)
    except InputError as error:
        names_text = format_list([*covariates.numeric, *covariates.categorical]) or "none"
        raise InputError(f"glm.test: '{term}' (covariates: {names_text}): {error}") from None
    return GlmDesign(tested.to(device), nuisance.to(device), groups.to(device), tuple(products))


def check_covariate_rank(factors: Sequence[Factor], design: Design) -> None:
    """Raise `InputError`, naming the columns, if one covariate is determined by others."""
    columns = _encode_linearly(_collect_covariates(factors, design))
    for index, (name, values) in enumerate(columns.items()):
        previous = dict(itertools.islice(columns.items(), index))
        if (names := _find_dependency(values, previous)) is not None:
            others = format_list([repr(other) for other in names])
            cause = f"is determined by {others}" if names else "has the same value in all subjects"
            raise InputError(
                f"covariates: '{name}' {cause}, so the design is rank deficient; remove a column"
            )


def _collect_covariates(factors: Sequence[Factor], design: Design) -> Covariates:
    """Return the covariates other than the tested factor, with an interaction's main effects."""
    names = {factor.name for factor in factors}
    numeric, categorical = (
        {name: values for name, values in columns.items() if name not in names}
        for columns in (design.covariates.numeric, design.covariates.categorical)
    )
    for factor in factors if len(factors) > 1 else ():
        (categorical if factor.levels else numeric)[factor.name] = factor.values
    return Covariates(numeric, categorical)


def _encode_linearly(covariates: Covariates) -> dict[str, torch.Tensor]:
    encodings = {
        name: build_factor(name, np.asarray(values), is_categorical=is_categorical)
        for is_categorical, columns in ((True, covariates.categorical), (False, covariates.numeric))
        for name, values in columns.items()
    }
    return {
        name: torch.from_numpy(
            np.column_stack(
                list(factor.encode_columns().values()) or [np.zeros(len(factor.values))]
            )
        )
        for name, factor in encodings.items()
    }


def _find_dependency(columns: torch.Tensor, others: Mapping[str, torch.Tensor]) -> list[str] | None:
    """Return a minimal list of `others` that, with the intercept, reduces the rank of `columns`."""

    def compute_rank(matrices: list[torch.Tensor]) -> int:
        matrix = torch.cat([torch.ones_like(columns[:, :1]), *matrices], 1)
        return compute_orthonormal_basis(torch.nn.functional.normalize(matrix, dim=0)).shape[1]

    def is_dependent(names: list[str]) -> bool:
        matrices = [others[name] for name in names]
        return compute_rank([*matrices, columns]) < compute_rank(matrices) + columns.shape[1]

    if not is_dependent(names := list(others)):
        return None
    for name in others:
        if is_dependent(remaining := [other for other in names if other != name]):
            names = remaining
    return names
