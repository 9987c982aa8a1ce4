"""Register one whole cortex: `python benchmarks/cortex.py [CASE ...] [--device cuda]`.

Each result is verified by shooting its momenta again with 20 steps. With no case, this runs the
plain benchmark, then compares the sums with dense float64 ones and with the machine's peak.
"""

import argparse
from functools import partial

import torch
from cortex_data import load_cortex_pair, split_faces
from timing import (
    compute_rms,
    count_pairs_within,
    format_peak_memory,
    measure_peak_flops,
    time_call,
)

from torchfos import GaussianKernel, Surface, register, shoot
from torchfos.base.devices import choose_device
from torchfos.base.parallel import limit_torch_threads
from torchfos.kernels.backends.registry import EXACT_CUTOFF
from torchfos.kernels.backends.selection import select_backend
from torchfos.kernels.formulas import GEODESIC, GEODESIC_ADJOINT
from torchfos.kernels.gaussian import PAPER_WIDTHS
from torchfos.kernels.tiling import compute_spatial_order
from torchfos.lddmm.options import RegistrationOptions
from torchfos.lddmm.solver import build_solver

# Additions and multiplications for an unordered pair and one Gaussian; the exponential is 17.
FLOPS = {GEODESIC: 54, GEODESIC_ADJOINT: 98}


def scale_widths(factor):
    return [width * factor for width in PAPER_WIDTHS]


def convert_to_meters():
    return *(
        Surface(mesh.vertices / 1000, mesh.faces) for mesh in load_cortex_pair()
    ), scale_widths(1e-3)


def permute_vertices():
    order = torch.randperm(64984, generator=torch.Generator().manual_seed(0))
    meshes = (
        Surface(mesh.vertices[order], order.argsort()[mesh.faces]) for mesh in load_cortex_pair()
    )
    return *meshes, PAPER_WIDTHS


def select_hemispheres(count, splits=0):
    """The first `count` hemispheres, with faces split in four and widths halved `splits` times."""
    size = 32492 * count
    meshes = [
        Surface(mesh.vertices[:size], mesh.faces[mesh.faces[:, 0] < size])
        for mesh in load_cortex_pair()
    ]
    for _ in range(splits):
        meshes = [split_faces(mesh) for mesh in meshes]
    return *meshes, scale_widths(0.5**splits)


def refine_front():
    """A hemisphere whose front is four times as dense as its back."""
    *meshes, _ = select_hemispheres(1)
    front = meshes[0].vertices[meshes[0].faces[:, 0], 1] > 20
    return *(split_faces(mesh, front) for mesh in meshes), PAPER_WIDTHS


def repeat_hemisphere(count):
    """Hemispheres side by side, so that only the number of vertices changes."""
    *meshes, widths = select_hemispheres(1)
    shifts = torch.arange(count)[:, None, None]
    return *(
        Surface(
            (mesh.vertices + shifts * torch.tensor([75.0, 0, 0])).flatten(0, 1),
            (mesh.faces + shifts * len(mesh.vertices)).flatten(0, 1),
        )
        for mesh in meshes
    ), widths


def refine_with_widths(count, splits):
    """A finer mesh, with the widths and the deformation scaled like its edges."""
    template, target, widths = select_hemispheres(count, splits)
    moved = template.vertices.lerp(target.vertices, 0.5**splits)
    return template, Surface(moved, target.faces), widths


CASES = {
    "plain": lambda: (*load_cortex_pair(), PAPER_WIDTHS),
    "white": lambda: (*load_cortex_pair(0), PAPER_WIDTHS),
    "pial": lambda: (*load_cortex_pair(1), PAPER_WIDTHS),
    "meters": convert_to_meters,
    "shuffled": permute_vertices,
    "wide": lambda: (*load_cortex_pair(), (13, 5, 1.7)),
    "narrow": lambda: (*load_cortex_pair(), (5, 2.5, 1)),
    "uneven": refine_front,
    "32k": lambda: select_hemispheres(1),
    "130k": lambda: refine_with_widths(1, 1),
    "260k": lambda: refine_with_widths(2, 1),
    "260k-dense": lambda: (*select_hemispheres(2, 1)[:2], PAPER_WIDTHS),
    "260k-far": lambda: select_hemispheres(2, 1),
    "325k": lambda: repeat_hemisphere(10),
}


