"""Keep small runs in the current format for the tests: python scripts/store_example_runs.py"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from torchfos.store.run_directory import FORMAT_VERSION

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS))
from helpers import stored_runs  # noqa: E402
from helpers.studies import make_cohort_arrays  # noqa: E402

archive = TESTS / "store" / f"format-{FORMAT_VERSION}"
if archive.with_suffix(".zip").exists():
    sys.exit(f"{archive}.zip exists, and a released format's runs must stay as they are")
with tempfile.TemporaryDirectory() as scratch:
    directory, data = Path(scratch), make_cohort_arrays(10, vertex_count=80)
    np.savez(directory / "cohort.npz", **data.pop("maps"), **data, age=np.arange(60.0, 70.0))
    for term in stored_runs.CASES:
        model = stored_runs.fit_run(directory, term)
        np.save(
            directory / f"{term}.npy", model.decision_function(stored_runs.load_cohort(directory))
        )
        (directory / term / "report.html").unlink()
        for drawn in ("figures", "directions"):
            shutil.rmtree(directory / term / drawn)
    shutil.make_archive(str(archive), "zip", directory)
