from functools import partial

import torch

from torchfos.execution.resources import use_execution_context


def test_scheduler_allocation_limits_thread_count(monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    torch.set_num_threads(6)
    with use_execution_context():
        assert torch.get_num_threads() == 3
    assert torch.get_num_threads() == 6
