import os
from pathlib import Path

# Tests that use several threads share the cores with other workers, so idle threads must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from helpers.figures import reduce_figure_cost

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton then runs its kernels in NumPy.
    os.environ.setdefault("CXX", str(Path(__file__).parent / "helpers" / "keops_compiler.sh"))

FULL_RESOLUTION_PATHS = ("tests/report/", "tests/test_manual.py")
SLOWEST_GROUPS = ("tests/test_manual.py", "keops", "tests/execution")


def pytest_addoption(parser):
    parser.addoption(
        "--simulate-gpu", action="store_true", help="run test_gpu.py under CUDA's device rules"
    )


def choose_group(item):
    """Return the name of the tests that share `item`'s worker, and so its caches and fixtures."""
    # Each process compiles KeOps' formulas for itself, in about 10 s each.
    if "keops" in item.name or item.get_closest_marker("compiles_keops"):
        return "keops"
    path = item.nodeid.partition("::")[0]
    return "tests/execution" if path.startswith("tests/execution/") else path


def pytest_collection_modifyitems(config, items):
    """Under `--dist loadgroup`, group the tests, and start the slowest groups first."""
    if not getattr(config.option, "loadgroup", False):
        return
    ranks = {group: rank for rank, group in enumerate(SLOWEST_GROUPS)}
    items.sort(key=lambda item: ranks.get(choose_group(item), len(ranks)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(choose_group(item)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Reduce the cost of figures outside `FULL_RESOLUTION_PATHS`, also in fixtures of any scope."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.nodeid.startswith(FULL_RESOLUTION_PATHS):
            reduce_figure_cost(patch)
        return (yield)


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real data beside the checkout; tests that need it skip without it."""
    data_directory = Path(__file__).parents[2] / "shared" / "data"
    if not data_directory.is_dir():
        pytest.skip("../shared/data is absent")
    return data_directory
