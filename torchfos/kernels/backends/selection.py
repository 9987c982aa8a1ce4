"""Resolve the `device` and `backend` settings to a back end that passes its self-check."""

import functools
from dataclasses import dataclass

import torch

from torchfos.base.devices import choose_device
from torchfos.base.errors import InputError
from torchfos.kernels.backends.registry import BACKENDS, Backend, load_backend
from torchfos.kernels.backends.self_check import MAX_RELATIVE_ERROR, measure_errors

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class BackendSelection:
    """A working back end, its device, and why each preferred one was rejected."""

    name: str
    device: torch.device
    requested_name: str = "auto"
    fallback_reasons: tuple[str, ...] = ()

    @property
    def backend(self) -> Backend:
        return load_backend(self.name)


def select_backend(name: str = "auto", device: str | torch.device = "auto") -> BackendSelection:
    """Return the fastest back end that the settings allow and that passes its self-check.

    `auto` falls back to the next back end and, if `device` is `auto` too, last to the CPU. An
    explicit choice that fails raises an `InputError` with the cause.
    """
    reasons: list[str] = []
    for candidate, candidate_device in list_candidates(name, device):
        # The CPU default is the last resort, and the test suite checks it on every platform.
        is_last_resort = BACKENDS[candidate].default_for == ("cpu",)
        if is_last_resort or not (failure := find_failure(candidate, candidate_device)):
            return BackendSelection(candidate, candidate_device, name, tuple(reasons))
        reasons.append(f"{candidate} on {candidate_device}: {failure}")
    raise InputError(
        *(f"backend: {reason}" for reason in reasons),
        "set `backend: auto` and `device: auto` to fall back to a back end that works",
    )


def list_candidates(name: str, device: str | torch.device) -> list[tuple[str, torch.device]]:
    """Return the back ends and devices that the settings allow, fastest first."""
    if name != "auto" and name not in BACKENDS:
        raise InputError(f"backend: '{name}' is not one of auto, {', '.join(BACKENDS)}")
    devices = [choose_device(device)]
    if device == "auto" and devices != [_CPU]:
        devices.append(_CPU)
    if name == "auto":
        return [
            (candidate, candidate_device)
            for candidate_device in devices
            for candidate, spec in BACKENDS.items()
            if candidate_device.type in spec.default_for
        ]
    if supported := [each for each in devices if each.type in BACKENDS[name].device_types]:
        return [(name, supported[0])]
    raise InputError(
        f"backend: {name} runs on {' or '.join(BACKENDS[name].device_types)}, not on "
        f"{devices[0]}; change `device` or set `backend: auto`"
    )


@functools.cache
def find_failure(name: str, device: torch.device) -> str:
    """Run the self-check once per process; return why it failed, or an empty string."""
    try:
        errors = measure_errors(load_backend(name), device)
    except InputError as error:
        return str(error).removeprefix("backend: ")
    except Exception as error:  # Drivers and compilers raise errors of any type.
        return f"{type(error).__name__}: {error}"
    return "; ".join(
        f"its {operation} differs from the CPU reference by {error:.0e}"
        for operation, error in errors.items()
        if not error <= MAX_RELATIVE_ERROR
    )
