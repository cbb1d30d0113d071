"""Prints a run's status."""

from collections import Counter
from decimal import Decimal
from itertools import islice
from textwrap import indent
from typing import TYPE_CHECKING, Any

from chordal.cli.options import wants_json
from chordal.cli.output import (
    duration,
    echo,
    local_time,
    one_line,
    plural,
    print_details,
    print_json,
    short_json,
)
from chordal.history.commands import command

if TYPE_CHECKING:
    from chordal.client.client import Client
    from chordal.history.cancellation import Cancellation, Cleanup
    from chordal.history.item_counts import ItemCounts
    from chordal.history.listing import Listed
    from chordal.history.status import Status

_MOST_NODES = 40
_MOST_ERRORS = 5
_UNREMARKABLE = ("SUCCEEDED", "PENDING", "SKIPPED", "CANCELLED")


def exit_status(outcome: str) -> int:
    return {"succeeded": 0, "held": 3}.get(outcome, 1)


def outcome_text(run: "Status | Listed") -> str:
    parts = [run.outcome]
    if run.cancelling:
        parts = ["cancelling"] if run.outcome == "running" else [run.outcome, "cancelling"]
    if run.failed_items:
        parts.append(f"{plural(run.failed_items, 'item')} failed")
    return ", ".join(parts)


def print_status(status: "Status", client: "Client | None" = None) -> None:
    """Prints a run's status. Given a client, it also says how to settle the effects that are held."""
    if wants_json():
        print_json(status)
        return
    outcome = outcome_text(status)
    evidence = f" (evidence: {status.evidence})" if client else ""
    echo(f"run {status.run}: {outcome}{evidence}", state=status.outcome)
    if status.lineage:
        echo(f"  a {status.lineage.kind} of {status.lineage.source}")
    if status.group:
        echo(f"  in group {one_line(status.group)}")
    if spending := describe_spending(status):
        echo(f"  {spending}")
    _print_nodes(status.nodes, status.reused)
    if status.loops:
        echo("\nItems:")
        print_details((counts.loop, describe_items(counts)) for counts in status.loops[:_MOST_NODES])
    if status.outputs:
        echo("\nOutputs:")
        print_details(((name, short_json(value)) for name, value in status.outputs.items()))
    _print_errors(status)
    if status.mixed_code:
        echo("\nThis run mixed code versions, of:")
        mixed = islice(status.mixed_code.items(), _MOST_NODES)
        print_details((step, ", ".join(digests)) for step, digests in mixed)
    if status.waiting_for:
        echo("\nWaiting for:")
        print_details([reason] for reason in status.waiting_for)
    if status.cancellation:
        _print_cancellation(status.cancellation)
    if status.cleanup:
        echo(f"\nClean-up: {_describe_cleanup(status.cleanup)}")
    if client and status.progress.held:
        _print_how_to_settle(client, status)


def describe_items(counts: "ItemCounts") -> str:
    others = {"failed": counts.failed, "cancelled": counts.cancelled}
    if counts.state != "RUNNING":
        others["not started"] = counts.left
    else:
        others["under way"] = counts.under_way
    parts = [f"{counts.done:,} of {counts.total:,} done"]
    parts += [f"{count:,} {name}" for name, count in others.items() if count]
    if counts.seconds_left is not None:
        parts.append(f"about {duration(counts.seconds_left)} left")
    return ", ".join(parts)


def describe_spending(status: "Status") -> str:
    parts = [
        f"{unit} {status.spent.get(unit, Decimal(0)):,f}"
        + (f" of {status.budget[unit]:,f}" if unit in status.budget else "")
        for unit in sorted({*status.spent, *status.budget})
    ]
    return f"spent: {', '.join(parts)}" if parts else ""


def _print_nodes(nodes: dict[str, str], reused: dict[str, str]) -> None:
    shown = list(nodes.items())
    if len(nodes) > _MOST_NODES:
        echo("  " + ", ".join(f"{count:,} {state}" for state, count in Counter(nodes.values()).most_common()))
        shown = [(node, state) for node, state in shown if state not in _UNREMARKABLE][:_MOST_NODES]
    rows = [(node, state, f"reused ({reused[node]})" if node in reused else "") for node, state in shown]
    print_details(rows)


def _print_errors(status: "Status") -> None:
    from chordal.history.status import without_repeats

    errors, more = without_repeats(status.errors, status.more_errors, status.repeated_errors)
    for error in errors[:_MOST_ERRORS]:
        _print_error(error)
    if (unshown := len(errors[_MOST_ERRORS:]) + more) > 0:
        echo(f"\n{unshown:,} more errors are not shown; `chordal trace` has them all.")


def _print_error(error: dict[str, Any]) -> None:
    where = f"node {error['operation']}, attempt {error['attempt']}, class {error['class']}"
    echo(f"\n{error['code']}  {where}", state="failed")
    echo(indent(error["message"], "  "))
    if error.get("traceback"):
        echo(indent(error["traceback"].rstrip(), "    "))


def _describe_cleanup(cleanup: "Cleanup") -> str:
    lists = {"not undone": cleanup.left, "failed": cleanup.failed}
    named = (f"{what}: {', '.join(operations[:10])}" for what, operations in lists.items() if operations)
    return "; ".join((cleanup.outcome, *named))


def _print_cancellation(record: "Cancellation") -> None:
    def listed(name: str, operations: list[str]) -> tuple[str, str]:
        more = record.counts[name] - len(operations[:10])
        return name, (", ".join(operations[:10]) or "none") + (f" and {more:,} more" if more else "")

    times = {"requested": record.requested_at, "seen": record.seen_at, "ended": record.ended_at}
    echo(f"\nCancelled by {one_line(record.by)}" + (f": {one_line(record.reason)}" if record.reason else ""))
    rows = [
        *((name, local_time(seconds) if seconds else "not yet") for name, seconds in times.items()),
        listed("stopped", record.stopped),
        listed("unconfirmed", record.unconfirmed),
        ("clean-up", _describe_cleanup(record.cleanup)),
        listed("undone", record.cleanup.undone),
        listed("committed", record.committed),
        listed("unknown", record.unknown),
        ("safe to run again", f"{'yes' if record.safe_to_rerun else 'no'}: {record.why}"),
    ]
    print_details(rows)


def _print_how_to_settle(client: "Client", status: "Status") -> None:
    from chordal.history import worklists

    held = (effect for effect in worklists.unsettled_effects(client.engine, status.run) if effect.held)
    echo("\nFind out from the remote system whether each held effect happened, then say so:")
    for effect in islice(held, _MOST_ERRORS):
        target = f", at {one_line(effect.target)}" if effect.target else ""
        echo(f"  {effect.operation}, key {effect.key}{target}")
        echo(f"    {effect.command}")
    if status.progress.held > _MOST_ERRORS:
        echo(f"`{command('effects', status.run)}` lists all {status.progress.held:,}.")
    if client.engine.ledger.settings.local:
        echo(f"After that, {how_to_carry_on(status.run)}.")


def how_to_carry_on(run_id: str) -> str:
    return f"`{command('resume', run_id, options='--steps MODULE')}` carries on"
