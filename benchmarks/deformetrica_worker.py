"""One registration by Deformetrica 4.3, in its own Python 3.8. `toolkit.py` starts it.

Arguments: the directory of template.vtk and target.vtk, the kernel width, `vertices` or `grid`
for the control points, and a limit in CPU-seconds. It writes history.json: the CPU-seconds and
the sum of squared distances at each gradient.
"""

import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import MagicMock

import torch

REGULARIZATION = 0.1

# Only its GUI and its other models use these.
UNUSED_MODULES = "deformetrica.gui", "sklearn.decomposition", "sklearn.metrics", "torchvision"
sys.modules.update({name: MagicMock() for name in UNUSED_MODULES})


def run_registration(directory, width, control_points, time_limit):
    import deformetrica

    history, start = [], time.process_time()

    def record_gradient(status):
        squared_distance = -status["current_attachment"] * REGULARIZATION
        history.append((time.process_time() - start, squared_distance))
        (directory / "history.json").write_text(json.dumps(history))
        if history[-1][0] > time_limit:
            sys.exit()
        return True

    template = {
        "deformable_object_type": "Landmark",
        "attachment_type": "Landmark",
        "noise_std": REGULARIZATION**0.5,
        "filename": str(directory / "template.vtk"),
    }
    deformetrica.Deformetrica(str(directory / "output"), "ERROR").estimate_registration(
        {"surface": template},
        {"dataset_filenames": [[{"surface": str(directory / "target.vtk")}]], "subject_ids": ["a"]},
        {
            "dimension": 3,
            "deformation_kernel_type": "torch",
            "deformation_kernel_width": width,
            "dense_mode": control_points == "vertices",
            "gpu_mode": deformetrica.GpuMode.NONE,
        },
        {
            "optimization_method_type": "ScipyLBFGS",
            "max_iterations": 1000,
            "callback": record_gradient,
        },
        write_output=False,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Far pairs otherwise slow its matrix products.
    with suppress(AttributeError):  # After converging, it decodes a message that SciPy made a str.
        run_registration(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3], float(sys.argv[4]))
