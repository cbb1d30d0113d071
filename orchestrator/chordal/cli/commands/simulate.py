"""The command that runs a workflow with scripted steps."""

from collections.abc import Sequence
from pathlib import Path

import click

from chordal.cli.options import PATH, current_settings, offline_command, wants_json
from chordal.cli.output import duration, echo, print_table
from chordal.cli.references import find_document
from chordal.cli.status_report import exit_status, print_status
from chordal.cli.values import input_options, read_inputs
from chordal.engine.documents import Documents
from chordal.testing.simulation import Simulation


@offline_command
@click.argument("file", type=PATH)
@click.option(
    "--scenario",
    metavar="F",
    type=click.Path(readable=False, path_type=Path),
    help="Lines such as `classify ok confidence=0.7`, `pay@1 fail unavailable` and `review timeout`.",
)
@input_options
@click.option("--trace", "with_trace", is_flag=True, help="List every change of state, at its virtual time.")
def simulate(
    file: str, scenario: Path | None, pairs: Sequence[str], inputs_file: str | None, with_trace: bool
) -> int:
    """Run a workflow with scripted steps and a virtual clock. It needs no server.

    Whatever the scenario leaves out succeeds with default outputs.

    Exits 0 if the run succeeded; 1 if it did not, or is invalid; 2 if the scenario is wrong.
    """
    settings = current_settings()
    prepared = Documents(settings).prepare(find_document(file))
    inputs = read_inputs(prepared.plan, pairs, inputs_file)
    simulation = Simulation(prepared, scenario, inputs, settings=settings)
    result = simulation.finish()
    if with_trace and not wants_json():
        _print_moves(simulation)
    print_status(result)
    if not wants_json():
        echo(f"\n{duration(result.seconds)} passed on the virtual clock.")
        echo("\n".join(result.notes))
    return exit_status(result.outcome)


def _print_moves(simulation: Simulation) -> None:
    events = simulation.run.trace()
    rows = (
        (
            duration(event["time"] - events[0]["time"]),
            event["operation"],
            event["from"],
            event["to"],
            event.get("errorClass") or event.get("routed") or "",
        )
        for event in events
        if "to" in event
    )
    print_table(["after", "node", "from", "to", "detail"], rows)
    echo()
