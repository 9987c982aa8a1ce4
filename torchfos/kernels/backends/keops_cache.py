"""Importing KeOps safely: a compile cache of our own, and the compiler's output in a log.

KeOps does not lock its cache, trusts half-written files, and ignores the GPU's model. Each
process therefore holds a directory of its own for that model, which is emptied if the process
that last used it did not exit cleanly.
"""

import atexit
import functools
import os
import platform
import re
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import torch

from torchfos.base.cache import acquire_cache_directory
from torchfos.base.errors import InputError

_redirection_lock = threading.RLock()


def _mark_clean(in_use_marker: Path) -> None:
    in_use_marker.unlink(missing_ok=True)


def _expose_cuda_libraries(library_directory: Path) -> None:
    """Let KeOps compile against the CUDA wheels that PyTorch installs.

    It links with `-lnvrtc -lcuda`, but the wheels, and a container's driver, have only versioned
    file names. `library_directory` gets the unversioned ones.
    """
    shutil.rmtree(library_directory, ignore_errors=True)
    library_directory.mkdir()
    # A linker script; KeOps passes the driver's directory with -L.
    (library_directory / "libcuda.so").write_text("INPUT(-l:libcuda.so.1)", "utf-8")
    wheels = Path(torch.__file__).parents[1] / "nvidia"
    for name in ("libnvrtc.so", "libcudart.so"):
        if library := next(wheels.glob(f"*/lib/{name}.*"), None):
            (library_directory / name).symlink_to(library)
    for header in wheels.glob("*/include/nvrtc.h"):
        os.environ.setdefault("CUDA_PATH", str(header.parents[1]))
    search_path = filter(None, [str(library_directory), os.environ.get("LIBRARY_PATH")])
    os.environ["LIBRARY_PATH"] = os.pathsep.join(search_path)


@functools.cache
def _prepare_cache_directory() -> Path:
    model = torch.cuda.get_device_name() if torch.cuda.is_available() else platform.machine()
    directory = acquire_cache_directory("keops-" + re.sub(r"\W+", "-", model))
    in_use_marker = directory / "in-use"
    if in_use_marker.exists():
        shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(exist_ok=True)
    in_use_marker.touch()
    # Exit handlers run last to first, so this follows KeOps' own, which writes to the cache.
    atexit.register(_mark_clean, in_use_marker)
    os.environ["KEOPS_CACHE_FOLDER"] = str(directory)
    if torch.cuda.is_available():
        _expose_cuda_libraries(directory / "lib")
    return directory


@contextmanager
def capture_compiler_output() -> Iterator[None]:
    """Log the compiler's output while KeOps is imported or a formula is first used."""
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        raise InputError(
            f"backend: KeOps needs a C++ compiler, and '{compiler}' is not on the PATH. Install "
            "it, or use neither `backend: keops` nor `data_term: sinkhorn`, which import KeOps."
        )
    path = _prepare_cache_directory() / "compiler.log"
    with _redirection_lock, path.open("a", encoding="utf-8") as log:
        sys.stdout.flush()
        start = log.tell()
        originals = {stream: os.dup(stream) for stream in (1, 2)}
        try:
            for stream in originals:
                os.dup2(log.fileno(), stream)
            with redirect_stdout(log), redirect_stderr(log):
                yield
        except (ImportError, OSError, ValueError) as error:
            # The next process must not reuse the files of a failed compilation.
            atexit.unregister(_mark_clean)
            log.flush()
            output = path.read_bytes()[start:].decode(errors="replace")
            cause = next(iter(re.findall(r"(?:error: |cannot find ).*", output)), error)
            raise InputError(
                f"backend: KeOps could not compile ({cause}). It needs Python's headers and, on "
                f"a GPU, the CUDA headers and libnvrtc.so. The compiler's output is in {path}."
            ) from error
        finally:
            for stream, original in originals.items():
                os.dup2(original, stream)
                os.close(original)
