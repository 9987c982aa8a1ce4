"""Against dense KeOps with autograd through the Hamiltonian, the usual way to write LDDMM.

    python benchmarks/dense_baseline.py register   # 2,562 vertices, one Gaussian, equal residuals
    python benchmarks/dense_baseline.py gradient --device cuda   # the cortex, equal steps

The baseline's compilation is left out, like ours.
"""

import argparse
import time
from contextlib import suppress
from functools import partial

import torch
from cortex_data import load_cortex_pair
from scipy.spatial import ConvexHull
from timing import compute_rms, time_call

from torchfos import GaussianKernel, Surface, register, shoot
from torchfos.base.devices import choose_device
from torchfos.kernels.backends.keops_cache import capture_compiler_output
from torchfos.kernels.gaussian import PAPER_WIDTHS

with capture_compiler_output():
    from pykeops.torch import LazyTensor

STEPS = 5


def compute_energy(q, p, widths):
    squared = LazyTensor(q[:, None]).sqdist(LazyTensor(q[None]))
    rates = LazyTensor(q.new_tensor([-1 / width**2 for width in widths]))
    kernel = (squared * rates).exp().sum(-1)
    return (p * (kernel * LazyTensor(p[None])).sum(1)).sum()


def shoot_dense(q, p, widths, steps):
    def compute_derivatives(q, p):
        by_q, by_p = torch.autograd.grad(
            compute_energy(q, p, widths) / 2, (q, p), create_graph=True
        )
        return by_p / steps, -by_q / steps

    q = q.detach().requires_grad_()
    for _ in range(steps):
        dq, dp = compute_derivatives(q, p)
        eq, ep = compute_derivatives(q + 2 * dq / 3, p + 2 * dp / 3)
        q, p = q + (dq + 3 * eq) / 4, p + (dp + 3 * ep) / 4
    return q


def compute_gradient(shooter, template, target, momenta):
    momenta = momenta.detach().requires_grad_()
    return torch.autograd.grad((shooter(template, momenta) - target).square().sum(), momenta)[0]


def warm_up(widths, device):
    points = torch.rand(9, 3, device=device)
    with capture_compiler_output():
        compute_gradient(lambda q, p: shoot_dense(q, p, widths, 1), points, points, points / 100)
    compute_gradient(lambda q, p: shoot(q, p, GaussianKernel(widths)), points, points, points / 100)


def compare_gradients(device, vertices):
    template, target = (mesh.vertices[:vertices].to(device) for mesh in load_cortex_pair())
    warm_up(PAPER_WIDTHS, device)
    kernel, momenta = GaussianKernel(PAPER_WIDTHS), (target - template) / 200

    def time_best_run(shooter):
        trials = [
            time_call(lambda: compute_gradient(shooter, template, target, momenta))
            for _ in range(3 if template.is_cuda else 1)
        ]
        return trials[0][0], min(seconds for _, seconds in trials)

    expected, slow = time_best_run(lambda q, p: shoot_dense(q, p, PAPER_WIDTHS, STEPS))
    for backend in ("triton", "keops") if template.is_cuda else ("numba",):
        actual, fast = time_best_run(partial(shoot, kernel=kernel, steps=STEPS, backend=backend))
        print(
            f"{backend}, {len(template):,} vertices: {fast:.3f} s against {slow:.2f} s, "
            f"{slow / fast:.0f} times faster; the gradients differ by "
            f"{(actual - expected).norm() / expected.norm():.0e}"
        )


def build_coarse_hemisphere():
    """2,562 evenly spread vertices of the left hemisphere, on the template and the subject."""
    template, target = (mesh.vertices[:32492] for mesh in load_cortex_pair())
    indices, distances = [0], torch.full((len(template),), torch.inf)
    while len(indices) < 2562:
        distances = distances.minimum((template - template[indices[-1]]).norm(dim=1))
        indices.append(int(distances.argmax()))
    centered = template[indices] - template.mean(0)
    faces = ConvexHull(torch.nn.functional.normalize(centered)).simplices  # For `Surface` alone.
    return Surface(template[indices], faces), Surface(target[indices], faces)


def compare_registrations(device, timeout):
    widths, (template, target) = (8.0,), build_coarse_hemisphere()
    warm_up(widths, device)
    kernel = GaussianKernel(widths)
    register(target, template, kernel, max_iterations=3, device=str(device))  # Loads libraries.
    result, fast = time_call(
        lambda: register(template, target, kernel, tolerance=1, device=str(device))
    )
    goal = result.quality.distance
    print(
        f"torchfos: {compute_rms(template.vertices - target.vertices):.2f} to {goal:.2f} mm, "
        f"{fast:.2f} s"
    )

    start, end = template.vertices.to(device), target.vertices.to(device)
    momenta = torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.LBFGS([momenta], max_iter=10**4, line_search_fn="strong_wolfe")
    start_time, residuals = time.perf_counter(), []

    def closure():
        optimizer.zero_grad()
        offsets = shoot_dense(start, momenta, widths, STEPS) - end
        residuals.append(compute_rms(offsets.detach()))
        if residuals[-1] <= goal or time.perf_counter() - start_time > timeout:
            raise StopIteration
        loss = offsets.square().sum() + 0.1 * compute_energy(start, momenta, widths)
        loss.backward()
        return loss

    with suppress(StopIteration):
        optimizer.step(closure)
    slow, bound = time.perf_counter() - start_time, "" if min(residuals) <= goal else "more than "
    print(
        f"dense KeOps: {min(residuals):.2f} mm after {len(residuals)} gradients, {slow:.1f} s; "
        f"torchfos is {bound}{slow / fast:.0f} times faster"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["register", "gradient"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--vertices", type=int, help="for the gradient; by default, all")
    parser.add_argument("--timeout", type=float, default=600, help="the baseline's seconds")
    options = parser.parse_args()
    if options.job == "register":
        compare_registrations(choose_device(options.device), options.timeout)
    else:
        compare_gradients(choose_device(options.device), options.vertices)


if __name__ == "__main__":
    main()
