import pytest
import torch

from torchfos.base.devices import choose_working_device


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU works")
def test_auto_rejects_visible_gpu_that_cannot_compute(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert choose_working_device("auto").type == "cpu"
    assert "cuda failed its self-check" in caplog.text
    assert choose_working_device("cuda").type == "cuda"
