"""Registration on all of a machine's cores or GPUs. One subject's error does not stop the rest."""

import dataclasses
import itertools
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial

import torch
lazy from joblib.externals.loky import ProcessPoolExecutor

from torchfos.base.devices import list_devices
from torchfos.base.errors import InputError
from torchfos.base.parallel import get_thread_count
from torchfos.base.progress import report_progress
from torchfos.lddmm.shape_space import ShapeSpace
from torchfos.mesh.surface import Surface
from torchfos.store.registrations import StoredRegistration

_PROGRESS_TASK = "Registering"
_IDLE_TIMEOUT_SECONDS = 60  # A worker whose parent was killed exits after this time.

type BatchRegistrar = Callable[[list[Surface]], list[StoredRegistration]]

_worker_space: ShapeSpace


def register_subjects(
    space: ShapeSpace,
    indices: Sequence[int],
    get_surface: Callable[[int], Surface],
    on_result: Callable[[int, StoredRegistration], None],
) -> None:
    """Register the surface at each of `indices`. `on_result` may be called from any thread."""
    if not indices:
        return
    completed_counter = itertools.count(1)

    def process_batch(register: BatchRegistrar, batch: Sequence[int]) -> None:
        for index, result in zip(batch, register(list(map(get_surface, batch))), strict=True):
            on_result(index, result)
            report_progress(_PROGRESS_TASK, next(completed_counter), len(indices))

    report_progress(_PROGRESS_TASK, 0, len(indices))
    batches = space.split_batches(indices)
    devices = list_devices(str(space.device))[: len(batches)]
    if len(devices) > 1:
        _register_on_devices(devices, space, process_batch, batches)
    else:
        space.map_batches(partial(process_batch, partial(_register_batch, space)), indices)


def _register_batch(space: ShapeSpace, surfaces: list[Surface]) -> list[StoredRegistration]:
    """Register a batch. If it raises, retry each surface alone, to isolate the one that fails."""
    backend = space.backend.name
    try:
        targets = list(map(space.align_surface, surfaces))
        return [
            StoredRegistration.from_registration(result, target, backend)
            for result, target in zip(space.register(targets, align=False), targets, strict=True)
        ]
    except InputError:  # Such as a missing compiler, which affects every subject.
        raise
    except Exception as error:
        if len(surfaces) == 1:
            return [StoredRegistration.from_error(f"{type(error).__name__}: {error}", backend)]
    return [_register_batch(space, [surface])[0] for surface in surfaces]


def _register_on_devices(
    devices: Sequence[torch.device],
    space: ShapeSpace,
    process_batch: Callable[[BatchRegistrar, Sequence[int]], None],
    batches: Sequence[Sequence[int]],
) -> None:
    """Send each batch to the first idle device. KeOps needs one process per device."""
    idle_workers: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()

    def register_remotely(surfaces: list[Surface]) -> list[StoredRegistration]:
        # Pickling a view would copy the whole cohort's vertices.
        surfaces = [surface.with_vertices(surface.vertices.clone()) for surface in surfaces]
        worker = idle_workers.get()
        try:
            return worker.submit(_register_in_worker, surfaces).result()
        finally:
            idle_workers.put(worker)

    context, thread_count = copy_context(), max(1, get_thread_count() // len(devices))
    with ExitStack() as stack:
        for device in devices:
            # `replace` drops the cached solver, which cannot be pickled.
            arguments = dataclasses.replace(space), device, thread_count
            worker = ProcessPoolExecutor(
                1, timeout=_IDLE_TIMEOUT_SECONDS, initializer=_initialize_worker, initargs=arguments
            )
            idle_workers.put(stack.enter_context(worker))
        dispatch_batch = partial(process_batch, register_remotely)
        with ThreadPoolExecutor(len(devices)) as pool:
            list(pool.map(lambda batch: context.copy().run(dispatch_batch, batch), batches))


def _initialize_worker(space: ShapeSpace, device: torch.device, thread_count: int) -> None:
    global _worker_space
    torch.set_num_threads(thread_count)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    _worker_space = space.with_device(device)


def _register_in_worker(surfaces: list[Surface]) -> list[StoredRegistration]:
    return _register_batch(_worker_space, surfaces)
