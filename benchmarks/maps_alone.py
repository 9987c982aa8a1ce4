"""Time the whole analysis of one simulated map on a cortex: `python benchmarks/maps_alone.py`.

The baseline, in the same run, is one Gram matrix by SuperLU's own solver.
"""

import argparse
import resource
import time

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from cortex_data import load_cortex_pair

from torchfos.estimators.analysis import analyze_blocks
from torchfos.estimators.blocks.map_block import MapBlock
from torchfos.mesh.fem import to_scipy
from torchfos.mesh.surface import Surface
from torchfos.stats.options import ValidationOptions
from torchfos.stats.outcome import BinaryOutcome


def simulate_cortex_maps(surface: Surface, subject_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 maps of smooth and white noise, with a thin patch in every other subject."""
    rng, vertices = np.random.default_rng(0), surface.vertices.numpy()
    labels = np.arange(subject_count) % 2 == 1
    waves = np.cos(rng.normal(size=(100, 3)) @ vertices.T / 15 + rng.uniform(0, 7, (100, 1)))
    maps = rng.standard_normal((subject_count, 100), np.float32) @ (waves / 50).astype(np.float32)
    patch = np.exp(-np.square(vertices - vertices[1000]).sum(1) / 10**2)
    for row, label in zip(maps, labels, strict=True):
        row += 2.5 + rng.normal(0, 0.2, len(row)) - 0.06 * label * patch
    return maps, labels


def compute_superlu_gram(block: MapBlock) -> np.ndarray:
    mass, stiffness = to_scipy(block.mass), to_scipy(block.stiffness)
    roughness = stiffness @ scipy.sparse.diags_array(1 / mass.sum(1)) @ stiffness
    right_sides = mass @ (block.features - block.features.mean(0, float)).T
    factor = scipy.sparse.linalg.splu((roughness + block.epsilons[1] * mass).tocsc())
    return right_sides.T @ factor.solve(right_sides)


def time_call(name, function):
    start = time.perf_counter()
    result = function()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{name:<52}{time.perf_counter() - start:6.1f} s, peak {peak:.1f} GB", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=484)
    options = parser.parse_args()
    surface, _ = load_cortex_pair()
    maps, labels = simulate_cortex_maps(surface, options.subjects)

    def run_analysis(validation: ValidationOptions):
        return analyze_blocks(
            {"map": MapBlock(surface, maps)}, BinaryOutcome(labels), validation=validation
        )

    analysis = time_call(
        "everything, with permutations and bootstraps", lambda: run_analysis(ValidationOptions())
    )
    print(f"AUC {analysis.metrics.auc:.3f}, {analysis.fit.convergence}")
    time_call(
        "pattern and its stability",
        lambda: analysis.compute_vertex_maps(maps),
    )
    minimal = ValidationOptions(permutation_count=0, bootstrap_count=0)
    time_call(
        "Gram matrices, tuning, nested validation and final fit", lambda: run_analysis(minimal)
    )
    block = MapBlock(surface, maps)
    gram = time_call("one Gram matrix", lambda: block.compute_gram(1).numpy())
    baseline = time_call("one Gram matrix by SuperLU alone", lambda: compute_superlu_gram(block))
    print(f"Gram matrices differ by {np.abs(gram - baseline).max() / np.abs(gram).max():.1e}")


if __name__ == "__main__":
    main()
