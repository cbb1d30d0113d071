"""Waits for a run, showing its progress on a terminal and saying what it waits for."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from chordal.cli.output import duration, echo_err, one_line
from chordal.cli.status_report import describe_items
from chordal.client.run import Run
from chordal.history.item_counts import ItemCounts, count_items
from chordal.history.status import Progress, Status
from chordal.local.stack import LocalStack
from chordal_shared.durations import checked_timeout
from chordal_shared.model.lifecycle import RUNNING

_POLL_SECONDS = 0.2
_STALLED_SECONDS = 1.0
_RECHECK_SECONDS = 2.0
_RECOUNT_SECONDS = 0.5
_MOST_REASONS = 100


def wait_with_progress(run: Run, workers: LocalStack | None, timeout: float | None = None) -> Status:
    """Waits as `Run.wait` does. Raises `Unavailable` if one of the local workers dies meanwhile."""
    deadline = time.monotonic() + checked_timeout(timeout)
    with _ProgressBar(run) as bar:
        finished, explain_at, reasons = -1, 0.0, set[str]()
        while True:
            with suppress(TimeoutError):
                return run.wait(min(_POLL_SECONDS, deadline - time.monotonic()))
            if workers:
                workers.check()
            if (now := time.monotonic()) >= deadline:
                raise run.timeout_error(timeout)
            summary = run.summary()
            progress = summary.progress
            bar.update(progress)
            if finished != progress.done + progress.failed:
                finished, explain_at = progress.done + progress.failed, now + _STALLED_SECONDS
            elif now >= explain_at and len(reasons) < _MOST_REASONS:
                explain_at = now + _RECHECK_SECONDS
                for reason in run.waiting_for(summary):
                    if reason not in reasons:
                        reasons.add(reason)
                        bar.print_above(f"waiting for {one_line(reason)}")


class _ProgressBar(ExitStack):
    """A bar on a terminal. It appears at the first update, so a quick run does not wait for it to load."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run, self._recount_at = run, 0.0
        self._loop: ItemCounts | None = None
        """The running loop that has most left to do."""
        self._show: Callable[[Progress], None] | None = None
        self.print_above: Callable[[str], None] = echo_err

    def update(self, progress: Progress) -> None:
        if sys.stderr.isatty():
            if (now := time.monotonic()) >= self._recount_at:
                running = [counts for counts in self._run.read(count_items) if counts.state == RUNNING]
                self._loop = max(running, key=lambda counts: counts.left, default=None)
                self._recount_at = now + _RECOUNT_SECONDS
            self._show = self._show or self._start()
            self._show(progress)

    def _start(self) -> Callable[[Progress], None]:
        from rich import progress as bars
        from rich.console import Console

        console = Console(stderr=True)
        columns = (
            bars.SpinnerColumn(),
            bars.BarColumn(20),
            bars.TextColumn("{task.description}", markup=False),
        )
        bar = bars.Progress(
            *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False
        )
        task = self.enter_context(bar).add_task("")
        self.print_above = partial(console.print, markup=False, emoji=False, highlight=False, soft_wrap=True)

        def show(now: Progress) -> None:
            if loop := self._loop:
                bar.update(task, completed=loop.total - loop.left, total=loop.total)
                parts = [f"{one_line(loop.loop)}: {describe_items(loop)}"]
            else:
                bar.update(task, completed=now.done + now.failed, total=now.total)
                parts = _describe(now, bar.tasks[0].time_remaining)
            blocked = {"waiting": now.waiting, "held": now.held}
            parts += [f"{count:,} {name}" for name, count in blocked.items() if count]
            bar.update(task, description=", ".join(parts), refresh=True)

        return show


def _describe(progress: Progress, seconds_left: float | None) -> list[str]:
    parts = [f"{progress.done:,}/{progress.total:,} done"]
    parts += [f"{progress.running:,} running", f"{progress.failed:,} failed"]
    parts.append("time left unknown" if seconds_left is None else f"about {duration(seconds_left)} left")
    return parts
