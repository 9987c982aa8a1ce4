"""The `cluster` section of a study file."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, field_validator

from torchfos.config.schema import Positive, Section

# Options that select nodes, and so do not carry over to other nodes.
_NODE_OPTION = re.compile("constraint|prefer|nodelist|gres|.*gpu")
_FLAG_VALUES = {"true": True, "false": False}


class Resources(Section):
    partition: str | None = None
    """Slurm's partition."""
    gpus: Annotated[int, Field(ge=0)] | None = None
    """GPUs for each job. By default none."""
    cpus: Annotated[int, Field(ge=1)] | None = None
    """Cores for each job. By default 4, or as many as a node has."""
    memory_gb: Positive | None = None
    """Memory for each job. By default it is estimated from the cohort."""
    minutes: Annotated[int, Field(ge=3)] | None = None
    """The time limit, at which a job is requeued. By default 240, or the partition's limit."""
    options: dict[str, str | bool] = Field(default_factory=dict)
    """Further options of `sbatch`, such as `{qos: long, exclusive: true}`. `false` removes one."""

    @field_validator("options", mode="before")
    @classmethod
    def _normalize_options(cls, options: Any) -> Any:
        if not isinstance(options, Mapping):
            return options
        options = {key: True if value is None else value for key, value in options.items()}
        options = {
            str(key).lstrip("-").replace("_", "-"): _FLAG_VALUES.get(str(value).lower(), str(value))
            for key, value in options.items()
        }
        if "array" in options:
            raise ValueError("`array` is set by torchfos; use `cluster.tasks`")
        return options


class Cluster(Resources):
    account: str | None = None
    """The account to charge."""
    tasks: Annotated[int, Field(ge=1, le=1000)] = 20
    """The number of job array tasks among which the subjects are divided."""
    fit: Resources = Resources()
    """Overrides for the two jobs that process the whole cohort: template estimation and fit."""
    setup: tuple[str, ...] = ()
    """A list of shell lines to run before each job, such as `module load cuda`."""

    def get_fit_resources(self) -> Resources:
        """Return the resources of the jobs that process the whole cohort."""
        options = self.options
        if self.fit.partition not in (None, self.partition) or self.fit.gpus == 0:
            options = {key: value for key, value in options.items() if not _NODE_OPTION.match(key)}
        overrides = self.fit.model_dump(exclude_none=True)
        return self.model_copy(update=overrides | {"options": options | self.fit.options})
