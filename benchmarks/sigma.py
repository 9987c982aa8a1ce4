"""Sigma for a cohort of cortices: `python benchmarks/sigma.py [--device cuda] [--keops]`.

One subject's momenta are real; the others are its own, rescaled by smooth random fields. With
--keops, three of them also go through KeOps, to compare the back ends at full size.
"""

import argparse

import torch
from cortex_data import load_cortex_pair
from timing import count_pairs_within, format_peak_memory, measure_peak_flops, time_call

from torchfos import GaussianKernel, register
from torchfos.base.devices import choose_device
from torchfos.kernels.backends.registry import EXACT_CUTOFF
from torchfos.kernels.backends.selection import select_backend
from torchfos.kernels.operator import KernelOperator


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=484)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--keops", action="store_true")
    options = parser.parse_args()
    device, kernel, (template, target) = (
        choose_device(options.device),
        GaussianKernel(),
        load_cortex_pair(),
    )
    real = register(template, target, kernel, device=options.device).momenta
    torch.manual_seed(0)
    momenta = torch.empty(options.subjects, *real.shape)
    for row in momenta:
        row.copy_(real * torch.sin(template.vertices @ torch.randn(3, 3) / 30))

    def build_operator(backend):
        return KernelOperator(
            template.vertices.to(device), kernel, select_backend(backend, device).backend
        )

    operator = build_operator(options.backend)
    small_gram = operator.compute_gram(momenta[:3])
    _, seconds = time_call(lambda: operator.compute_gram(momenta))
    cutoff_radius = (
        kernel.build_mixture(3).build_term_table(EXACT_CUTOFF[torch.float32])[0, -1].sqrt()
    )
    flop_count = 2 * 3 * len(momenta) * count_pairs_within(template.vertices, float(cutoff_radius))
    print(
        f"{len(momenta)} subjects: {seconds:.2f} s, peak {format_peak_memory(device)}, "
        f"{flop_count / seconds / measure_peak_flops(device):.0%} of the arithmetic peak"
    )
    others = {"float64": lambda: operator.compute_gram(momenta[:3].double())}
    if options.keops:
        others["KeOps"] = lambda: build_operator("keops").compute_gram(momenta[:3])
    for name, gram in others.items():
        print(
            f"three subjects differ from {name} by "
            f"{(small_gram - gram()).norm() / small_gram.norm():.0e}"
        )


if __name__ == "__main__":
    main()
