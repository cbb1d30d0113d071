"""Commands that answer what a run waits for: events and decisions."""

from collections.abc import Sequence

import click

from chordal.cli.action_report import note_if_idle, print_results
from chordal.cli.options import fleet_options, json_option, open_client
from chordal.cli.output import brief, print_json, print_table, say
from chordal.cli.values import output_option, split_pairs
from chordal.client import typed_outputs
from chordal.client.selection import Acted

iteration_option = click.option(
    "--iteration", type=click.IntRange(0), metavar="N", multiple=True,
    help="Which iteration, from 0. Repeat it for nested loops, outermost first.",
)  # fmt: skip


@click.command()
@click.argument("run_id", metavar="ID")
@click.argument("event")
@output_option
@json_option
@fleet_options
def signal(run_id: str, event: str, pairs: Sequence[str], as_json: bool) -> None:
    """Send a run an event. It may come before the run waits for it; if it comes twice, the first stands."""
    client = open_client()
    run = client.run(run_id)
    first = run.signal(event, typed_outputs.for_event(run, event, split_pairs(pairs, "output")))
    if as_json:
        print_json({"run": run_id, "event": event, "first": first})
    else:
        say(
            f"{run_id}: signalled {event}"
            if first
            else f"{run_id}: {event} had been signalled, and that stands"
        )
    note_if_idle(client, run_id)


@click.command()
@click.argument("run_id", metavar="ID")
@click.argument("node")
@output_option
@iteration_option
@click.option(
    "--shown", metavar="DIGEST", help="Refuse unless the node's inputs are those that `inbox` showed."
)
@json_option
@fleet_options
def decide(
    run_id: str, node: str, pairs: Sequence[str], iteration: Sequence[int], shown: str | None, as_json: bool
) -> None:
    """Answer a human node, with a value for each of its outputs.

    NODE is an operation, such as 'each[3]/review', or a node's id if only one of its iterations waits.
    """
    client = open_client()
    run = client.run(run_id)
    operation = run.find_question(node, iteration or None)
    outputs = typed_outputs.for_operation(run, operation, split_pairs(pairs, "output"))
    run.decide(operation, outputs, shown=shown)
    print_results([Acted(run_id, operation)], "decided", as_json)
    note_if_idle(client, run_id)


@click.command()
@click.argument("run_id", metavar="[ID]", required=False)
@json_option
@fleet_options
def inbox(run_id: str | None, as_json: bool) -> None:
    """List the decisions that wait for a person, with what each shows and how to answer it."""
    client = open_client()
    questions = client.inbox(None if run_id is None else client.run(run_id).id)
    if as_json:
        print_json(questions)
        return
    for question in questions:
        say(f"{question.run}  {question.operation}")
        rows = [(name, brief(value, 2000)) for name, value in question.inputs.items()]
        rows.append(
            (
                "(asks for)",
                ", ".join(f"{port.name}: {port.type or 'text'}" for port in question.outputs) or "no values",
            )
        )
        rows.append(("(shown)", question.shown))
        print_table([], rows, indent="  ")
        say(f"  {question.command}\n")
    if not questions:
        say("No decision is waiting.")
