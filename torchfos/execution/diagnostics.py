"""Checks of this machine: versions, devices, each back end's self-check, and Slurm."""

import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version

import torch

from torchfos.base.devices import list_devices
from torchfos.execution.resources import get_core_limit
from torchfos.kernels.backends.registry import BACKENDS
from torchfos.kernels.backends.selection import find_failure, select_backend


@dataclass(frozen=True)
class Diagnostic:
    """One line of output; `is_fatal` if a study with the default settings would fail."""

    text: str
    is_fatal: bool = False


def run_diagnostics() -> Iterator[Diagnostic]:
    """Yield the result of each check as it completes."""
    packages = ("torchfos", "torch", "numba", "pykeops")
    yield Diagnostic(", ".join(f"{package} {version(package)}" for package in packages))
    yield Diagnostic(f"Python {platform.python_version()}; {get_core_limit()} cores may be used")
    gpus = [device for device in list_devices("auto") if device.type == "cuda"]
    if not gpus and torch.version.cuda:
        yield Diagnostic(f"GPU: PyTorch sees none; it needs a driver for CUDA {torch.version.cuda}")
    elif not gpus:
        yield Diagnostic("GPU: this PyTorch is built without CUDA")
    default = select_backend()
    for device in (torch.device("cpu"), *gpus):
        label = f"{device} ({torch.cuda.get_device_name(device)})" if device in gpus else "the CPU"
        for name, spec in BACKENDS.items():
            if device.type in spec.device_types:
                failure = find_failure(name, device)
                is_default = (name, device.type) == (default.name, default.device.type)
                suffix = " (the default)" if is_default else ""
                status = f"FAILED: {failure}" if failure else "ok"
                # An unusable GPU is fatal, although `auto` would fall back to the CPU.
                is_required = is_default or device.type != default.device.type != "cuda"
                yield Diagnostic(
                    f"{name} on {label}{suffix}: {status}", is_required and bool(failure)
                )
    missing = [name for name in ("sbatch", "srun", "squeue", "sinfo") if not shutil.which(name)]
    yield Diagnostic(f"Slurm: {', '.join(missing) + ' not on PATH' if missing else 'found'}")
