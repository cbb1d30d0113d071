"""A run's status, for a person or a program."""

from collections import Counter
from itertools import islice
from textwrap import indent
from typing import TYPE_CHECKING, Any

from chordal.cli.output import brief, counted, moment, one_line, print_json, print_table, say

if TYPE_CHECKING:
    from chordal.client.client import Client
    from chordal.history.cancellation import Cancellation, Cleanup
    from chordal.history.status import Status

_MOST_NODES = 40
_MOST_ERRORS = 5
_DULL = ("SUCCEEDED", "PENDING", "SKIPPED", "CANCELLED")


def exit_status(outcome: str) -> int:
    return {"succeeded": 0, "held": 3}.get(outcome, 1)


def outcome_text(outcome: str, failed_items: int) -> str:
    return f"{outcome}, {counted(failed_items, 'item')} failed" if failed_items else outcome


def print_status(status: "Status", *, as_json: bool, client: "Client | None" = None) -> None:
    """With a client, a held run's report says how to settle it."""
    if as_json:
        print_json(status)
        return
    say(
        f"run {status.run}: {outcome_text(status.outcome, status.failed_items)}"
        + (f" (evidence: {status.evidence})" if client else ""),
        state=status.outcome,
    )
    if status.lineage:
        say(f"  a {status.lineage.kind} of {status.lineage.source}")
    _print_nodes(status.nodes, status.reused)
    if status.outputs:
        say("\nOutputs:")
        print_table([], ((name, brief(value)) for name, value in status.outputs.items()), indent="  ")
    for error in status.errors[:_MOST_ERRORS]:
        _print_error(error)
    if (unshown := len(status.errors[_MOST_ERRORS:]) + status.more_errors) > 0:
        say(f"\n{unshown:,} more errors are not shown; `chordal trace` has them all.")
    if status.waiting_for:
        say("\nWaiting for:")
        print_table([], ([reason] for reason in status.waiting_for), indent="  ")
    if status.cancellation:
        _print_cancellation(status.cancellation)
    if status.cleanup:
        say(f"\nClean-up: {_describe_cleanup(status.cleanup)}")
    if client and status.progress.held:
        _print_how_to_settle(client, status)


def _print_nodes(nodes: dict[str, str], reused: dict[str, str]) -> None:
    shown = list(nodes.items())
    if len(nodes) > _MOST_NODES:
        say("  " + ", ".join(f"{count:,} {state}" for state, count in Counter(nodes.values()).most_common()))
        shown = [(node, state) for node, state in shown if state not in _DULL][:_MOST_NODES]
    rows = [(node, state, f"reused ({reused[node]})" if node in reused else "") for node, state in shown]
    print_table([], rows, indent="  ")


def _print_error(error: dict[str, Any]) -> None:
    place = f"node {error['operation']}, attempt {error['attempt']}, class {error['class']}"
    say(f"\n{error['code']}  {place}", state="failed")
    say(indent(error["message"], "  "))
    if error.get("traceback"):
        say(indent(error["traceback"].rstrip(), "    "))


def _describe_cleanup(cleanup: "Cleanup") -> str:
    lists = {"not undone": cleanup.left, "failed": cleanup.failed}
    named = (f"{what}: {', '.join(operations[:10])}" for what, operations in lists.items() if operations)
    return "; ".join((cleanup.outcome, *named))


def _print_cancellation(record: "Cancellation") -> None:
    def listed(name: str, operations: list[str]) -> tuple[str, str]:
        more = record.counts[name] - len(operations[:10])
        return name, (", ".join(operations[:10]) or "none") + (f" and {more:,} more" if more else "")

    times = {"requested": record.requested_at, "seen": record.seen_at, "ended": record.ended_at}
    say(f"\nCancelled by {one_line(record.by)}" + (f": {one_line(record.reason)}" if record.reason else ""))
    rows = [
        *((name, moment(seconds) if seconds else "not yet") for name, seconds in times.items()),
        listed("stopped", record.stopped),
        listed("unconfirmed", record.unconfirmed),
        ("clean-up", _describe_cleanup(record.cleanup)),
        listed("undone", record.cleanup.undone),
        listed("committed", record.committed),
        listed("unknown", record.unknown),
        ("safe to run again", f"{'yes' if record.safe_to_rerun else 'no'}: {record.why}"),
    ]
    print_table([], rows, indent="  ")


def _print_how_to_settle(client: "Client", status: "Status") -> None:
    from chordal.history import worklists
    from chordal.history.commands import command

    held = (effect for effect in worklists.unsettled_effects(client.engine, status.run) if effect.held)
    say("\nFind out from the remote system whether each held effect happened, then say so:")
    for effect in islice(held, _MOST_ERRORS):
        say(
            f"  {effect.operation}, key {effect.key}"
            + (f", at {one_line(effect.target)}" if effect.target else "")
        )
        say(f"    {effect.command}")
    if status.progress.held > _MOST_ERRORS:
        say(f"`{command('effects', status.run)}` lists all {status.progress.held:,}.")
    if client.engine.ledger.settings.local:
        say(f"After that, {carry_on(status.run)}.")


def carry_on(run_id: str) -> str:
    from chordal.history.commands import command

    return f"`{command('resume', run_id, options='--steps MODULE')}` carries on"
