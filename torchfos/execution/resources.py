"""The number of cores that a process may use, and the context that enforces it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import joblib
import torch
from threadpoolctl import threadpool_limits

from torchfos.base.progress_display import show_progress

# Slurm, Grid Engine, PBS and LSF export their allocation, but do not always enforce it.
_CPU_COUNT_VARIABLES = (
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPUS_ON_NODE",
    "NSLOTS",
    "NCPUS",
    "LSB_DJOB_NUMPROC",
)


def get_core_limit() -> int:
    """Return the minimum of PyTorch's thread count, the affinity, the quota and the allocation."""
    values = [os.environ.get(name, "") for name in _CPU_COUNT_VARIABLES]
    allocations = [int(value) for value in values if value.isdecimal()]
    return max(1, min(torch.get_num_threads(), joblib.cpu_count(), *allocations))


@contextmanager
def use_execution_context() -> Iterator[None]:
    """Show progress, and limit PyTorch, the BLAS and `parallel_map` to `get_core_limit()`."""
    previous_count, core_limit = torch.get_num_threads(), get_core_limit()
    torch.set_num_threads(core_limit)
    try:
        with show_progress(), threadpool_limits(core_limit, "blas"):
            yield
    finally:
        torch.set_num_threads(previous_count)