def run_case(name, device, backend, subject_count=1):
    template, target, widths = CASES[name]()
    kernel = GaussianKernel(widths)
    vertices = template.vertices.to(device)
    options = RegistrationOptions("landmarks", select_backend(backend, device), kernel)
    solver, setup = time_call(lambda: build_solver(template, options))
    (result, *_), seconds = time_call(lambda: solver.register([target] * subject_count))
    seconds /= subject_count
    memory = format_peak_memory(device)
    deformed = shoot(vertices, result.momenta.to(device), kernel, 20, backend).cpu()
    print(
        f"{name}: {len(vertices):,} vertices, {seconds:.2f} s after {setup:.2f} s of set-up, "
        f"{result.quality.iterations} gradients, peak {memory}; "
        f"{compute_rms(template.vertices - target.vertices):.3g} to "
        f"{compute_rms(deformed - target.vertices):.3g}, "
        f"{result.quality.folded_faces} folded faces, {result.quality.status}",
        flush=True,
    )
    return vertices, result.momenta.to(device)


def check_sums(vertices, momenta, backend):
    """Errors on 200 rows against dense float64 autograd, and the fraction of the peak."""
    order, sums = compute_spatial_order(vertices), select_backend(backend, vertices.device).backend
    state = torch.cat([vertices, momenta], 1)[order][None]
    rows = torch.arange(0, len(order), len(order) // 200)
    cotangent = torch.zeros_like(state)
    cotangent[0, rows] = torch.randn_like(state[0, rows])
    reference_state = state[0].double().requires_grad_()
    q, p = reference_state.split(3, 1)
    derivatives, gradient = [], 0
    for part in rows.split(20):
        offsets = q[part, None] - q
        gaussians = [torch.exp(-offsets.square().sum(-1) / w**2) for w in PAPER_WIDTHS]
        force_factor = sum(2 * e / w**2 for e, w in zip(gaussians, PAPER_WIDTHS, strict=True))
        forces = ((force_factor * (p[part] @ p.T))[..., None] * offsets).sum(1)
        derivatives.append(torch.cat([sum(gaussians) @ p, forces], 1))
        gradient += torch.autograd.grad(
            derivatives[-1], reference_state, cotangent[0, part].double(), True
        )[0]
        derivatives[-1] = derivatives[-1].detach()
    terms = (
        GaussianKernel(PAPER_WIDTHS).build_mixture().build_term_table(EXACT_CUTOFF[torch.float32])
    )
    pairs, peak = (
        count_pairs_within(vertices, float(terms[0, -1].sqrt())),
        measure_peak_flops(vertices.device),
    )
    for name, formula, arguments, checked_rows, expected in (
        ("sums", GEODESIC, (state,), rows, torch.cat(derivatives)),
        ("adjoint", GEODESIC_ADJOINT, (state, cotangent), slice(None), gradient),
    ):
        with limit_torch_threads():
            trials = [
                time_call(partial(sums.sum_pairs, formula, terms, *arguments)) for _ in range(5)
            ]
        seconds = min(seconds for _, seconds in trials)
        error = (trials[0][0][0, checked_rows] - expected).norm() / expected.norm()
        print(
            f"{name}: {seconds * 1e3:.3g} ms, error {error:.0e}, "
            f"{pairs * FLOPS[formula] / seconds / peak:.0%} of {peak / 1e9:.0f} GFLOP/s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--subjects", type=int, default=1, help="copies in one batch")
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()
    device = choose_device(options.device)
    few = [
        Surface(mesh.vertices[:500], mesh.faces[mesh.faces.amax(1) < 500])
        for mesh in load_cortex_pair()
    ]
    _, seconds = time_call(lambda: register(*few, device=str(device), backend=options.backend))
    print(f"compiling, or loading from the cache: {seconds:.1f} s")
    for name in options.cases:
        run_case(name, device, options.backend, options.subjects)
    if not options.cases:
        check_sums(*run_case("plain", device, options.backend), options.backend)


if __name__ == "__main__":
    main()
