"""Users' arrays as tensors."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from torchfos.base.errors import InputError

type Array = torch.Tensor | ArrayLike


def as_tensor(values: Array) -> torch.Tensor:
    """Convert `values` to a tensor, sharing their memory where possible."""
    if isinstance(values, torch.Tensor):
        return values
    try:
        array = np.asarray(values)
        # torch takes neither big-endian, nor read-only, nor reversed arrays.
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    except TypeError, ValueError:
        raise InputError(
            f"expected a rectangular array of numbers, not this {type(values).__name__}"
        ) from None


def as_floats(values: Array) -> torch.Tensor:
    """Convert like `as_tensor`; float32 is kept, and every other type becomes float64."""
    tensor = as_tensor(values)
    return tensor if tensor.dtype == torch.float32 else tensor.double()


def as_model_floats(values: Array) -> torch.Tensor:
    """Convert like `as_floats`, but half precision, as from autocast, to float32."""
    tensor = as_tensor(values)
    if tensor.is_complex():
        raise InputError("expected real numbers, not complex ones")
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else as_floats(tensor)


def compute_batch_shape(*tensors: torch.Tensor) -> torch.Size:
    """Broadcast all but the last two dimensions. `torch.broadcast_shapes` would import sympy."""
    try:
        return torch.broadcast_tensors(*[tensor[..., 0, 0] for tensor in tensors])[0].shape
    except RuntimeError:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
        raise InputError(f"the arguments have unequal batch sizes: shapes {shapes}") from None


def parse_points(**arrays: Array) -> list[torch.Tensor]:
    """Convert the named (..., m, 3) arguments to float tensors of one dtype; batches broadcast."""
    tensors = []
    for name, values in arrays.items():
        try:
            tensors.append(tensor := as_model_floats(values))
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        if tensor.ndim < 2 or tensor.shape[-1] != 3 or not tensor.numel():
            raise InputError(
                f"{name} must have shape (m, 3) or (b, m, 3), not {tuple(tensor.shape)}"
            )
    compute_batch_shape(*tensors)
    has_float64 = any(tensor.dtype == torch.float64 for tensor in tensors)
    return [tensor.double() if has_float64 else tensor for tensor in tensors]
