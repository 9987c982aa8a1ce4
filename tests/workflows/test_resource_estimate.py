import numpy as np
import pytest
from helpers.meshes import sphere

import torchfos
from torchfos.config.settings import Settings
from torchfos.workflows import resource_estimate


def test_time_follows_machine_speed_and_measured_run(monkeypatch):
    """150 hearts of about 1,300 vertices took 500 CPU-seconds where the probe took 0.8 ms."""
    cohort = torchfos.Cohort(surfaces=[sphere(1300, 30), sphere(1310, 30)])
    monkeypatch.setattr(type(cohort), "__len__", lambda _: 150)
    monkeypatch.setattr(resource_estimate, "get_core_limit", lambda: 1)
    for probe_seconds, expected in ((8e-4, 500), (2e-4, 125)):
        monkeypatch.setattr(resource_estimate, "_time_probe", lambda x=probe_seconds: x)
        estimate = resource_estimate.estimate_resources(cohort, Settings())
        assert estimate.seconds == pytest.approx(expected, rel=0.3)


def test_visits_count_as_people_with_a_mean_and_a_slope(monkeypatch):
    monkeypatch.setattr(resource_estimate, "_time_probe", lambda: 8e-4)
    template = sphere(50, 30)
    values = np.random.default_rng(0).normal(size=(40, len(template.vertices)))
    visits = torchfos.Cohort(
        template=template, maps={"a": values}, ids=np.arange(40) // 4, time=np.arange(40) % 4
    )
    people = torchfos.Cohort(template=template, maps={"a": values[:10], "b": values[10:20]})
    first, second = (resource_estimate.estimate_resources(x, Settings()) for x in (visits, people))
    assert first.seconds == pytest.approx(second.seconds, rel=1e-12)
    assert first.memory_bytes - second.memory_bytes == 10 * values.size  # The scans are kept too.


def test_estimate_uses_the_allocated_cores(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    cohort = torchfos.Cohort(surfaces=[sphere(50, 30)])
    assert "on 1 CPU core," in str(resource_estimate.estimate_resources(cohort, Settings()))
