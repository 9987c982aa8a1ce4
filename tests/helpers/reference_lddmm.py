"""Dense references for the kernel sums, from the definitions and autograd alone."""

import torch


def build_kernel_matrix(x, y, widths):
    squared = (x[:, None] - y[None]).square().sum(-1)
    return sum(torch.exp(-squared / width**2) for width in widths)


def compute_hamiltonian(q, p, widths):
    return (build_kernel_matrix(q, q, widths) * (p @ p.T)).sum() / 2


def compute_derivatives(q, p, widths):
    position_gradient, momentum_gradient = torch.func.grad(compute_hamiltonian, (0, 1))(
        q, p, widths
    )
    return momentum_gradient, -position_gradient


def shoot(q, p, widths, steps):
    """Integrate by Ralston's method."""
    for _ in range(steps):
        dq, dp = compute_derivatives(q, p, widths)
        eq, ep = compute_derivatives(q + dq * 2 / 3 / steps, p + dp * 2 / 3 / steps, widths)
        q, p = q + (dq + 3 * eq) / 4 / steps, p + (dp + 3 * ep) / 4 / steps
    return q


def compute_relative_error(actual, expected):
    return float((actual.detach() - expected.detach()).norm() / expected.detach().norm())
