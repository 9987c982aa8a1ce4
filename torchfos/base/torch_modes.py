"""The modes of PyTorch that a caller may have entered."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def is_tracing() -> bool:
    """Return whether `torch.compile` or `torch.func` is active, so code cannot branch on values."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


@contextmanager
def use_default_modes() -> Iterator[None]:
    """Leave inference mode and autocast, for code that takes gradients in its own precision."""
    with (
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield
