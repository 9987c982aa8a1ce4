import pytest
import torch
from helpers.cli import run_cli

from torchfos.kernels.backends.registry import EXACT_CUTOFF
from torchfos.kernels.backends.selection import find_failure

pytestmark = pytest.mark.compiles_keops


def test_doctor_checks_each_backend(capsys):
    assert run_cli("doctor") == 0
    output = capsys.readouterr().out
    assert "keops on the CPU: ok" in output
    assert "numba on the CPU (the default): ok" in output


def test_doctor_reports_wrong_sums(capsys, monkeypatch, request):
    monkeypatch.setitem(EXACT_CUTOFF, torch.float32, 0.9)
    find_failure.cache_clear()
    request.addfinalizer(find_failure.cache_clear)
    assert run_cli("doctor") == 1
    assert "FAILED: its sum differs from the CPU reference" in capsys.readouterr().out
