"""The base class and the field types that all schemas share."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo

type Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
type NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Section(BaseModel):
    """A frozen model that rejects unknown keys. Field docstrings generate the reference page."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


def get_base_directory(info: ValidationInfo) -> Path:
    """Return the study file's directory, or the working directory for a dict."""
    return (info.context or {}).get("base_directory") or Path.cwd()


#: A path relative to the study file, which validation makes absolute.
StudyPath = Annotated[
    Path, AfterValidator(lambda path, info: get_base_directory(info) / path.expanduser())
]
