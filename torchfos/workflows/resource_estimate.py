"""A rough estimate of a fit's time, memory and disk space, from the cohort's dimensions."""

import timeit
from dataclasses import dataclass

from torchfos.base.formatting import format_count
from torchfos.cohort.cohort import Cohort
from torchfos.cohort.people import People
from torchfos.config.settings import Settings
from torchfos.execution.resources import get_core_limit
from torchfos.mesh.sampling import MAX_SAMPLE_COUNT

# Seconds on one core of the slow machine of docs/performance.md, where the probe takes this long.
_PROBE_SECONDS = 8e-4
_STARTUP_SECONDS = 20.0
# Per registration: a constant, per vertex and per pair of vertices, as the default kernel covers a
# fixed fraction of a large mesh.
_LANDMARK_SECONDS, _SURFACE_SECONDS = (0.05, 1.5e-4, 1.1e-8), (0.35, 1.2e-3, 2e-7)
_MAX_TEMPLATE_REGISTRATIONS = 70
_BLOCK_SECONDS_PER_VERTEX = 7e-6  # Per subject: the Gram matrices and tests of one block.
_FOLD_SECONDS_PER_SUBJECT_PAIR, _TUNING_SECONDS_PER_SUBJECT_CUBED = 1.8e-5, 7e-9

_BASE_MEMORY_BYTES = 8e8
_MEMORY_BYTES_PER_VERTEX, _MEMORY_BYTES_PER_SUBJECT_PAIR = 1e4, 100
_MEMORY_BYTES_PER_VALUE = 10  # A value is a subject's coordinate, momentum or map at a vertex.
_MAX_VALUE_MEMORY_BYTES = 4e9  # Larger arrays are memory-mapped.
_BASE_DISK_BYTES = 1e7
_RESULT_BYTES_PER_VERTEX, _REGISTRATION_BYTES_PER_VERTEX = 600, 16
_SAMPLE_BYTES_PER_VERTEX = 40  # In a registration, and at lower resolution in the result.


@dataclass(frozen=True)
class ResourceEstimate:
    """The wall time on `core_count` cores, the peak memory and the size of the run directory."""

    seconds: float
    core_count: int
    memory_bytes: float
    disk_bytes: float

    def __str__(self) -> str:
        units = (("days", 86400), ("h", 3600), ("min", 60))
        unit, unit_seconds = next((pair for pair in units if self.seconds >= 2 * pair[1]), ("s", 1))
        cores = format_count(self.core_count, "CPU core")
        return (
            f"time {self.seconds / unit_seconds:.0f} {unit} on {cores}, "
            f"memory {_format_bytes(self.memory_bytes)}, disk {_format_bytes(self.disk_bytes)}"
        )


def estimate_resources(cohort: Cohort, settings: Settings) -> ResourceEstimate:
    """Estimate what a first fit of `cohort` needs on this machine's CPU."""
    scan_count, vertex_count = len(cohort), sum(cohort.parts.values())
    round_count = settings.registration.template_rounds
    registration_count = cohort.has_shape * scan_count * (1 + (round_count or 0))
    if cohort.surfaces and not cohort.template and round_count is None:
        registration_count += min(3 * scan_count, _MAX_TEMPLATE_REGISTRATIONS)
    has_correspondence = settings.registration.data_term in ("auto", "landmarks")
    factors = _LANDMARK_SECONDS if has_correspondence and not cohort.surfaces else _SURFACE_SECONDS
    subject_count, block_count = scan_count, cohort.has_shape + len(cohort.maps)
    row_count = scan_count  # Rows of values: the scans, and each person's mean and slope.
    if cohort.time is not None:
        subject_count, block_count = len(People.from_scans(cohort.metadata)), 2 * block_count
        row_count += 2 * subject_count
    validation = settings.build_validation_options()
    fold_count = validation.fold_count * validation.get_repeat_count(subject_count)
    core_count = get_core_limit()
    core_seconds = (
        registration_count * sum(x * vertex_count**power for power, x in enumerate(factors))
        + subject_count * vertex_count * block_count * _BLOCK_SECONDS_PER_VERTEX
        + subject_count**2 * fold_count * _FOLD_SECONDS_PER_SUBJECT_PAIR
        + subject_count**3 * _TUNING_SECONDS_PER_SUBJECT_CUBED
    )
    value_count = row_count * vertex_count * (6 * cohort.has_shape + len(cohort.maps))
    stored_bytes_per_vertex = cohort.has_shape * scan_count * _REGISTRATION_BYTES_PER_VERTEX
    sample_count = cohort.has_shape * scan_count * min(vertex_count, MAX_SAMPLE_COUNT)
    return ResourceEstimate(
        (_STARTUP_SECONDS + core_seconds / core_count) * _time_probe() / _PROBE_SECONDS,
        core_count,
        _BASE_MEMORY_BYTES
        + min(value_count * _MEMORY_BYTES_PER_VALUE, _MAX_VALUE_MEMORY_BYTES)
        + vertex_count * _MEMORY_BYTES_PER_VERTEX
        + subject_count**2 * _MEMORY_BYTES_PER_SUBJECT_PAIR,
        _BASE_DISK_BYTES
        + vertex_count * (_RESULT_BYTES_PER_VERTEX + stored_bytes_per_vertex)
        + sample_count * _SAMPLE_BYTES_PER_VERTEX,
    )


def _time_probe() -> float:
    """Return the seconds of a loop so short that some repeat runs without interruption."""
    return min(timeit.repeat(lambda: sum(x * x for x in range(10_000)), number=1, repeat=20))


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.0f} MB"
