"""`torchfos.fit`, which takes a study or a cohort, and runs it here or on a cluster."""

from collections.abc import Sequence
from typing import Any

from torchfos.cohort.cohort import Cohort
from torchfos.config.loader import StudySource
from torchfos.config.study import StudyConfig
from torchfos.execution.resources import use_execution_context
from torchfos.io.files import FilePath
from torchfos.workflows.check import build_overrides, check_cohort, parse_study
from torchfos.workflows.fit import fit_model, fit_study
from torchfos.workflows.model import Model, load
lazy from torchfos.workflows.submit import run_study


def fit(
    source: StudySource | StudyConfig | Cohort,
    *,
    positive: Any = None,
    negative: Any = None,
    classes: Sequence[Any] | None = None,
    output: FilePath | None = None,
    new_template: bool = False,
    local: bool = False,
    **settings: Any,
) -> Model:
    """Register, validate and fit, and write the run directory.

    Parameters
    ----------
    source : path, dict or Cohort
        A study file, its content, or subjects in memory.
    positive, negative : optional
        The class that high scores mean, and the one to compare it with; a list is pooled. Two
        classes need `positive` unless they are 0/1 or boolean. Without either, more than two
        classes are all told apart.
    classes : list, optional
        Instead of those: the classes to tell apart, in order. A list among them is pooled.
    output : path, optional
        The run directory. A Cohort is fitted without one if it is omitted.
    new_template : bool
        Build the template again, even if the run directory has a valid one.
    local : bool
        Run on this machine, even if the study has a `cluster` section. Otherwise such a study
        goes to Slurm, and this call waits for its jobs.
    **settings
        A study file's settings, such as `seed=1` or `validation={"repeats": 3}`. They, and the
        parameters above, override what a study says.

    Raises
    ------
    InputError
        For invalid input, before registration; and for a failed registration.
    """
    settings["classes"] = classes
    if isinstance(source, Cohort):
        with use_execution_context():
            study = check_cohort(source, positive, negative, output, settings)
            return fit_model(study, new_template=new_template)
    overrides = build_overrides(positive, negative, output, settings)
    config = parse_study(source, "fit", overrides, local=local)
    if config.cluster:
        return load(run_study(config, "fit", new_template=new_template, wait=True).path)
    return fit_study(config, new_template=new_template)
