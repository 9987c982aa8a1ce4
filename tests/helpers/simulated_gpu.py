"""CUDA's device rules, enforced on the CPU.

A tensor is on the simulated GPU if its storage is marked, so views share their device. Backward
passes and the bodies of custom operators are not checked, nor is any GPU kernel.
"""

import sys
import traceback
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from torchfos.base import devices
from torchfos.kernels import autograd
from torchfos.kernels.backends.registry import load_backend
from torchfos.kernels.backends.selection import find_failure, select_backend

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
PROPERTIES = {"device": GPU, "is_cuda": True, "is_cpu": False}
HOST_ONLY = {"numpy", "__array__", "__reduce_ex__"}
ACCEPT_MIXED_DEVICES = {"copy_", "expand_as", "view_as", "reshape_as", "backward", "grad", "data"}
PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "einsum", "tensordot"}


def get_owner(tensor):
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else tensor


def is_on_gpu(tensor):
    return getattr(get_owner(tensor), "is_simulated", False)


def list_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def is_cuda_device(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class SimulatedGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.is_simulated = is_cuda_device(device)
        return generator


class DeviceRules(TorchFunctionMode):
    """Collects violations instead of raising them, as a fallback could catch an exception."""

    def __init__(self):
        self.violations = set()

    def require(self, condition, message):
        if not condition:
            frames = [f for f in traceback.extract_stack() if "site-packages" not in f.filename]
            lines = [f"{f.filename}:{f.lineno}" for f in frames if f.filename != __file__]
            self.violations.add(f"{message}: {' > '.join(lines[-4:])}")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        name = function.__self__.__name__ if name in ("__get__", "__set__") else name
        on_gpu = list(map(is_on_gpu, tensors := list_tensors((args, kwargs))))
        if name in PROPERTIES and any(on_gpu):
            return PROPERTIES[name]
        if name in ("device", "_parse_to", "broadcast_tensors"):
            return function(*args, **kwargs)
        is_gpu, device = any(on_gpu), kwargs.get("device")
        if name in ("to", "cuda", "cpu", "type_as"):
            named = (value for value in args[1:] if isinstance(value, str | torch.device))
            device = {"cuda": GPU, "cpu": CPU}.get(name) or device or next(named, None)
            is_gpu, args = on_gpu[-1], [CPU if is_cuda_device(value) else value for value in args]
            function = torch.Tensor.cpu if name == "cuda" else function
        elif name in ("__getitem__", "__setitem__"):
            is_gpu, indices = on_gpu[0], list_tensors(args[1])
            self.require(is_gpu or not any(i.ndim and is_on_gpu(i) for i in indices), "GPU index")
            values = [value for value in list_tensors(args[2:]) if value.ndim]
            self.require(all(is_on_gpu(v) == is_gpu for v in values), "value on another device")
        elif name in ACCEPT_MIXED_DEVICES or name.startswith("new_"):
            is_gpu = on_gpu[0]
        elif is_gpu:
            accepts_scalars = name not in ("stack", "cat")
            is_mixed = any((t.ndim or not accepts_scalars) and not is_on_gpu(t) for t in tensors)
            is_in_place = name.endswith("_") and not name.endswith("__")
            self.require(not is_mixed and (on_gpu[0] or not is_in_place), f"{name} mixes devices")
            self.require(name not in HOST_ONLY or kwargs.get("force"), f"{name} of a GPU tensor")
            self.require(name not in PRODUCTS or tensors[-1].is_floating_point(), "integer product")
        if device is not None:
            is_gpu = is_cuda_device(device)
            kwargs = kwargs | {"device": CPU} if "device" in kwargs else kwargs
        if generator := kwargs.get("generator"):
            self.require(getattr(generator, "is_simulated", False) == is_gpu, "generator's device")
        result = function(*args, **kwargs)
        is_transfer = device is not None or name in ("to", "type_as")
        if is_transfer and isinstance(result, torch.Tensor) and is_on_gpu(result) != is_gpu:
            result = result.clone()
        for tensor in list_tensors(result) if is_gpu else ():
            get_owner(tensor).is_simulated = True
        return result


def build_backend(name, rules):
    """Return a back end that takes its terms on the CPU and all else on one device."""

    def compute_on_cpu(method, terms, tensors, **options):
        device = GPU if name == "triton" else tensors[0].device
        rules.require(terms.is_cpu and all(t.device == device for t in tensors), f"{name}'s inputs")
        return method(terms, *(tensor.cpu() for tensor in tensors), **options).to(device)

    numba = load_backend("numba")
    return SimpleNamespace(
        name=name,
        sum_pairs=lambda formula, terms, *rows: compute_on_cpu(
            lambda *inputs: numba.sum_pairs(formula, *inputs), terms, rows
        ),
        apply_kernel=lambda terms, *tensors, half: compute_on_cpu(
            numba.apply_kernel, terms, tensors, half=half
        ),
    )


@contextmanager
def simulate_gpu():
    """Make one GPU available, and fail at the end if any operation broke a rule."""
    rules, thread_count = DeviceRules(), torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "Generator", SimulatedGenerator)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch.cuda, "get_device_name", lambda *_: "simulated")
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (2**33, 2**33))
        patch.setattr(devices, "_can_solve_on", devices._can_solve_on.__wrapped__)  # Uncached.
        patch.setattr(autograd, "select_backend", lambda *_: select_backend("numba", CPU))
        for name in ("triton", "keops"):
            classes = {f"{name.title()}Backend": lambda name=name: build_backend(name, rules)}
            module = SimpleNamespace(**classes)
            patch.setitem(sys.modules, f"torchfos.kernels.backends.{name}_backend", module)
        torch.set_num_threads(1)  # A mode applies to its own thread alone.
        load_backend.cache_clear(), find_failure.cache_clear()
        try:
            with rules:
                yield
        finally:
            load_backend.cache_clear(), find_failure.cache_clear()
            torch.set_num_threads(thread_count)
            assert not rules.violations, "\n".join(sorted(rules.violations))
