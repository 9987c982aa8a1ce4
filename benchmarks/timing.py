"""Clocks, memory and the machine's arithmetic peak, for the registration benchmarks."""

import resource
import time

import numpy as np
import torch
from scipy.spatial import KDTree


def time_call(function):
    """The result of `work()` and its seconds, with any GPU work finished."""
    start = time.perf_counter()
    result = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def format_peak_memory(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.max_memory_allocated(device) / 1e9:.2f} GB on the GPU"
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"


def measure_peak_flops(device: torch.device) -> float:
    """Float32 operations a second in a large matrix product, by the faster library."""
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.rand(size, size, device=device)
    products = [lambda: matrix @ matrix]
    if device.type == "cpu":
        products.append(lambda: matrix.numpy() @ matrix.numpy())
    return 2 * size**3 / min(time_call(product)[1] for product in products for _ in range(3))


def count_pairs_within(points: torch.Tensor, radius: float) -> float:
    """About how many unordered pairs of points are closer than `radius`."""
    points = points.numpy(force=True)
    sample = points[:: max(1, len(points) // 500)]
    near = KDTree(points).query_ball_point(sample, radius, return_length=True)
    return float(np.mean(near)) * len(points) / 2


def compute_rms(offsets: torch.Tensor) -> float:
    return float(offsets.square().sum(-1).mean().sqrt())
