"""The `schedule` commands, which run a workflow at set times."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, get_args

import click

from chordal.cli.options import PATH, common_options, group_option, open_client, wants_json
from chordal.cli.output import echo, echo_err, plural, print_table, show, show_table
from chordal.cli.program import CommandInterrupted, stop_on_signals
from chordal.cli.references import find_document
from chordal.cli.values import input_options, read_inputs
from chordal.maintenance.schedules.model import Firing, Missed, Overlap, Schedule, ScheduledTime
from chordal.maintenance.schedules.timetable import Timetable
from chordal.rules.ports import BAD_VALUE
from chordal_shared.errors import NotFound, Refused

if TYPE_CHECKING:
    from chordal.maintenance.schedules.backfill import BackfillRun


@click.group()
def schedule() -> None:
    """Run a workflow at set times. Any worker or reconciler starts the runs."""


@schedule.command()
@click.argument("name")
@click.argument("file", type=PATH)
@click.option("--cron", required=True, metavar="EXPRESSION", help="Such as '30 6 * * MON-FRI'.")
@click.option("--zone", "--timezone", default="UTC", show_default=True, help="Such as Europe/Paris.")
@input_options
@click.option(
    "--time-input", "times", metavar="K[=FORMAT]", multiple=True,
    help="An input that gets the scheduled time, by its port's type or a strftime format. May be repeated.",
)  # fmt: skip
@click.option(
    "--overlap", type=click.Choice(get_args(Overlap)), default="wait", show_default=True,
    help="If the run before has not ended.",
)  # fmt: skip
@click.option(
    "--missed", type=click.Choice(get_args(Missed)),
    help="Which of the times that went by to make up.  [default: all with a --time-input, otherwise latest]",
)  # fmt: skip
@group_option
@click.option("--replace", is_flag=True, help="Change a schedule that exists.")
@common_options
def add(
    name: str, file: str, pairs: Sequence[str], inputs_file: str | None, times: Sequence[str], **terms: Any
) -> None:
    """Add a schedule. It keeps the workflow as the file has it now."""
    client = open_client()
    prepared = client.documents.prepare(find_document(file))
    inputs = read_inputs(prepared.plan, pairs, inputs_file)
    for port, _, pattern in (time.partition("=") for time in times):
        if port in inputs:
            raise Refused(f"input {port!r} is given twice", code=BAD_VALUE)
        inputs[port] = ScheduledTime(pattern or None)
    added = client.add_schedule(name, prepared, inputs=inputs, **terms)
    state = "is paused" if added.paused else f"next runs at {_in_zone(added, added.next)}"
    show(added, f"schedule {name} {state}")


@schedule.command("list")
@click.argument("name", required=False)
@common_options
def list_schedules(name: str | None) -> None:
    """List the schedules, or show one with its recent firings."""
    found = [entry for entry in open_client().schedules() if name in (None, entry.name)]
    if name is not None and not found:
        raise NotFound(f"there is no schedule {name!r}")
    headings = ["name", "workflow", "cron", "zone", "next", "last", "problem"]
    show_table(found, headings, _row, "There are no schedules.")
    if name is not None and found[0].firings and not wants_json():
        echo()
        print_table(["time", "outcome", "detail"], (_firing(found[0], f) for f in found[0].firings))


@schedule.command()
@click.argument("name")
@click.option(
    "--from", "start", required=True, metavar="WHEN", help="A date or a time, in the schedule's zone."
)
@click.option("--to", "end", required=True, metavar="WHEN", help="The last date or time, which is included.")
@click.option(
    "--max-active", type=click.IntRange(1), default=1, show_default=True, metavar="N",
    help="How many of its runs may be under way at once.",
)  # fmt: skip
@click.option("--dry-run", is_flag=True, help="List the runs, and start nothing.")
@common_options
def backfill(name: str, start: str, end: str, max_active: int, dry_run: bool) -> int:
    """Run a schedule for times that have passed, oldest first, and wait for the runs.

    A time that has a run gets no other, so the same command carries on a backfill that was interrupted.

    Exits 0 if every run has succeeded, 3 if some are held, and otherwise 1.
    """
    from chordal.client.backfill import Backfill

    stop_on_signals()
    client = open_client()
    work = Backfill(client, name, start, end, max_active)
    if not dry_run:
        if any(run.outcome in (None, "running") for run in work.runs) and not client.workers():
            cure = "`chordal up`" if client.settings.local else "`chordal worker`"
            echo_err(f"waiting for a worker; start one with {cure}")
        try:
            work.carry_out(lambda run: echo_err(f"{run.run}: {run.outcome}"))
        except KeyboardInterrupt:
            message = "Interrupted. The runs that were started go on, and the same command starts the rest."
            raise CommandInterrupted(message) from None
    show(work.runs, lambda runs: _print_backfill(runs, dry_run))
    outcomes = {run.outcome for run in work.runs}
    return 0 if dry_run or outcomes <= {"succeeded"} else 3 if "held" in outcomes else 1


def _print_backfill(runs: "list[BackfillRun]", dry_run: bool) -> None:
    if not runs:
        echo("The schedule has no time in that span that has come yet.")
        return

    def state(run: "BackfillRun") -> str:
        return f"{'already ' * run.existed}{run.outcome or ('would start' if dry_run else 'not started')}"

    if listed := [run for run in runs if dry_run or run.outcome != "succeeded"]:
        print_table(
            ["time", "run", "outcome"], ((run.time.isoformat(" "), run.run, state(run)) for run in listed)
        )
    counts = ", ".join(f"{count:,} {name}" for name, count in Counter(map(state, runs)).items())
    echo(f"{plural(len(runs), 'time')}: {counts}")
    if any(run.outcome in ("failed", "compensated", "cancelled") for run in runs):
        echo("A backfill repeats no run. `chordal resume RUN` carries on one that did not succeed.")


def _add_action(verb: str, done: str, summary: str) -> None:
    @schedule.command(verb, help=summary)
    @click.argument("name")
    @common_options
    def command(name: str) -> None:
        getattr(open_client(), f"{verb}_schedule")(name)
        show({"schedule": name, "action": verb}, f"schedule {name} is {done}")


_add_action("remove", "removed", "Remove a schedule. The runs that it started carry on.")
_add_action("pause", "paused", "Start no more of a schedule's runs.")
_add_action("resume", "resumed", "Carry on from the next time. Those that went by are not made up.")


def _row(entry: Schedule) -> tuple[object, ...]:
    last = next((firing.run or firing.outcome for firing in reversed(entry.firings)), None)
    terms, following = entry.terms, "paused" if entry.paused else _in_zone(entry, entry.next)
    return entry.name, terms.workflow, terms.cron, terms.zone, following, last, entry.problem


def _firing(entry: Schedule, firing: Firing) -> tuple[object, ...]:
    span = f" (every time before {_in_zone(entry, firing.before)})" if firing.before else ""
    return _in_zone(entry, firing.time), firing.outcome, firing.run or f"{firing.why}{span}"


def _in_zone(entry: Schedule, instant: int | None) -> str | None:
    return Timetable(entry.terms.cron, entry.terms.zone).local(instant).isoformat(" ") if instant else None
