"""The schema of a study file: the locations of the data, and the settings of the fit."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from torchfos.config.cluster import Cluster
from torchfos.config.schema import Section, StudyPath, get_base_directory
from torchfos.config.settings import Settings
from torchfos.mesh.structures import FSAVERAGE5
from torchfos.mesh.surface import DEFAULT_PART_NAME


def _resolve_pattern(pattern: str, info: ValidationInfo) -> str:
    # Braces in the directory's name are not placeholders.
    directory = str(get_base_directory(info)).replace("{", "{{").replace("}", "}}")
    return str(directory / Path(pattern).expanduser())


def _convert_path_to_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str | Path | int) else value


def _convert_ids_to_text(value: Any) -> Any:
    if isinstance(value, str | int):
        return [str(value)]
    is_list = isinstance(value, Iterable) and not isinstance(value, Mapping)
    return [str(item) for item in value] if is_list else value


def _wrap_in_default_part(value: Any) -> Any:
    """Treat a value without part names as applying to the whole surface."""
    has_part_names = isinstance(value, Mapping) and not value.keys() & ArraySource.model_fields
    return value if has_part_names else {DEFAULT_PART_NAME: value}


def _convert_numpy_scalar(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


type Pattern = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(_convert_path_to_text),
    AfterValidator(_resolve_pattern),
]
type Patterns = Annotated[tuple[Pattern, ...], Field(min_length=1), BeforeValidator(_wrap_in_list)]
type Columns = Annotated[tuple[str, ...], BeforeValidator(_wrap_in_list)]
type Ids = Annotated[tuple[str, ...], BeforeValidator(_convert_ids_to_text)]
type ByPart[T] = Annotated[
    dict[str, T], Field(min_length=1), BeforeValidator(_wrap_in_default_part)
]
type ClassName = Annotated[str | bool | int | float, BeforeValidator(_convert_numpy_scalar)]
type PooledClass = ClassName | Annotated[tuple[ClassName, ...], Field(min_length=1)]


class ArraySource(Section):
    file: Pattern | None = None
    """The file. By default the subject's surface file (for a mask or atlas, the template)."""
    array: Annotated[str | None, Field(coerce_numbers_to_str=True)] = None
    """The name or 1-based position of a map or point array in the file."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str | Path) else value


class LabelSettings(Section):
    column: str
    """The column of classes. Subjects whose cell is empty or `n/a` have no label."""
    positive: PooledClass | None = None
    """The class that high scores mean, or a list of classes to pool. Required for two classes,
    unless they are 0/1 or true/false."""
    negative: PooledClass | None = None
    """The class, or list, to compare it with. Required if several classes remain."""
    classes: Annotated[tuple[PooledClass, ...], Field(min_length=2)] | None = None
    """Instead of those: the classes to tell apart, with the reference first. A list among them is
    pooled. By default all, if there are more than two."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"column": value} if isinstance(value, str) else value


class FreeSurferSettings(Section):
    folder: Pattern
    """The subjects directory (`SUBJECTS_DIR`)."""
    subject: str = "{id}"
    """The name of a subject's directory in it."""
    surface: str = "midthickness"
    """`midthickness` (the mean of white and pial), or another surface in `surf/`."""
    shape: bool = True
    """Whether to analyze shape. If not, the maps lie on the subjects' mean surface."""
    maps: Columns = ("thickness",)
    """Maps in `surf/`, without `lh.` or `rh.`."""
    hemispheres: Annotated[
        tuple[Literal["left", "right"], ...], Field(min_length=1), BeforeValidator(_wrap_in_list)
    ] = ("left", "right")
    """The hemispheres to use."""
    resolution: Annotated[
        Literal[642, 2562, 10242, 40962, 163842],
        BeforeValidator(
            lambda value: int(value) if isinstance(value, str) and value.isdecimal() else value
        ),
    ] = 10242
    """Vertices per hemisphere: the first 642, 2562, 10242, 40962 or 163842 of fsaverage. The last
    three are fsaverage5, 6 and 7."""
    sphere: ByPart[Pattern] | None = None
    """Instead of `resolution`: each hemisphere's sphere to resample to, in fsaverage's register."""
    resampling: Literal["area", "barycentric"] = "area"
    """Whether maps are averaged by area, or interpolated at the new vertices."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"folder": value} if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.sphere and not self.sphere.keys() >= set(self.hemispheres):
            raise ValueError(f"`sphere` needs a file for each of {', '.join(self.hemispheres)}")
        if not (self.shape or self.maps):
            raise ValueError("without `shape`, name at least one map")
        return self


type VoxelLabels = Annotated[
    tuple[Annotated[int, Field(ge=1)], ...],
    Field(min_length=1),
    BeforeValidator(_wrap_in_list),
]


class SegmentationSettings(Section):
    file: Pattern
    """Each subject's label map: NIfTI, MGZ or NRRD."""
    parts: ByPart[VoxelLabels] | None = None
    """The label, or list of labels, of each named part. By default one part, of all nonzero
    voxels."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str | Path) else value


class PcaSettings(Section):
    modes: Annotated[int, Field(ge=1, le=50)] = 5
    """How many modes of each block are drawn, written as surfaces and tested for associations."""
    columns: Columns = ()
    """What the scores are compared with, besides the label and covariates. By default, those of
    the table's first 50 columns that are numeric or have at most 12 classes."""


