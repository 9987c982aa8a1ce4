import pytest
from helpers.slurm import run_slurm_cluster
from helpers.studies import FAST_VALIDATION, make_cohort_arrays, write_study
from helpers.subprocesses import reduce_fit_cost

import torchfos


@pytest.fixture(scope="session")
def arrays():
    return make_cohort_arrays(12, 300)


@pytest.fixture(scope="session")
def reference_directory(arrays, tmp_path_factory):
    """A directory with the study and its uninterrupted run."""
    directory = tmp_path_factory.mktemp("reference")
    with pytest.MonkeyPatch.context() as patch:
        reduce_fit_cost(patch)
        torchfos.fit(write_study(directory, arrays, validation=FAST_VALIDATION))
    return directory


@pytest.fixture
def study_path(arrays, tmp_path, monkeypatch):
    reduce_fit_cost(monkeypatch)
    return write_study(tmp_path, arrays, validation=FAST_VALIDATION)


@pytest.fixture(scope="module")
def slurm():
    with run_slurm_cluster():
        yield
