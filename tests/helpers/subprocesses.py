"""Fits in child processes. A fork server imports the libraries once for all of them."""

import dataclasses
import multiprocessing
import resource
import sys

import pytest

from helpers.figures import skip_figure_drawing
from torchfos import InputError, fit
from torchfos.kernels.backends.registry import BACKENDS

_PRELOADED_PACKAGES = ("torchfos", "matplotlib", "numba", "pandas", "pyvista", "scipy", "sklearn")


def reduce_fit_cost(patch):
    """Draw no figures, and register 300-vertex meshes in batches of 6, so 12 make two batches."""
    skip_figure_drawing(patch)
    patch.setitem(
        BACKENDS, "numba", dataclasses.replace(BACKENDS["numba"], vertices_per_batch=1800)
    )


def _fit_in_child(study_path, max_file_bytes=resource.RLIM_INFINITY, **settings):
    """Fit with the CLI's exit status. Writes past `max_file_bytes` fail, as on a full disk."""
    reduce_fit_cost(pytest.MonkeyPatch())
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, resource.RLIM_INFINITY))
    try:
        fit(study_path, **settings)
    except InputError:
        sys.exit(2)
    except OSError:
        sys.exit(1)


def _list_preloaded_modules():
    """Return the modules that fits in this process have imported, except the GPU back ends."""
    return [
        name
        for name in list(sys.modules)
        if name.partition(".")[0] in _PRELOADED_PACKAGES
        and not any(backend in name for backend in ("keops", "triton"))
    ]


def start_fit(study_path, **options):
    """Start a fit in a child process, and return the process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, *_list_preloaded_modules()])
    child = context.Process(target=_fit_in_child, args=(study_path,), kwargs=options)
    child.start()
    return child