class StudyConfig(Section):
    """A parsed study. Shorthands are expanded and paths are absolute, so a dump round-trips.

    In a study file and in `model_dump`, the keys of `settings` are at the top level.
    """

    settings: Settings
    subjects: StudyPath
    """The table of subjects (CSV, TSV or xlsx), one row per scan."""
    id: str | None = None
    """The column of ids. By default `id`, `participant_id` or else the first."""
    exclude: Ids = ()
    """Subjects to omit, by id. Their files are not read."""
    accept: Ids = ()
    """Subjects that failed a [plausibility check](inputs.md#plausibility), were inspected, and
    stay."""
    label: LabelSettings | None = None
    """The classes. A fit needs them or a `target`; registration and prediction do not."""
    target: str | None = None
    """A numeric column to predict, in place of `label`. Subjects without a value are not fitted."""
    surfaces: ByPart[Patterns] | None = None
    """Each subject's surface: one pattern, or named parts. A list of patterns, such as white and
    pial, denotes their mean."""
    segmentations: SegmentationSettings | None = None
    """[Label volumes](segmentations.md), which are meshed, instead of `surfaces`."""
    maps: dict[str, ByPart[ArraySource]] = Field(default_factory=dict)
    """Each map by name: one source, or one per part."""
    freesurfer: FreeSurferSettings | None = None
    """A FreeSurfer subjects directory, instead of `surfaces`."""
    template: ByPart[Patterns] | None = None
    """Alone: the mesh that the maps lie on. With `surfaces`: what to register from. By default it
    is built from every listed surface, regardless of class. `fsaverage5` needs no file."""
    convert_lps: bool = True
    """Whether to convert surfaces that state `SPACE=LPS`, as 3D Slicer's do, to RAS."""
    mask: ByPart[ArraySource] | None = None
    """The vertices whose map values are used: one source, or one per part."""
    atlas: ByPart[ArraySource] | None = None
    """Regions to tabulate results by: one source, or one per part."""
    covariates: Columns = ()
    """Columns whose effect is removed. Numbers are splines; text and integer codes are classes."""
    categorical: Columns = ()
    """Columns whose numbers are codes. Few, repeated integers are codes by default."""
    continuous: Columns = ()
    """Columns of few, repeated integers that are quantities, such as years of education."""
    new_levels: Columns = ()
    """For `predict`: covariates that have a level which the fit lacked, such as a new site."""
    time: str | None = None
    """A numeric column, by which the scans of one id become a mean and a slope."""
    groups: str | None = None
    """A column, such as family, whose members stay in one fold. Rows with the same id always
    form a group."""
    pca: PcaSettings | None = None
    """Settings of `torchfos pca`."""
    output: StudyPath | None = None
    """The run directory. Needed to fit and to register."""
    cluster: Cluster | None = None
    """Sends `fit` and `register` to Slurm; `{}` uses the defaults."""

    @model_validator(mode="before")
    @classmethod
    def _nest_settings(cls, content: Any) -> Any:
        settings_keys = {*Settings.model_fields, "settings"}  # As a user's key, it is unknown.
        settings = {key: value for key, value in content.items() if key in settings_keys}
        return {key: content[key] for key in content if key not in settings} | {
            "settings": settings
        }

    @field_validator("template", mode="wrap")
    @classmethod
    def _keep_template_name(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Do not resolve `fsaverage5` to a path, which would depend on the installation."""
        if value == FSAVERAGE5:
            value = {"left": value, "right": value}
        patterns = validate(value)
        for part, given in value.items() if isinstance(value, Mapping) else ():
            if given in (FSAVERAGE5, [FSAVERAGE5], (FSAVERAGE5,)):
                patterns[part] = (FSAVERAGE5,)
        return patterns

    @model_serializer(mode="wrap")
    def _flatten_settings(self, serialize: Any, info: Any) -> Any:
        content = serialize(self)
        content = content.pop("settings", {}) | content
        return {key: value for key, value in content.items() if key not in (info.exclude or ())}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.label and self.target:
            raise ValueError("give `label` or `target`, not both")
        if self.freesurfer and self.surfaces:
            raise ValueError("give `surfaces` or `freesurfer`, not both")
        if self.segmentations and (self.surfaces or self.freesurfer):
            raise ValueError("give `segmentations` instead of `surfaces` or `freesurfer`")
        if self.segmentations and self.maps:
            raise ValueError("maps: need `surfaces` to lie on, not `segmentations`")
        if self.segmentations and self.settings.registration.data_term == "landmarks":
            raise ValueError("registration.data_term: meshes of `segmentations` have no landmarks")
        if not (
            self.surfaces or self.segmentations or self.freesurfer or (self.template and self.maps)
        ):
            raise ValueError(
                "give `surfaces`, `segmentations`, `freesurfer`, or `maps` and the `template` "
                "they lie on"
            )
        cluster = self.cluster
        if (
            cluster
            and "cuda" in self.settings.device
            and not (cluster.gpus and cluster.get_fit_resources().gpus)
        ):
            raise ValueError("with `device: cuda`, each job needs `cluster.gpus`; or use `auto`")
        if names := set(self.categorical) & set(self.continuous):
            raise ValueError(f"continuous: {', '.join(sorted(names))} is also `categorical`")
        if unknown_names := set(self.categorical) - set(self.covariates):
            raise ValueError(
                f"categorical: {', '.join(sorted(unknown_names))} is not among `covariates`"
            )
        if self.freesurfer and (duplicates := self.maps.keys() & set(self.freesurfer.maps)):
            raise ValueError(f"maps: {', '.join(sorted(duplicates))} is in `freesurfer.maps` too")
        is_coarse = (
            self.freesurfer and not self.freesurfer.sphere and self.freesurfer.resolution < 10242
        )
        if is_coarse and (self.mask or self.atlas or self.maps):
            raise ValueError(
                "freesurfer: files on fsaverage3 or fsaverage4 have a different vertex order; "
                "give that subject's sphere.reg as `sphere`, instead of `resolution`"
            )
        map_sources = {f"maps.{name}": sources for name, sources in self.maps.items()}
        for key, sources in (map_sources | {"mask": self.mask, "atlas": self.atlas}).items():
            self._check_parts(key, sources)
            is_point_array = any(source.file is None for source in (sources or {}).values())
            surface_key = "surfaces" if key in map_sources else "template"
            if is_point_array and not getattr(self, surface_key):
                raise ValueError(f"{key}: give a `file`, or `{surface_key}` to contain the array")
        if self.template and self.template.keys() != set(self.parts):
            raise ValueError(f"template: give one for each part: {', '.join(self.parts)}")
        return self

    def _check_parts(self, key: str, sources: Mapping[str, object] | None) -> None:
        if sources and sources.keys() not in ({DEFAULT_PART_NAME}, set(self.parts)):
            expected = (
                "a single file" if self.parts == (DEFAULT_PART_NAME,) else ", ".join(self.parts)
            )
            raise ValueError(
                f"{key}: has the parts {', '.join(sources)}, but the mesh has {expected}"
            )

    @property
    def has_shape(self) -> bool:
        """Whether shape is analyzed, as opposed to maps alone."""
        return (
            self.freesurfer.shape if self.freesurfer else bool(self.surfaces or self.segmentations)
        )

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the surface's parts, in the order in which their vertices are joined."""
        if self.freesurfer:
            return tuple(dict.fromkeys(self.freesurfer.hemispheres))
        if self.segmentations:
            return tuple(self.segmentations.parts or [DEFAULT_PART_NAME])
        return tuple(self.surfaces or self.template or ())
