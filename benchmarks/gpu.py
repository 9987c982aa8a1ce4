"""Every GPU check and timing, within eight minutes: `python benchmarks/gpu.py`.

The tests run first, in parallel. Each timing then has the GPU alone, and a timeout.
"""

import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
JOBS = (
    (150, "-m pytest --quiet --tb=short -n 6 tests/test_gpu.py"),
    (60, "benchmarks/cortex.py plain pial wide --device cuda"),
    (40, "benchmarks/cortex.py plain --device cuda --subjects 32"),
    (80, "benchmarks/dense_baseline.py gradient --device cuda"),
    (150, "benchmarks/after_registration.py cortex"),
)


def main():
    failure_count = 0
    for timeout, arguments in JOBS:
        print(f"$ python {arguments}", flush=True)
        start, command = time.perf_counter(), [sys.executable, *arguments.split()]
        try:
            subprocess.run(command, cwd=ROOT, timeout=timeout, check=True)
        except subprocess.SubprocessError as error:
            print(error)
            failure_count += 1
        print(f"{time.perf_counter() - start:.0f} s", flush=True)
    sys.exit(failure_count)


if __name__ == "__main__":
    main()
