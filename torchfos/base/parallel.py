"""Dividing PyTorch's thread budget among worker threads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context

import torch

from torchfos.base.progress import track_progress

_thread_budget: ContextVar[int | None] = ContextVar("thread_budget", default=None)


def get_thread_count() -> int:
    """Return how many threads the caller may use. `torch.set_num_threads` sets the total."""
    return _thread_budget.get() or torch.get_num_threads()


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Limit PyTorch to one thread, as its idle threads spin on the cores that workers need."""
    previous_count = torch.get_num_threads()
    token = _thread_budget.set(get_thread_count())
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
        _thread_budget.reset(token)


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T], task: str = "") -> list[R]:
    """Apply `function` to `items` in threads that divide the caller's thread budget.

    The results keep the order of `items`. Progress is reported if `task` is not empty.
    """

    def collect_results(results: Iterable[R]) -> list[R]:
        return list(track_progress(results, task, len(items)) if task else results)

    thread_count = get_thread_count()
    worker_count = min(thread_count, len(items))
    with limit_torch_threads():
        if worker_count < 2:
            return collect_results(map(function, items))
        context = copy_context()
        context.run(_thread_budget.set, thread_count // worker_count)
        with ThreadPoolExecutor(worker_count) as pool:
            return collect_results(pool.map(lambda item: context.copy().run(function, item), items))
