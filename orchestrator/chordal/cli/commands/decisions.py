"""Commands that answer what a run waits for: events and decisions."""

from collections.abc import Iterator, Sequence
from typing import Any

import click

from chordal.cli.action_report import note_if_no_worker, print_results
from chordal.cli.options import (
    fleet_command,
    iteration_option,
    open_client,
    search_option,
    sort_option,
    workflow_option,
)
from chordal.cli.output import echo, print_details, short_json, show
from chordal.cli.run_ids import RUN_ID
from chordal.cli.values import output_option, split_pairs
from chordal.client import answers
from chordal.client.selection import ActionResult
from chordal.history.worklists import Question
from chordal.rules.approvals import TIME_FORMAT, listed


@fleet_command
@click.argument("run_id", metavar="ID", type=RUN_ID)
@click.argument("event")
@output_option
def signal(run_id: str, event: str, pairs: Sequence[str]) -> None:
    """Send a run an event. It may come before the run waits for it; if it comes twice, the first stands."""
    client = open_client()
    first = answers.signal(client.run(run_id), event, split_pairs(pairs, "output"))
    done = f"signalled {event}" if first else f"{event} had been signalled, and that stands"
    show({"run": run_id, "event": event, "first": first}, f"{run_id}: {done}")
    note_if_no_worker(client, run_id)


@fleet_command
@click.argument("run_id", metavar="ID", type=RUN_ID)
@click.argument("node")
@output_option
@iteration_option
@click.option(
    "--shown", metavar="DIGEST", help="Refuse unless the node's inputs are those that `inbox` showed."
)
def decide(run_id: str, node: str, pairs: Sequence[str], iteration: Sequence[str], shown: str | None) -> None:
    """Answer a human node, with a value for each of its outputs.

    NODE is an operation, such as 'each[3]/review', or a node's id if only one of its iterations waits.
    """
    client = open_client()
    run, texts = client.run(run_id), split_pairs(pairs, "output")
    operation = run.find_question(node, iteration or None)
    operation = run.decide(operation, answers.outputs_of(run, operation, texts), shown=shown)
    print_results([ActionResult(run_id, operation)], "decided")
    note_if_no_worker(client, run_id)


@fleet_command
@click.argument("run_id", metavar="[ID]", type=RUN_ID, required=False)
@click.option("--approver", metavar="NAME", help="Only the decisions that this person may make now.")
@workflow_option
@click.option("--node", metavar="NODE", help="Only the questions of this node.")
@search_option
@sort_option("since, deadline, run, operation or workflow")
def inbox(run_id: str | None, sort: str, **filters: Any) -> None:
    """List the decisions that wait for a person, with what each shows and how to answer it."""
    client = open_client()
    questions = client.inbox(None if run_id is None else client.run(run_id).id, sort=sort, **filters)
    if_none = "No decision that is waiting matches." if any(filters.values()) else "No decision is waiting."
    show(questions, _print_questions if questions else if_none)


def _print_questions(questions: list[Question]) -> None:
    for question in questions:
        echo(f"{question.run}  {question.operation}")
        inputs = [(name, short_json(value, 2000)) for name, value in question.inputs.items()]
        asked = ", ".join(f"{port.name}: {port.type or 'text'}" for port in question.outputs)
        print_details(
            [*inputs, ("(asks for)", asked or "no values"), *_terms(question), ("(shown)", question.shown)]
        )
        echo(f"  {question.command}\n")


def _terms(question: Question) -> Iterator[tuple[str, str]]:
    if question.name or question.description:
        yield "(about)", ": ".join(filter(None, (question.name, question.description)))
    if question.approvers:
        yield "(approvers)", listed(question.approvers)
    if question.barred:
        yield "(may not answer)", listed(question.barred)
    for each in question.escalations:
        yield (
            "(escalates)",
            f"at {each.at:{TIME_FORMAT}}" + f", to {listed(each.approvers)}" * bool(each.approvers),
        )
    if question.deadline:
        yield "(deadline)", f"{question.deadline:{TIME_FORMAT}}"
