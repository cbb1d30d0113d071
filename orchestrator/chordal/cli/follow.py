"""Waits for a run, showing its progress on a terminal and saying what it waits for."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from chordal.cli.output import duration, one_line, tell
from chordal.client.run import Run
from chordal.history.status import Progress, Status
from chordal_shared.durations import checked_timeout

_TICK = 0.2
_STALLED = 1.0
_LOOK_AGAIN = 2.0
_MOST_TOLD = 100


def follow(run: Run, timeout: float | None = None, check: Callable[[], None] = lambda: None) -> Status:
    """`check` raises if waiting has become pointless. Raises `TimeoutError` as `Run.wait` does."""
    deadline = time.monotonic() + checked_timeout(timeout)
    with _Display() as display:
        finished, look_at, told = -1, 0.0, set[str]()
        while True:
            with suppress(TimeoutError):
                return run.wait(min(_TICK, deadline - time.monotonic()))
            check()
            if (now := time.monotonic()) >= deadline:
                raise run.still_going(timeout)
            summary = run.summary()
            progress = summary.progress
            display.update(progress)
            if finished != progress.done + progress.failed:
                finished, look_at = progress.done + progress.failed, now + _STALLED
            elif now >= look_at and len(told) < _MOST_TOLD:
                look_at = now + _LOOK_AGAIN
                for reason in run.waiting_for(summary):
                    if reason not in told:
                        told.add(reason)
                        display.tell(f"waiting for {one_line(reason)}")


class _Display(ExitStack):
    """It appears at the first update, so a quick run neither shows it nor waits for it to load."""

    def __init__(self) -> None:
        super().__init__()
        self._show: Callable[[Progress], None] | None = None
        self.tell: Callable[[str], None] = tell

    def update(self, progress: Progress) -> None:
        if sys.stderr.isatty():
            self._show = self._show or self._start()
            self._show(progress)

    def _start(self) -> Callable[[Progress], None]:
        from rich import progress as bars
        from rich.console import Console

        console = Console(stderr=True)
        columns = bars.SpinnerColumn(), bars.BarColumn(20), bars.TextColumn("{task.description}")
        bar = bars.Progress(
            *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False
        )
        task = self.enter_context(bar).add_task("")
        self.tell = lambda text: console.print(
            text, markup=False, emoji=False, highlight=False, soft_wrap=True
        )

        def show(now: Progress) -> None:
            bar.update(task, completed=now.done + now.failed, total=now.total)
            bar.update(task, description=describe(now, bar.tasks[0].time_remaining), refresh=True)

        return show


def describe(progress: Progress, seconds_left: float | None) -> str:
    parts = [
        f"{progress.done:,}/{progress.total:,} done",
        f"{progress.running:,} running",
        f"{progress.failed:,} failed",
    ]
    parts += [
        f"{count:,} {name}"
        for name, count in (("waiting", progress.waiting), ("held", progress.held))
        if count
    ]
    return ", ".join(
        [*parts, "time left unknown" if seconds_left is None else f"about {duration(seconds_left)} left"]
    )
