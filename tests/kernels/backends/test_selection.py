"""The choice of back end on a simulated GPU whose back ends can be broken."""

import json

import pytest
import torch
from helpers.studies import FAST_VALIDATION, make_cohort_arrays

import torchfos
from torchfos.kernels.backends import selection
from torchfos.kernels.backends.registry import load_backend
from torchfos.kernels.backends.self_check import measure_errors

CPU, GPU = torch.device("cpu"), torch.device("cuda")


class FaultyBackend:
    """The numba back end under another name, with one optional fault."""

    def __init__(self, name, fault=None):
        self.name, self.fault = name, fault

    def sum_pairs(self, formula, terms, *rows):
        if self.fault == "crash":
            raise RuntimeError("no kernel image")
        result = load_backend("numba").sum_pairs(formula, terms, *rows)
        if self.fault == "nan":
            result[-1, -1, -1] = torch.nan
        return result * (1.01 if self.fault == ("adjoint" if len(rows) == 2 else "sum") else 1)

    def apply_kernel(self, terms, points, values, *, half):
        result = load_backend("numba").apply_kernel(terms, points, values, half=half)
        return result * (1.01 if self.fault == "product" else 1)


@pytest.fixture
def faults(monkeypatch):
    """Simulate a GPU; the returned dict maps a back end's name to its fault."""
    faults = {}

    def load_faulty_backend(name):
        return load_backend(name) if name == "numba" else FaultyBackend(name, faults.get(name))

    monkeypatch.setattr(selection, "load_backend", load_faulty_backend)
    monkeypatch.setattr(selection, "choose_device", lambda name: CPU if str(name) == "cpu" else GPU)
    monkeypatch.setattr(
        selection, "measure_errors", lambda backend, _: measure_errors(backend, CPU)
    )
    selection.find_failure.cache_clear()
    yield faults
    selection.find_failure.cache_clear()


def test_auto_prefers_triton(faults):
    result = selection.select_backend()
    assert (result.name, result.device, result.fallback_reasons) == ("triton", GPU, ())


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("sum", "its sum differs"),
        ("adjoint", "its adjoint differs"),
        ("product", "its product differs"),
        ("nan", "by nan"),
        ("crash", "RuntimeError: no kernel image"),
    ],
)
def test_auto_skips_faulty_backend(faults, fault, expected):
    faults["triton"] = fault
    result = selection.select_backend()
    assert (result.name, result.device) == ("keops", GPU)
    (reason,) = result.fallback_reasons
    assert expected in reason


@pytest.mark.parametrize("settings", [{"name": "triton"}, {"device": "cuda"}])
def test_explicit_choice_fails_with_cause(faults, settings):
    faults.update(triton="crash", keops="sum")
    with pytest.raises(torchfos.InputError, match="triton on cuda: RuntimeError: no kernel image"):
        selection.select_backend(**settings)


def test_numba_selects_cpu_unless_device_is_explicit(faults):
    assert selection.select_backend("numba").device == CPU
    with pytest.raises(torchfos.InputError, match="numba runs on cpu, not on cuda"):
        selection.select_backend("numba", "cuda")


def test_fit_records_fallback_to_cpu(faults, tmp_path):
    faults.update(triton="crash", keops="adjoint")
    cohort = torchfos.Cohort(**make_cohort_arrays())
    torchfos.fit(cohort, positive="AD", validation=FAST_VALIDATION, output=tmp_path)
    environment = json.loads((tmp_path / "environment.json").read_text())
    assert (environment["backend"], environment["device"]) == ("numba", "cpu")
    assert environment["fallback_reasons"] == [
        "triton on cuda: RuntimeError: no kernel image",
        "keops on cuda: its adjoint differs from the CPU reference by 1e-02",
    ]
