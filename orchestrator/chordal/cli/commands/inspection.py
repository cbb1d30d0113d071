"""Commands that list and show runs, and change nothing."""

import shlex
import sys
from collections.abc import Iterable
from typing import Any

import click

from chordal.cli.options import (
    fleet_command,
    open_client,
    outcome_option,
    search_option,
    sort_option,
    wants_json,
    workflow_option,
)
from chordal.cli.output import echo, echo_err, local_time, one_line, print_json, short_json, show_table
from chordal.cli.run_ids import RUN_ID
from chordal.cli.status_report import outcome_text, print_status
from chordal.history.event_log import EVENT_FIELDS
from chordal.history.listing import NEWEST_FIRST, Listed
from chordal_shared.model.facts import NOTES

limit_option = click.option(
    "-n", "--limit", type=click.IntRange(0, 10**9), metavar="N", default=50,
    help="At most this many; 0 for all.  [default: 50]",
)  # fmt: skip
follow_option = click.option(
    "-f", "--follow", is_flag=True,
    help="Carry on until the run ends or is held. With --json, one object a line.",
)  # fmt: skip


@fleet_command
@outcome_option
@workflow_option
@click.option("--failed-items", is_flag=True, help="Only runs in which some items of a loop failed.")
@search_option
@sort_option("submitted, run or workflow", NEWEST_FIRST)
@limit_option
@click.option(
    "--before", metavar="ID", type=RUN_ID, help="Start after this run, the last of the previous page."
)
def runs(limit: int, sort: str, **filters: Any) -> None:
    """List runs, newest first."""
    found = open_client().runs(limit=limit + 1 if limit else None, sort=sort, **filters)
    page = found[: limit or None]
    if_none = "No runs match." if any(filters.values()) else "There are no runs."
    show_table(page, ["run", "workflow", "outcome", "submitted"], _run_row, if_none)
    if len(found) > len(page):
        echo_err(f"There are more: add --before={shlex.quote(page[-1].run)}")


@fleet_command
@click.argument("run_id", metavar="ID", type=RUN_ID)
def status(run_id: str) -> None:
    """Show a run's nodes, outputs and errors, and what it waits for. Exits 0 whatever the outcome."""
    client = open_client()
    print_status(client.run(run_id).status(), client)


@fleet_command
@click.argument("run_id", metavar="ID", type=RUN_ID)
@click.argument("node", required=False)
@click.option("--moves", is_flag=True, help="Only changes of state.")
@follow_option
def trace(run_id: str, node: str | None, moves: bool, follow: bool) -> None:
    """Show the events of a run, or of one node or operation, in order."""
    run = open_client().run(run_id)
    run.require_node(node)
    events = (
        event
        for event in (run.follow() if follow else run.trace())
        if node in (None, event.get("node"), event.get("operation")) and ("to" in event or not moves)
    )
    if wants_json():
        _print_records(events, follow)
        return
    for event in events:
        if event.get("event") not in ("log", "offered"):
            echo(_describe(event), state=event.get("to") or event.get("event"))
        if follow:
            sys.stdout.flush()


@fleet_command
@click.argument("run_id", metavar="ID", type=RUN_ID)
@click.argument("node", required=False)
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="Only this attempt.")
@follow_option
def logs(run_id: str, node: str | None, attempt: int | None, follow: bool) -> None:
    """Show what the steps have printed and logged, also those that are still running."""
    run = open_client().run(run_id)
    every = run.follow_logs(node) if follow else run.logs(node)
    found = (log for log in every if attempt in (None, log.attempt))
    if wants_json():
        _print_records(found, follow)
        return
    log = None
    for log in found:
        for line in log.text.removesuffix("\n").split("\n"):
            echo(f"{log.operation} #{log.attempt} | {line}")
        sys.stdout.flush()
    if log is None:
        echo_err("Nothing was logged" + (f" by {node!r}." if node else "."))


@fleet_command
@click.argument("run_id", metavar="[ID]", type=RUN_ID, required=False)
@limit_option
def history(run_id: str | None, limit: int) -> None:
    """List what operators did, in the fleet or to one run, newest first."""
    client = open_client()
    actions = client.history(run_id and client.run(run_id).id, limit=limit or None)
    headings = ["time", "by", "action", "run", "subject", "reason"]
    show_table(actions, headings, _action_row, "No action is on record.")


def _run_row(run: Listed) -> list[object]:
    return [run.run, run.workflow, outcome_text(run), local_time(run.submitted)]


def _action_row(action: dict[str, Any]) -> list[object]:
    verb = f"{action['action']} {action.get('resolution', '')}".strip()
    subject = action.get("operation") or action.get("name") or action.get("subject")
    return [local_time(action["time"]), action["by"], verb, action.get("run"), subject, action.get("reason")]


def _print_records(records: Iterable[object], one_a_line: bool) -> None:
    if not one_a_line:
        print_json(list(records))
        return
    for record in records:
        print_json(record, one_a_line=True)
        sys.stdout.flush()


def _describe(event: dict[str, Any]) -> str:
    what = f"{event['from']} -> {event['to']}" if "to" in event else event["event"]
    details = [f"attempt={event['attempt']}"] if event["attempt"] else []
    for name, value in event.items():
        if name == "error":
            details.append(f"{value['code']} {value.get('class', 'internal')}: {value['message']}")
        elif name == NOTES:
            notes = {key: note for key, note in value.items() if event.get(key) != note}
            details += [f"notes.{key}={short_json(note)}" for key, note in notes.items()]
        elif name not in EVENT_FIELDS:
            details.append(f"{name}={short_json(value)}")
    when = f"{local_time(event['time'])}.{round(event['time'] * 1000) % 1000:03}"
    subject = event.get("operation", "(run)")
    return one_line(f"{when}  {subject:<20}  {what:<21}  {'  '.join(details)}".rstrip())
