"""From stored momenta to a report: `python benchmarks/after_registration.py [CASE]`.

Subjects are simulated, with shape and one map, and their momenta are put in the store. The fit has
the default settings. `cortex` is 484 subjects of 64,984 vertices; `large` is 5,000 of 10,242.
With --compare, `torchfos.compare` runs instead, on the given representations or on all.
"""

import argparse
import re
import tempfile
import threading
import time
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from cortex_data import load_cortex_pair
from timing import format_peak_memory, time_call

import torchfos
from torchfos.base.row_storage import allocate_rows
from torchfos.config.settings import Settings
from torchfos.lddmm.result import Quality
from torchfos.store.keys import build_registration_hasher
from torchfos.store.registrations import RegistrationStore, StoredRegistration
from torchfos.store.run_directory import RunDirectory
from torchfos.workflows import fit as pipeline
from torchfos.workflows import publish as publishing
from torchfos.workflows.template import choose_space

HEMISPHERE = files("nilearn") / "datasets/data/fsaverage5/pial_left.gii.gz"
CASES = {
    "cortex": (484, lambda: load_cortex_pair()[0]),
    "large": (5000, lambda: torchfos.read_surface(HEMISPHERE)),
}


def simulate_cohort(template, subject_count, run):
    """Return a cohort, and store momenta that are proportional to its displacements."""
    points, labels = template.vertices.float(), np.arange(subject_count) % 2
    torch.manual_seed(0)
    waves = torch.cos(torch.randn(200, 3) @ points.T / 15 + 7 * torch.rand(200, 1)) / 10
    patch = torch.exp(-(points - points[1000]).square().sum(1) / 15**2)
    vertices = allocate_rows(subject_count, points.shape, torch.float32)
    maps = allocate_rows(subject_count, patch.shape, torch.float32)
    for row, label in enumerate(labels):
        fields = torch.randn(4, 200) @ waves + 0.05 * torch.randn(4, len(points))
        fields += 0.05 * label * patch
        vertices[row], maps[row] = points + fields[:3].T, 2.5 + fields[3] / 5
    cohort = torchfos.Cohort(
        template.faces, vertices, template=template, maps={"thickness": maps}, labels=labels
    )
    space, store = choose_space(cohort, Settings(), None), RegistrationStore(run.path)
    quality = Quality("ok", 1.0, 0.03, 0, 1.0, 10)
    hash_registration = build_registration_hasher(space)
    for shape in vertices:
        registration = StoredRegistration((shape - points) / 10, patch, quality, "numba")
        store.write(hash_registration(template.with_vertices(shape)), registration)
    return cohort


def read_anonymous_memory():
    """Return the bytes that the system cannot drop and read again from a file."""
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def time_stage(module, name, label):
    """Print the seconds of a stage whenever it runs."""
    stage = getattr(module, name)

    def run_timed_stage(*arguments):
        start = time.process_time()
        result, seconds = time_call(lambda: stage(*arguments))
        print(f"{label:<44}{seconds:7.1f} s, {time.process_time() - start:7.1f} core-seconds")
        return result

    setattr(module, name, run_timed_stage)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES, nargs="?", default="cortex")
    parser.add_argument("--subjects", type=int)
    parser.add_argument("--compare", nargs="*", metavar="REPRESENTATION")
    parser.add_argument("--splits", type=int, default=20, help="for --compare")
    options, peak = parser.parse_args(), [0]
    subject_count, mesh = CASES[options.case]

    def sample_memory():
        while True:
            peak[0] = max(peak[0], read_anonymous_memory())
            time.sleep(0.05)

    threading.Thread(target=sample_memory, daemon=True).start()
    time_stage(pipeline, "analyze_blocks", "Grams, validation, tests and the final fit")
    time_stage(pipeline, "build_model", "momenta along the direction")
    time_stage(pipeline, "build_fit_result", "vertex tests and trajectories")
    time_stage(pipeline, "publish_fit", "tables, GIFTI, VTP and the report")
    time_stage(publishing, "commit_report", "of which the report and figures")
    with tempfile.TemporaryDirectory() as directory:
        run = RunDirectory.create(directory, "run")
        cohort = simulate_cohort(mesh(), options.subjects or subject_count, run)

        def fit_cohort():
            auc = torchfos.fit(cohort, output=directory).metrics["auc"]
            page_size = (run.path / "report.html").stat().st_size
            return f"AUC {auc:.3f}; report {page_size / 1e6:.0f} MB"

        def compare_methods():
            table = torchfos.compare(
                cohort,
                splits=options.splits,
                representations=options.compare or None,
                output=directory,
            )
            return f"{len(table)} AUCs from {table.auc.min():.2f} to {table.auc.max():.2f}"

        start = time.process_time()
        summary, seconds = time_call(fit_cohort if options.compare is None else compare_methods)
    print(
        f"{len(cohort):,} subjects: {seconds:.0f} s, {time.process_time() - start:.0f} "
        f"core-seconds; peak {format_peak_memory(torch.device('cpu'))}, or "
        f"{peak[0] / 1e9:.2f} GB without mapped files; {summary}"
    )


if __name__ == "__main__":
    main()
