"""Progress on standard error: bars on a terminal, occasional lines in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

from torchfos.base.progress import ProgressEvent, use_progress_listener

_DISPLAY_DELAY_SECONDS = 1.0
_LOG_INTERVAL_SECONDS = 10.0


class _Display:
    """Shows each task once it has run for `_DISPLAY_DELAY_SECONDS`."""

    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False)
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=self.console,
            speed_estimate_period=3600,
        )
        self.tasks: dict[str, TaskID] = {}
        self.last_log_time = time.monotonic()

    def __call__(self, event: ProgressEvent) -> None:
        if event.task not in self.tasks:
            self.tasks[event.task] = self.bars.add_task(event.task, visible=False)
        task_id = self.tasks[event.task]
        task = self.bars.tasks[task_id]
        if event.completed < task.completed:
            self.bars.reset(task_id, visible=False)
        is_visible = (task.elapsed or 0) > _DISPLAY_DELAY_SECONDS
        self.bars.update(task_id, completed=event.completed, total=event.total, visible=is_visible)
        if self.console.is_terminal or self.console.is_jupyter:
            if is_visible:
                self.bars.start()
        elif time.monotonic() - self.last_log_time > _LOG_INTERVAL_SECONDS and task.time_remaining:
            remaining = timedelta(seconds=task.time_remaining)
            self.console.print(f"{event.task}: {task.percentage:.0f}%, {remaining} left")
            self.last_log_time = time.monotonic()


@contextmanager
def show_progress() -> Iterator[None]:
    """Show the progress and remaining time of the computation inside the block."""
    display = _Display()
    try:
        with use_progress_listener(display):
            yield
    finally:
        if display.bars.live.is_started:
            display.bars.stop()
