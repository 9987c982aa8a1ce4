"""The choice of device."""

import functools
import logging

import torch

from torchfos.base.errors import InputError

logger = logging.getLogger(__name__)


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device `name`: `cpu`, `cuda`, `cuda:1`, or `auto` for CUDA if available."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    unknown_device_error = InputError(f"device: '{name}' is not one of auto, cpu, cuda or cuda:N")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise unknown_device_error from None
    if device.type not in ("cpu", "cuda"):
        raise unknown_device_error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device: '{name}' was requested, but PyTorch sees {torch.cuda.device_count()} GPUs"
        )
    return device


def choose_working_device(name: str | torch.device = "auto") -> torch.device:
    """Return `choose_device(name)` for statistics; `auto` takes a GPU only if it computes."""
    device = choose_device(name)
    is_rejected = name == "auto" and device.type == "cuda" and not _can_solve_on(device)
    return torch.device("cpu") if is_rejected else device


@functools.cache
def _can_solve_on(device: torch.device) -> bool:
    matrix = torch.eye(8, dtype=torch.float64) + 1
    try:
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(matrix.to(device)))
        torch.testing.assert_close(inverse.cpu(), matrix.inverse())
    except (RuntimeError, AssertionError) as error:
        logger.warning("statistics run on the CPU, as %s failed its self-check: %s", device, error)
        return False
    return True


def list_devices(name: str) -> list[torch.device]:
    """Return the devices that `name` denotes: `auto` and `cuda` mean every visible GPU."""
    device = choose_device(name)
    if device.type == "cuda" and device.index is None:
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device]
