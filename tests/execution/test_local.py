from functools import partial

import pandas as pd
import pytest
import torch
from helpers.cli import run_cli
from helpers.studies import get_registration_mtimes, read_scores

import torchfos
from torchfos.lddmm.shape_space import ShapeSpace


def test_subject_error_is_isolated_then_retried(study_path, reference_directory, tmp_path, capsys):
    original_register, first_vertices = ShapeSpace.register, []

    def register_or_fail(space, surfaces, **options):
        first_vertices.append(surfaces[0].vertices)
        if any(torch.equal(surface.vertices, first_vertices[0]) for surface in surfaces):
            raise RuntimeError("injected failure")
        return original_register(space, surfaces, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShapeSpace, "register", register_or_fail)
        assert run_cli("fit", study_path) == 2
        assert capsys.readouterr().err.count("RuntimeError: injected failure") == 1
        model = torchfos.fit(study_path, registration={"on_failure": "exclude"})
    assert model.metrics["excluded"] == 1
    table = pd.read_csv(tmp_path / "run" / "registration.csv")
    assert table.status.value_counts().to_dict() == {"ok": 11, "error": 1}
    assert (tmp_path / "run" / "report.html").exists()
    mtimes = get_registration_mtimes(tmp_path)
    torchfos.fit(study_path)
    assert len(get_registration_mtimes(tmp_path).items() - mtimes.items()) == 1
    assert read_scores(tmp_path) == pytest.approx(read_scores(reference_directory), abs=1e-6)


def test_worker_processes_preserve_scores(study_path, reference_directory, tmp_path, monkeypatch):
    devices = [torch.device("cpu")] * 2
    monkeypatch.setattr("torchfos.execution.local.list_devices", lambda name: devices)
    monkeypatch.setattr(ShapeSpace, "register", None)  # Only the workers can register.
    torchfos.fit(study_path)
    assert read_scores(tmp_path) == pytest.approx(read_scores(reference_directory), abs=1e-6)


def test_thread_count_preserves_scores(study_path, reference_directory, tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(torch.get_num_threads() + 1)
    torchfos.fit(study_path)
    assert read_scores(tmp_path) == pytest.approx(read_scores(reference_directory), abs=1e-6)
