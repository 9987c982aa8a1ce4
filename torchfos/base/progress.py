"""Progress events. Numerical code reports them; the caller decides how to display them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class ProgressEvent:
    """`completed` of a task's `total` units of work are finished."""

    task: str
    completed: float
    total: float


type ProgressListener = Callable[[ProgressEvent], None]

_listener: ContextVar[ProgressListener | None] = ContextVar("listener", default=None)


@contextmanager
def use_progress_listener(listener: ProgressListener) -> Iterator[None]:
    """Send the events that this thread reports inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report_progress(task: str, completed: float, total: float) -> None:
    """Send a task's progress to the listener, if there is one."""
    if listener := _listener.get():
        listener(ProgressEvent(task, completed, total))


def track_progress[T](items: Iterable[T], task: str, total: int) -> Iterator[T]:
    """Yield `total` items, counting each as completed when the next is requested."""
    report_progress(task, 0, total)
    for completed, item in enumerate(items, 1):
        yield item
        report_progress(task, completed, total)
