"""The `register` command."""

import pandas as pd

from torchfos.base.errors import InputError
from torchfos.config.study import StudyConfig
from torchfos.execution.resources import use_execution_context
from torchfos.io.tables.table import write_table
from torchfos.store.layout import REGISTRATION_TABLE_FILE
from torchfos.workflows.check import check_study
from torchfos.workflows.prepare import (
    handle_registration_failures,
    open_run,
    register_planned_subjects,
)


def register_study(config: StudyConfig, *, new_template: bool = False) -> pd.DataFrame:
    """Register and store all subjects of a study on this machine; return `registration.csv`."""
    with use_execution_context(), open_run(study := check_study(config, "register")) as run:
        registered = register_planned_subjects(study, run, new_template=new_template)
        if not (run and registered.shapes):
            raise InputError("to register, a study needs `output` and surfaces")
        with run.commit_results("register") as staging_directory:
            write_table(staging_directory / REGISTRATION_TABLE_FILE, registered.shapes.table)
    handle_registration_failures(registered, config.settings)
    return registered.shapes.table
