"""The schema of a DIVAS study file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from torchfos.config.schema import NonNegative, Positive, Section, StudyPath, get_base_directory
from torchfos.config.study import Columns
from torchfos.divas.validation import DEFAULT_XI, MAX_BLOCKS, MIN_BOOTSTRAP
from torchfos.stats.genotype_qc import SnpFilter

type Fraction = Annotated[float, Field(ge=0, le=1)]


class QualityControl(Section):
    subject_missing: Fraction = 0.1
    """Drop a subject who lacks a call for more than this fraction of the SNPs."""
    snp_missing: Fraction = SnpFilter.max_missing
    """Drop a SNP that lacks a call in more than this fraction of the subjects."""
    min_maf: Annotated[float, Field(ge=0, le=0.5)] = SnpFilter.min_maf
    """Drop a SNP whose minor allele is rarer than this."""
    min_hwe_p: Fraction = SnpFilter.min_hwe_p
    """Drop a SNP whose exact Hardy-Weinberg p-value is below this."""
    max_r2: Fraction = SnpFilter.max_r2
    """Drop a SNP whose squared correlation with a retained one in the `window` is above this."""
    window: Annotated[int, Field(ge=1, le=5000)] = SnpFilter.window
    """The number of preceding SNPs that `max_r2` applies to."""

    def build_snp_filter(self) -> SnpFilter:
        """Convert the thresholds that apply to SNPs."""
        return SnpFilter(self.snp_missing, self.min_maf, self.min_hwe_p, self.max_r2, self.window)


class BlockSettings(Section):
    table: StudyPath | None = None
    """A CSV, TSV or xlsx table with one row per subject. A bare path means this."""
    matrices: StudyPath | None = None
    """A path with `{id}` in it: one square matrix per subject, whose upper triangle is kept.
    With `{run}` as well, each subject's runs are averaged."""
    fisher_z: bool = True
    """Average the runs of `matrices` as Fisher z values, which requires correlations."""
    plink: StudyPath | None = None
    """A PLINK .bed file, beside its .bim and .fam."""
    run: StudyPath | None = None
    """The directory of a fitted run, whose shape or one of whose maps is the block."""
    field: str | None = None
    """Of a `run`: `shape` or the name of a map. By default, the block's own name."""
    groups: StudyPath | None = None
    """A table that puts each trait, or each region of a matrix, in a `group` for the figures."""
    quality: QualityControl = QualityControl()
    """The quality control of `plink` genotypes."""
    max_missing: Fraction = 0.5
    """Drop a trait that is missing in more than this fraction; otherwise impute it."""
    max_subject_missing: Fraction = 0.5
    """Drop a subject who lacks more than this fraction of the block's traits."""
    reverse: Columns = ()
    """Traits of a `table` to multiply by -1, so that high values mean the same in all."""
    min_variance: NonNegative = 0
    """Drop a trait with less variance, in its own unit. Constant traits are always dropped."""
    standardize: bool | None = None
    """Scale each trait to unit variance. By default for `plink`, and for unlike scales."""
    pca: bool = False
    """Replace the traits by all their principal components. On by default for `plink`."""
    noise: Positive | None = None
    """The standard deviation of an entry's noise, after standardizing. Estimated if omitted."""
    smooth: bool = False
    """Allow for noise that is correlated between traits. On by default for `run`."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if sum(path is not None for path in (self.table, self.matrices, self.plink, self.run)) != 1:
            raise ValueError("give exactly one of table, matrices, plink and run")
        placeholders = set(re.findall(r"\{\w+\}", str(self.matrices))) - {"{run}"}
        if self.matrices and placeholders != {"{id}"}:
            raise ValueError("matrices needs {id} in its path, and no other {name} but {run}")
        if self.reverse and not self.table:
            raise ValueError("reverse applies to table blocks only")
        if self.quality != QualityControl() and not self.plink:
            raise ValueError("quality applies to plink blocks only")
        if self.field and not self.run:
            raise ValueError("field applies to run blocks only")
        if self.run and (self.standardize or self.pca or self.groups):
            raise ValueError("standardize, pca and groups do not apply to a run's surfaces")
        if self.smooth and self.noise:
            raise ValueError("smooth noise is always estimated; to give noise, set smooth to false")
        return self


def _expand_shorthand(block: Any, info: ValidationInfo) -> Any:
    """Expand a block that is a bare path, and apply the defaults of its source type."""
    if isinstance(block, BlockSettings):
        return block
    if not isinstance(block, Mapping):
        text = str(block)
        kind = "matrices" if "{id}" in text else "plink" if text.endswith(".bed") else "table"
        is_directory = (get_base_directory(info) / Path(text).expanduser()).is_dir()
        block = {"run" if is_directory else kind: block}
    if block.get("run"):
        return {"smooth": True, **block}
    return {"standardize": True, "pca": True, **block} if block.get("plink") else block


def _check_block_names(blocks: dict[str, BlockSettings]) -> dict[str, BlockSettings]:
    if not 1 <= len(blocks) <= MAX_BLOCKS:
        raise ValueError(f"there are {len(blocks)} blocks; a study takes 1 to {MAX_BLOCKS}")
    # Names become file names, and are joined by + to name collections.
    for name in blocks:
        if not re.fullmatch(r"\w[\w .()-]{0,59}", name):
            raise ValueError(
                f"rename '{name}': a name has up to 60 letters, digits, spaces and _ - . ( )"
            )
    if len({name.casefold() for name in blocks}) < len(blocks):
        raise ValueError("two names differ only in case")
    return blocks


class DivasConfig(Section):
    blocks: Annotated[
        dict[str, Annotated[BlockSettings, BeforeValidator(_expand_shorthand)]],
        AfterValidator(_check_block_names),
    ]
    """The blocks, by name."""
    output: StudyPath
    """The run directory."""
    id: str | None = None
    """The column of ids in every table. By default `id`, `participant_id` or the first."""
    subjects: StudyPath | None = None
    """A table of the subjects to use. By default, those in every block."""
    families: str | None = None
    """A column of `subjects`. One member of each family is fitted; another validates the fit."""
    color_by: str | None = None
    """A column of `subjects` that colors the histograms of scores, and is tested as an outcome."""
    covariates: Columns = ()
    """Columns of `subjects` whose effects are removed from every block."""
    outcomes: Columns = ()
    """Columns of `subjects` that every score is tested against."""
    categorical: Columns = ()
    """Those covariates and outcomes whose numbers are codes."""
    continuous: Columns = ()
    """Those covariates and outcomes that are quantities, although they have few whole values."""
    units: dict[str, Annotated[str, Field(max_length=24)]] = Field(default_factory=dict)
    """The unit of a block of a run, or of an outcome, for the report. By default, the run's."""
    robust: bool = True
    """Down-weight subjects who would form a direction alone, and count duplicate traits once."""
    center: bool = True
    """Remove each trait's mean."""
    center_subjects: bool = False
    """Remove each subject's mean over the traits of a block."""
    xi: Annotated[float, Field(gt=0, le=0.5)] = DEFAULT_XI
    """Keep a component while noise rotates it by less than this fraction of a random angle."""
    bootstraps: Annotated[int, Field(ge=MIN_BOOTSTRAP, le=10_000)] = 400
    """Replicates of the rotational bootstrap."""
    permutations: Annotated[int, Field(ge=1, le=10_000)] = 99
    """Permutations of the subjects for the null distribution of the ranks; at least 19 are run."""
    alpha: Annotated[float, Field(ge=1e-4, lt=1)] = 0.05
    """The family-wise error of each jackstraw, over a block's traits."""
    directions_shown: Annotated[int, Field(ge=1, le=20)] = 1
    """How many directions of each collection the report draws."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:N`, or `auto` for CUDA if available."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seed of the split, the bootstrap and the permutations."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for key in ("families", "color_by", "covariates", "outcomes"):
            if getattr(self, key) and not self.subjects:
                raise ValueError(f"{key} refers to columns of a table: name it in subjects")
        variables = {*self.covariates, *self.outcomes, self.color_by}
        if unknown_names := {*self.categorical, *self.continuous} - variables:
            raise ValueError(f"{min(unknown_names)} is not among `covariates` or `outcomes`")
        if unknown_names := self.units.keys() - variables - self.blocks.keys():
            raise ValueError(f"units: {min(unknown_names)} is not a block, covariate or outcome")
        if conflicts := set(self.categorical) & set(self.continuous):
            raise ValueError(f"{min(conflicts)} is in both `categorical` and `continuous`")
        if conflicts := set(self.covariates) & set(self.outcomes):
            raise ValueError(
                f"{min(conflicts)} is removed as a covariate, so it cannot be an outcome"
            )
        if self.center_subjects and any(block.pca for block in self.blocks.values()):
            raise ValueError("center_subjects has no meaning for components: set pca to false")
        if self.center_subjects and any(block.run for block in self.blocks.values()):
            raise ValueError("center_subjects does not apply to a run's surfaces")
        return self
