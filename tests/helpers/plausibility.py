"""Running the plausibility checks on a cohort."""

from torchfos import InputError
from torchfos.cohort.plausibility.check import check_plausibility
from torchfos.config.settings import RegistrationSettings


def find_causes(cohort, **registration):
    """Return the cause of each rejected subject, by id."""
    try:
        check_plausibility(cohort, RegistrationSettings(**registration))
    except InputError as error:
        return dict(line.removeprefix("subject ").split(": ", 1) for line in error.problems)
    return {}
