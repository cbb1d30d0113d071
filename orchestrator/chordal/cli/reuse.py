"""Commands that build on earlier runs, and dry runs."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from chordal.cli.options import F, current_settings, fleet_options, json_option, open_client, steps_option
from chordal.cli.output import brief, counted, one_line, print_json, print_table, say, tell
from chordal.cli.run import (
    check_new,
    hand_over,
    new_option,
    slots_option,
    stop_on_signals,
)
from chordal.cli.values import input_option, inputs_option, read_inputs
from chordal.rules.ports import input_ports

if TYPE_CHECKING:
    from chordal.cli.local_workers import LocalWorkers
    from chordal.client.client import Client
    from chordal.reuse.comparison import Verdict
    from chordal.reuse.family import Continuation
    from chordal.reuse.forecast import Forecast

_MOST_LISTED = 50
_HEADINGS = {
    "conflict": "in conflict",
    "run": "will run",
    "wait": "will wait",
    "hold": "will be held",
    "fail": "will fail",
    "follow": "may run after those",
    "leave": "made earlier will not be reached, and will stay as they are",
}
id_option = click.option("--id", "run_id", metavar="ID", help="The new run's id.")


class Going(NamedTuple):
    """How a resume or a fork is to go."""

    steps: Sequence[str]
    run_id: str | None
    afresh: bool
    rerun: Sequence[str]
    no_cache: bool
    dry_run: bool
    detach: bool
    concurrency: int | None


def going_options(function: F) -> F:
    options: list[Callable[[F], F]] = [
        steps_option,
        id_option,
        new_option,
        click.option("--rerun", metavar="NODE", multiple=True, help="Run it again though it has a result."),
        click.option("--no-cache", is_flag=True, help="Run every cached step again, as --rerun would."),
        click.option("--dry-run", is_flag=True, help="Say what would run, and start nothing."),
        click.option("--detach", is_flag=True, help="Print the new run's id and return, leaving it going."),
        slots_option,
    ]
    for option in reversed(options):
        function = option(function)
    return function


@click.command()
@click.argument("source", metavar="ID")
@click.argument("file", required=False, type=click.Path(readable=False))
@input_option
@inputs_option
@going_options
@click.option("--reason", metavar="TEXT", help="Why, for the record.")
@json_option
@fleet_options
def fork(
    source: str,
    file: str | None,
    pairs: Sequence[str],
    inputs_file: str | None,
    reason: str | None,
    as_json: bool,
    **options: Any,
) -> int:
    """Carry an ended run on as a new run, with changed inputs or the changed document FILE.

    It first shows what will run. No committed effect is repeated, and one whose inputs have changed is
    refused as a conflict. Inputs that are not given keep their values. Exits as `run` does.
    """
    going = Going(**options)
    client, crew = _connect(going.steps, going.concurrency)
    earlier = client.run(source)
    prepared = None if file is None else client.documents.prepare(file)
    plan = prepared.plan if prepared else earlier.read(lambda view: view.program.plan)
    inputs = read_inputs(input_ports(plan.graphs[0]), pairs, inputs_file)
    continuation = earlier.continuation(
        "fork", prepared, inputs, going.rerun, reason, going.steps, no_cache=going.no_cache
    )
    return _go_on(client, crew, continuation, going, as_json)


def resume_ended(source: str, reason: str | None, going: Going, as_json: bool) -> int:
    client, crew = _connect(going.steps, going.concurrency)
    continuation = client.run(source).continuation(
        "resume", None, None, going.rerun, reason, going.steps, no_cache=going.no_cache
    )
    return _go_on(client, crew, continuation, going, as_json)


def resume_unfinished(run_id: str, reason: str | None, going: Going, as_json: bool) -> int:
    """Starts local workers for a run that was interrupted, held or paused, and follows it."""
    from chordal.reuse.staging import prepared_from

    client, crew = _connect(going.steps, going.concurrency)
    run = client.run(run_id)
    if crew:
        crew.muster(client, run.read(lambda view: prepared_from(client.engine, view)), detach=going.detach)
        crew.take_on(client, run_id)
    if run.summary().outcome == "paused":
        run.unpause(reason)
    return hand_over(client, run, crew, detach=going.detach, as_json=as_json)


@click.command()
@click.argument("source", metavar="ID|DIR")
@steps_option
@id_option
@slots_option
@json_option
@fleet_options
def replay(
    source: str, steps: Sequence[str], run_id: str | None, concurrency: int | None, as_json: bool
) -> int:
    """Run the steps of an ended run, or of a bundle, again, and compare the results.

    Effects, waits and decisions are taken from the record, and the source is only read.

    Exits 0 if the compared fields match, 1 if not, and 2 if the tool failed.
    """
    from chordal.cli.follow import follow
    from chordal.reuse.replay import Replay

    client, crew = _connect(steps, concurrency)
    again = Replay(client, source)
    if crew:
        crew.muster(client, again.prepared, detach=False)
        crew.take_on(client, run_id)
    run = again.start(run_id)
    if crew:
        crew.serve(client, run.id)
    tell(f"run {run.id}")
    follow(run, None, crew.check if crew else lambda: None)
    verdict = again.judge(run)
    (print_json if as_json else _print_verdict)(verdict)
    return int(verdict.verdict != "match")


def dry_run(
    file: str,
    steps: Sequence[str],
    pairs: Sequence[str],
    inputs_file: str | None,
    as_json: bool,
    *,
    no_cache: bool = False,
) -> int:
    client = open_client()
    prepared = client.documents.prepare(file)
    inputs = read_inputs(input_ports(prepared.plan.graphs[0]), pairs, inputs_file)
    return _report(client.dry_run(prepared, inputs, steps=steps, no_cache=no_cache), as_json)


def _connect(steps: Sequence[str], concurrency: int | None) -> tuple["Client", "LocalWorkers | None"]:
    from chordal.cli.local_workers import LocalWorkers

    stop_on_signals()
    settings = current_settings()
    if settings.url is not None:
        return open_client(settings), None
    crew = click.get_current_context().with_resource(LocalWorkers(settings, steps, concurrency))
    return open_client(crew.settings), crew


def _go_on(
    client: "Client", crew: "LocalWorkers | None", continuation: "Continuation", going: Going, as_json: bool
) -> int:
    if going.dry_run:
        return _report(continuation.forecast, as_json)
    check_new(going.run_id, going.afresh)
    if crew:
        crew.muster(client, continuation.prepared, detach=going.detach)
        if left := crew.take_on(client, going.run_id, continuation.request, afresh=going.afresh):
            return hand_over(client, left, crew, detach=going.detach, as_json=as_json)
    if not continuation.is_started(going.run_id):
        continuation.check()
        for line in _describe(continuation.forecast):
            tell(line)
    return hand_over(client, continuation.start(going.run_id), crew, detach=going.detach, as_json=as_json)


def _report(forecast: "Forecast", as_json: bool) -> int:
    if as_json:
        print_json(forecast.to_json())
    else:
        say("\n".join(_describe(forecast)))
    return int(bool(forecast.conflict))


def _describe(forecast: "Forecast") -> list[str]:
    lines = [f"{counted(len(forecast.reuse), 'result')} will be reused."]
    if forecast.keep:
        kept = f"{counted(len(forecast.keep), 'effect')} made earlier will not be repeated."
        lines = [*lines, f"Further on, {kept}"] if forecast.reuse else [kept]
    elif forecast.follow and not forecast.reuse:
        lines = ["No result can be reused before these steps have run."]
    for action, heading in _HEADINGS.items():
        found = getattr(forecast, action)
        if found or (action == "run" and not forecast.conflict):
            lines.append(f"{len(found):,} {heading}{':' if found else '.'}")
        for each in found[:_MOST_LISTED]:
            lines.append(
                "  " + one_line(each.operation if action == "follow" else f"{each.operation}  {each.why}")
            )
        if len(found) > _MOST_LISTED:
            lines.append(f"  and {len(found) - _MOST_LISTED:,} more; --dry-run --json lists them all")
    return lines


def _print_verdict(verdict: "Verdict") -> None:
    matched = verdict.verdict == "match"
    say(f"replay of {verdict.source}: {verdict.verdict}", state="ok" if matched else "failed")
    rows = [
        ("run again", counted(verdict.executed, "step")),
        ("from the record", counted(verdict.from_record, "operation")),
        ("compared", ", ".join(verdict.compared)),
        ("not compared", ", ".join(verdict.not_compared)),
    ]
    if verdict.left_out:
        rows.append(
            ("left out", f"{counted(len(verdict.left_out), 'operation')} that one run never finished")
        )
    print_table([], rows, indent="  ")
    if not matched:
        say()
        shown = verdict.differences[:_MOST_LISTED]
        print_table(
            ["operation", "field", "source", "replay"],
            [
                (each.operation or "(run)", each.field, brief(each.source), brief(each.replay))
                for each in shown
            ],
        )
        if len(verdict.differences) > len(shown):
            say(f"and {len(verdict.differences) - len(shown):,} more; --json lists them all")
