"""Commands that cancel, pause and resume runs."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from chordal.cli.action_report import note_if_no_worker, print_results
from chordal.cli.launch import Launcher, continuation_options
from chordal.cli.options import (
    combined,
    fleet_command,
    open_client,
    outcome_option,
    reason_option,
    workflow_option,
)
from chordal.cli.output import show
from chordal.cli.run_ids import RUN_ID
from chordal.cli.status_report import describe_spending
from chordal.cli.values import read_budget
from chordal.client.run import Run
from chordal.client.selection import ActionResult
from chordal.history.commands import command
from chordal.reuse.sources import prepared_from
from chordal_shared.errors import Refused

_selection_options = combined(
    click.argument("run_ids", metavar="[ID]...", type=RUN_ID, nargs=-1),
    workflow_option,
    outcome_option,
    click.option("--all", "everything", is_flag=True, help="Every unfinished run."),
    reason_option,
)


class _SelectedRuns:
    """The runs that a command's ids or filters select. `only` is the run, if exactly one id was given."""

    def __init__(
        self, run_ids: Sequence[str], workflow: str | None, outcome: Sequence[str], everything: bool
    ) -> None:
        if bool(run_ids) == bool(workflow or outcome or everything):
            raise click.UsageError("give either the runs' ids, or --workflow, --outcome or --all")
        self.client = open_client()
        self.only = self.client.run(run_ids[0]) if len(run_ids) == 1 else None
        self._selection = self.client.select(*run_ids, outcome=outcome, workflow=workflow, all=everything)

    def apply(self, action: Callable[[Run], None], done: str | dict[str, str]) -> int:
        """Acts on each run, prints the results, and returns the exit status. A lone refusal is an error."""
        if self.only is None:
            return print_results(self._selection.apply(action), done)
        action(self.only)
        print_results([ActionResult(self.only.id)], done)
        note_if_no_worker(self.client, self.only.id)
        return 0


@fleet_command
@click.option("--compensate", is_flag=True, help="Also undo what has been done, by the compensation edges.")
@_selection_options
def cancel(reason: str | None, compensate: bool, **selection: Any) -> int:
    """Stop runs for good. A step that may have an effect to account for is left to finish.

    `chordal status` then shows what stopped, what was left in place, and whether running again is safe.
    """
    selected = _SelectedRuns(**selection)
    return selected.apply(lambda run: run.cancel(reason, compensate=compensate), "cancellation requested")


@fleet_command
@_selection_options
def pause(reason: str | None, **selection: Any) -> int:
    """Start no more steps of these runs. Those that are running finish."""
    return _SelectedRuns(**selection).apply(lambda run: run.pause(reason), "paused")


@fleet_command
@click.argument("run_id", metavar="ID", type=RUN_ID)
@click.argument("amounts", metavar="[[UNIT=]AMOUNT]...", nargs=-1)
@click.option("--remove", is_flag=True, help="Let the run spend without a budget.")
@reason_option
def budget(run_id: str, amounts: Sequence[str], remove: bool, reason: str | None) -> None:
    """Show what a run has spent, or change its budget. A run that was paused for it goes on if there is room.

    AMOUNT is the whole budget, and not what is added to it. UNIT is `cost` unless it is given.
    """
    if amounts and remove:
        raise click.UsageError("give an amount or --remove, and not both")
    client = open_client()
    run = client.run(run_id)
    if amounts or remove:
        run.set_budget(read_budget(amounts), reason)
        note_if_no_worker(client, run.id)
    status = run.status()
    shown = {"run": run.id, "outcome": status.outcome, "budget": status.budget, "spent": status.spent}
    show(
        shown,
        f"run {run.id}: {status.outcome}; {describe_spending(status) or 'no budget, and nothing spent'}",
    )


@fleet_command
@continuation_options
@_selection_options
def resume(
    run_ids: Sequence[str],
    workflow: str | None,
    outcome: Sequence[str],
    everything: bool,
    reason: str | None,
    **options: Any,
) -> int:
    """Let paused runs go on, or carry one run that has ended on from what it had done.

    An ended run goes on as a new run, which this follows, exiting as `run` does. What failed, was
    stopped or was compensated runs again, with the steps after it, and no committed effect is repeated. In
    local mode, --steps starts workers for a run that has not ended, and follows it.
    """
    selected, launcher = _SelectedRuns(run_ids, workflow, outcome, everything), Launcher(**options)
    if launcher.steps:
        launcher.prepare_workers()
    if selected.only and selected.only.summary().result:
        return launcher.continue_run(launcher.client.run(selected.only.id), "resume", reason)
    if launcher.run_id or launcher.rerun or launcher.no_cache or launcher.dry_run:
        raise click.UsageError("--id, --rerun, --no-cache and --dry-run are for one run that has ended")
    if selected.only and launcher.steps and selected.client.settings.url is None:
        return _carry_on_locally(launcher, selected.only.id, reason)
    return _unpause(selected, reason)


def _carry_on_locally(launcher: Launcher, run_id: str, reason: str | None) -> int:
    """Starts local workers for a run that was interrupted, held or paused, and follows it."""
    run = launcher.client.run(run_id)
    launcher.provide_workers(run.read(prepared_from))
    if run.summary().outcome == "paused":
        run.unpause(reason)
    return launcher.follow_or_detach(run)


def _unpause(selected: _SelectedRuns, reason: str | None) -> int:
    """Says that a run was resumed only if it was paused and can now go on."""
    done: dict[str, str] = {}

    def unpause(run: Run) -> None:
        was_paused = run.unpause(reason)
        if run.summary().outcome == "held":
            raise Refused(
                f"run {run.id!r} is {'no longer' if was_paused else 'not'} paused, but it is "
                f"held until its unknown effects are settled. `{command('effects', run.id)}` says how.",
                code="CH-1029",
            )
        done[run.id] = "resumed" if was_paused else "was not paused, and is still going"

    return selected.apply(unpause, done)
