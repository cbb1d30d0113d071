"""Commands that cancel, pause and resume runs."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from chordal.cli.action_report import note_if_idle, print_results
from chordal.cli.inspect import outcome_option, workflow_option
from chordal.cli.options import F, fleet_options, json_option, open_client
from chordal.cli.reuse import Going, going_options, resume_ended, resume_unfinished
from chordal.client.run import Run
from chordal.client.selection import Acted, Selection, act_on_each
from chordal.history.commands import command
from chordal_shared.errors import Refused


def _on_runs(function: F) -> F:
    options: list[Callable[[F], F]] = [
        click.argument("run_ids", metavar="[ID]...", nargs=-1),
        workflow_option,
        outcome_option,
        click.option("--all", "everything", is_flag=True, help="Every unfinished run."),
        click.option("--reason", metavar="TEXT", help="Why, for the record."),
        json_option,
        fleet_options,
    ]
    for option in reversed(options):
        function = option(function)
    return function


class _Chosen:
    def __init__(
        self, run_ids: Sequence[str], workflow: str | None, outcome: Sequence[str], everything: bool
    ) -> None:
        if bool(run_ids) == bool(workflow or outcome or everything):
            raise click.UsageError("give either the runs' ids, or --workflow, --outcome or --all")
        self.client = open_client()
        self.only: Run | None = self.client.run(run_ids[0]) if len(run_ids) == 1 else None
        self.selection: Selection = self.client.select(
            *run_ids, outcome=outcome, workflow=workflow, all=everything
        )

    def steer(self, verb: str, done: str, as_json: bool, reason: str | None, **options: bool) -> int:
        """`verb` is a method of both a run and a selection. A single run's refusal is an error."""
        if self.only:
            getattr(self.only, verb)(reason, **options)
            results = [Acted(self.only.id)]
        else:
            results = getattr(self.selection, verb)(reason, **options)
        status = print_results(results, done, as_json)
        if self.only:
            note_if_idle(self.client, results[0].run)
        return status

    def unpause(self, as_json: bool, reason: str | None) -> int:
        """Says that a run was resumed only if it was paused and can now go on."""
        were_paused = set()

        def act(run: Run) -> None:
            if run.unpause(reason):
                were_paused.add(run.id)
            if run.summary().outcome == "held":
                raise Refused(
                    f"run {run.id!r} is {'no longer' if run.id in were_paused else 'not'} paused, but it is "
                    f"held until its unknown effects are settled. `{command('effects', run.id)}` says how.",
                    code="CH-1029",
                )

        if self.only:
            act(self.only)
            results = [Acted(self.only.id)]
        else:
            results = act_on_each(((Acted(name), Run(self.client, name)) for name in self.selection.ids), act)
        if as_json or not results:
            status = print_results(results, "", as_json)
        else:
            done = {True: "resumed", False: "was not paused, and is still going"}
            status = max([print_results([each], done[each.run in were_paused], False) for each in results])
        if self.only:
            note_if_idle(self.client, self.only.id)
        return status


@click.command()
@click.option("--compensate", is_flag=True, help="Also undo what has been done, by the compensation edges.")
@_on_runs
def cancel(
    run_ids: Sequence[str],
    workflow: str | None,
    outcome: Sequence[str],
    everything: bool,
    reason: str | None,
    compensate: bool,
    as_json: bool,
) -> int:
    """Stop runs for good. A step that may have an effect to account for is left to finish.

    `chordal status` then shows what stopped, what was left in place, and whether running again is safe.
    """
    chosen = _Chosen(run_ids, workflow, outcome, everything)
    return chosen.steer("cancel", "cancellation requested", as_json, reason, compensate=compensate)


@click.command()
@_on_runs
def pause(
    run_ids: Sequence[str],
    workflow: str | None,
    outcome: Sequence[str],
    everything: bool,
    reason: str | None,
    as_json: bool,
) -> int:
    """Start no more steps of these runs. Those that are running finish."""
    return _Chosen(run_ids, workflow, outcome, everything).steer("pause", "paused", as_json, reason)


@click.command()
@going_options
@_on_runs
def resume(
    run_ids: Sequence[str],
    workflow: str | None,
    outcome: Sequence[str],
    everything: bool,
    reason: str | None,
    as_json: bool,
    **options: Any,
) -> int:
    """Let paused runs go on, or carry one run that has ended on from what it had done.

    An ended run goes on as a new run, which this follows, exiting as `run` does. What failed, was
    stopped or was compensated runs again, with the steps after it, and no committed effect is repeated. In
    local mode, --steps starts workers for a run that has not ended, and follows it.
    """
    chosen, going = _Chosen(run_ids, workflow, outcome, everything), Going(**options)
    if chosen.only and chosen.only.summary().result:
        return resume_ended(chosen.only.id, reason, going, as_json)
    if going.run_id or going.rerun or going.no_cache or going.dry_run:
        raise click.UsageError("--id, --rerun, --no-cache and --dry-run are for one run that has ended")
    if chosen.only and going.steps and chosen.client.settings.url is None:
        return resume_unfinished(chosen.only.id, reason, going, as_json)
    return chosen.unpause(as_json, reason)
