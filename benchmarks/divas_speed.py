"""Time DIVAS and its jackstraw: python benchmarks/divas_speed.py [CASE ...]

Each case runs once, in a fresh process, so that it includes all first-call costs and has its own
peak memory. Imports and data generation are not timed.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import numpy as np
import pandas as pd
from helpers.divas_cases import get_ranks, load_reference_case, simulate_blocks

from torchfos import DIVAS

DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
REFERENCE_CASES = ["orth", "oblique", "toy", "covid", "hcp"]
STUDIES = ["nutrimouse", "breast_tcga", "nspn_morphometry", "hcp-study"]
THREE_BLOCK_RANKS = {"ABC": 3, "AB": 5, "BC": 4, "A": 12, "B": 8, "C": 13}
EIGHT_BLOCK_RANKS = {"ABCDEFGH": 2, "ABCD": 2, "EFG": 2, "AH": 2, "CE": 2} | dict.fromkeys(
    "ABCDEFGH", 6
)
HIGH_RANKS = {"ABC": 10, "AB": 20, "BC": 20, "A": 70, "B": 50, "C": 70}
SIMULATED_CASES = {  # ranks, traits of each block, subjects, strengths
    "traits-2k": (THREE_BLOCK_RANKS, 2_000, 375, (3, 6)),
    "traits-20k": (THREE_BLOCK_RANKS, 20_000, 375, (3, 6)),
    "traits-200k": (THREE_BLOCK_RANKS, 200_000, 375, (3, 6)),
    "eight-blocks": (EIGHT_BLOCK_RANKS, 1_000, 375, (3, 6)),
    "2000-subjects": (THREE_BLOCK_RANKS, 3_000, 2_000, (3, 6)),
    "2000-subjects-rank-100": (HIGH_RANKS, 3_000, 2_000, (1.5, 6)),
}


def measure_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_command(name):
    """Time `torchfos divas` on tables, from the start of the process to the report."""
    with tempfile.TemporaryDirectory() as directory:
        data_directory, keys = DATA_DIRECTORY / "multiblock" / name, {"output": "run"}
        if name == "hcp-study":
            data_directory, keys = Path(directory), keys | {"xi": 0.5}
            for block, values in load_reference_case(DATA_DIRECTORY, "hcp")[0].items():
                pd.DataFrame(values).to_csv(data_directory / f"b{block}.csv", index_label="id")
        tables = sorted(data_directory.glob("*.csv"))
        keys["blocks"] = {path.stem: str(path) for path in tables if path.stem != "labels"}
        study = Path(directory) / "study.yaml"
        study.write_text(json.dumps(keys))
        command = [Path(sys.executable).with_name("torchfos"), "divas", study]
        elapsed = measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True))
    print(f"{name:24}{elapsed:8.2f}  (the whole command)", flush=True)


def simulate_cortex(n=300, vertices=64_984):
    """Return blocks of the size of a cortex's shape and thickness, with a power-law spectrum."""
    rng = np.random.default_rng(0)
    shared = 3 * rng.normal(size=(n, 1))
    blocks = {}
    for name, traits in {"shape": 3 * vertices, "thickness": vertices, "table": 40}.items():
        modes = np.hstack([shared, rng.normal(size=(n, 200)) / np.arange(1, 201) ** 0.75])
        blocks[name] = modes.astype("f") @ rng.standard_normal((201, traits), "f")
        blocks[name] += 0.3 * rng.standard_normal((n, traits), "f")
    return blocks, {"smooth": ["shape", "thickness"]}, {}


def time_case(case):
    if case in STUDIES:
        return time_command(case)
    if case in REFERENCE_CASES:
        blocks, parameters, expected = load_reference_case(DATA_DIRECTORY, case)
    elif case == "cortex":
        blocks, parameters, expected = simulate_cortex()
    else:
        ranks, traits, n, strength = SIMULATED_CASES[case]
        names = dict.fromkeys(sorted("".join(ranks)), traits)
        blocks, true_scores = simulate_blocks(ranks, names, n, 0, strength)
        parameters, expected = {}, get_ranks(true_scores)
    divas = DIVAS(**parameters)
    fit = measure_seconds(lambda: divas.fit(blocks))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    chance = measure_seconds(lambda: divas.chance_ranks(divas.n_permutations))
    collection = next(iter(divas.ranks_))
    test = measure_seconds(lambda: divas.jackstraw(collection, collection[0]))
    verdict = "" if not expected else "planted" if divas.ranks_ == expected else "WRONG"
    print(f"{case:24}{fit:8.2f}{memory:8.2f}{test:12.2f}{chance:10.2f}  {verdict}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        time_case(sys.argv[1])
    else:
        print(f"{'case':24}{'fit s':>8}{'GB':>8}{'jackstraw s':>12}{'chance s':>10}  ranks")
        sys.stdout.flush()
        for name in sys.argv[1:] or [*REFERENCE_CASES, *SIMULATED_CASES, "cortex", *STUDIES]:
            subprocess.run([sys.executable, __file__, name], check=True)
