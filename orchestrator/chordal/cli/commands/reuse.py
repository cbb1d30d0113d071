"""Commands that build a new run on one that has ended. `resume` is with `pause`, in `control.py`."""

from collections.abc import Sequence
from typing import Any

import click

from chordal.cli.launch import Launcher, concurrency_option, continuation_options, id_option
from chordal.cli.options import PATH, fleet_command, reason_option, steps_option
from chordal.cli.output import echo, echo_err, plural, print_details, print_table, short_json, show
from chordal.cli.progress import wait_with_progress
from chordal.cli.references import find_document, with_own_steps
from chordal.cli.run_ids import RUN_ID, RUN_ID_OR_FOLDER
from chordal.cli.values import input_options, read_inputs
from chordal.reuse.comparison import ReplayVerdict
from chordal.reuse.replay import Replay

_MOST_DIFFERENCES = 50


@fleet_command
@click.argument("source", metavar="ID", type=RUN_ID)
@click.argument("file", required=False, type=PATH)
@input_options
@continuation_options
@reason_option
def fork(
    source: str,
    file: str | None,
    pairs: Sequence[str],
    inputs_file: str | None,
    reason: str | None,
    **options: Any,
) -> int:
    """Carry an ended run on as a new run, with changed inputs or the changed document FILE.

    It first shows what will run. No committed effect is repeated, and one whose inputs have changed is
    refused as a conflict. Inputs that are not given keep their values. Exits as `run` does.
    """
    launcher = Launcher(**options)
    launcher.steps = with_own_steps(launcher.steps, file)
    launcher.prepare_workers()
    earlier = launcher.client.run(source)
    prepared = None if file is None else launcher.client.documents.prepare(find_document(file))
    plan = prepared.plan if prepared else earlier.read(lambda view: view.program.plan)
    inputs = read_inputs(plan, pairs, inputs_file)
    return launcher.continue_run(earlier, "fork", reason, prepared, inputs)


@fleet_command
@click.argument("source", metavar="ID|DIR", type=RUN_ID_OR_FOLDER)
@steps_option
@id_option
@concurrency_option
def replay(source: str, **options: Any) -> int:
    """Run the steps of an ended run, or of a bundle, again, and compare the results.

    Effects, waits and decisions are taken from the record, and the source is only read.

    Exits 0 if the compared fields match, 1 if not, and 2 if the tool failed.
    """
    launcher = Launcher(**options)
    launcher.prepare_workers()
    client = launcher.client
    again = Replay(client.engine, source)
    launcher.provide_workers(again.prepared)
    run = client.run(again.submit(client.admission, client.by, launcher.run_id))
    if launcher.workers:
        launcher.workers.assign_run(run.id)
    echo_err(f"run {run.id}")
    wait_with_progress(run, launcher.workers)
    verdict = again.compare(run.id)
    show(verdict, _print_comparison)
    return int(verdict.verdict != "match")


def _print_comparison(verdict: ReplayVerdict) -> None:
    matched = verdict.verdict == "match"
    echo(f"replay of {verdict.source}: {verdict.verdict}", state="ok" if matched else "failed")
    rows = [
        ("run again", plural(verdict.executed, "step")),
        ("from the record", plural(verdict.from_record, "operation")),
        ("compared", ", ".join(verdict.compared)),
        ("not compared", ", ".join(verdict.not_compared)),
    ]
    if verdict.left_out:
        rows.append(("left out", f"{plural(len(verdict.left_out), 'operation')} that one run never finished"))
    print_details(rows)
    if not matched:
        echo()
        differences = [
            (found.operation or "(run)", found.field, short_json(found.source), short_json(found.replay))
            for found in verdict.differences[:_MOST_DIFFERENCES]
        ]
        print_table(["operation", "field", "source", "replay"], differences)
        if unshown := len(verdict.differences) - len(differences):
            echo(f"and {unshown:,} more; --json lists them all")
