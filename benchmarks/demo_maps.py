"""The demo's corrected maps against its planted effects: `python benchmarks/demo_maps.py`."""

import tempfile
from pathlib import Path

import numpy as np

import torchfos
from torchfos.io.maps import read_map
from torchfos.store.results import read_fit_result
from torchfos.workflows.demo import write_demo


def read_planted_effect(directory: Path, name: str) -> np.ndarray:
    files = (directory / f"{side}.planted.func.gii" for side in ("left", "right"))
    return np.hstack([read_map(file, name) for file in files])


def main(directory: Path) -> None:
    torchfos.fit(write_demo(directory))
    effects = read_fit_result(directory / "run" / "findings.npz").blocks
    for name, effect in effects.items():
        columns = [f"shape {axis}" for axis in "xyz"] if effect.is_shape else [name]
        size = np.sqrt(sum(np.square(read_planted_effect(directory, column)) for column in columns))
        core, outside, is_significant = (
            size > size.max() / 2,
            size < size.max() / 100,
            effect.significant_mask,
        )
        print(
            f"{name}: significant at {is_significant[core].sum()} of the {core.sum()} vertices "
            f"with over "
            f"half of the planted effect, and {is_significant[outside].sum()} of the "
            f"{outside.sum()} with "
            "under a hundredth"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
