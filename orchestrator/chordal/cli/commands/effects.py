"""Commands that list and settle the effects whose outcome is in doubt."""

from collections.abc import Sequence
from typing import Any

import click

from chordal.cli.action_report import note_if_no_worker, print_results
from chordal.cli.options import (
    fleet_command,
    iteration_option,
    open_client,
    required_reason_option,
    search_option,
    sort_option,
    workflow_option,
)
from chordal.cli.output import duration, echo, plural, print_details, show
from chordal.cli.run_ids import RUN_ID
from chordal.cli.values import output_option, split_pairs
from chordal.client import answers
from chordal.client.client import Client
from chordal.client.run import Run
from chordal.client.selection import ActionResult, apply_to_effects
from chordal.engine.arguments import require_reason
from chordal.history.worklists import Iteration, UnsettledEffect, matching
from chordal_shared.errors import Refused

node_option = click.option("--node", metavar="NODE", help="Only effects of this node.")
target_option = click.option("--target", metavar="TEXT", help="Only effects whose target contains this.")


@fleet_command
@click.argument("run_id", metavar="[ID]", type=RUN_ID, required=False)
@workflow_option
@node_option
@target_option
@search_option
@click.option("--state", type=click.Choice(["held", "unknown", "conflict"]), help="Only those in this state.")
@sort_option("since, target, run, operation or workflow")
def effects(run_id: str | None, node: str | None, target: str | None, sort: str, **filters: Any) -> None:
    """List every unsettled effect, in the fleet or in one run, with the command that settles it."""
    client = open_client()
    found = matching(_select(client, run_id, target, sort=sort, **filters), node)
    if run_id and not found:
        client.run(run_id).require_node(node)
    is_narrowed = node or target or any(filters.values())
    if_none = "No unsettled effect matches." if is_narrowed else "No effect is unsettled."
    show(found, _print_effects if found else if_none)


def _print_effects(found: list[UnsettledEffect]) -> None:
    for effect in found:
        state = "held" if effect.held and effect.status != "conflict" else effect.status
        echo(f"{effect.run}  {effect.operation}  attempt {effect.attempt}: {state}", state=state)
        rows = {
            "key": effect.key,
            "target": effect.target,
            "age": None if effect.age is None else duration(effect.age),
            "cause": effect.cause and f"{effect.cause.code} {effect.cause.message}",
            "verdicts": "; ".join(effect.verdicts) or "none",
            "why": effect.held or "a probe or a resend may still settle it",
            "may still send": ", ".join(effect.senders),
        }
        print_details(row for row in rows.items() if row[1])
        echo(f"  {effect.command}\n")


@fleet_command
@click.argument("run_id", metavar="ID", type=RUN_ID, required=False)
@click.argument("name", metavar="NODE", required=False)
@click.option("--committed", is_flag=True, help="It happened. The step succeeds with the outputs given.")
@output_option
@click.option("--absent", is_flag=True, help="It did not happen, and no longer can.")
@click.option("--failed", is_flag=True, help="Give up: the step fails, and its effect may exist.")
@click.option("--acknowledge", is_flag=True, help="Take a conflict off the list. It stays on record.")
@required_reason_option
@iteration_option
@click.option(
    "--attempt", type=click.IntRange(1), metavar="N", help="Refuse unless this is the attempt in doubt."
)
@click.option("--all", "every", is_flag=True, help="Every held effect that matches ID, NODE and the filters.")
@workflow_option
@node_option
@target_option
@search_option
def resolve(
    run_id: str | None,
    name: str | None,
    pairs: Sequence[str],
    reason: str,
    iteration: Sequence[str],
    attempt: int | None,
    every: bool,
    workflow: str | None,
    node: str | None,
    target: str | None,
    search: str,
    **flags: bool,
) -> int:
    """Say what became of an unknown effect, having asked the remote system.

    NODE is an operation, such as 'each[3]/pay', or a node's id if only one of its iterations is unsettled.
    """
    resolution = _chosen_resolution(flags, pairs)
    require_reason(reason)
    texts = split_pairs(pairs, "output")
    name, filtered = name or node, bool(workflow or target or search.strip())
    if not (run_id or name or filtered) if every else (filtered or not run_id or not name):
        raise click.UsageError(
            "give ID and NODE; or --all, with ID, --workflow, --node, --target or --search"
        )
    client, is_conflict = open_client(), resolution == "acknowledge"

    def settle(run: Run, name: str, attempt: int | None, iteration: Iteration = None) -> str:
        if is_conflict:
            return run.acknowledge(name, reason=reason, attempt=attempt, iteration=iteration)
        operation = run.find_effect(name, iteration)
        outputs = answers.outputs_of(run, operation, texts)
        return run.resolve(operation, resolution, outputs, reason=reason, attempt=attempt)

    if every:
        found = _select(client, run_id, target, workflow=workflow, search=search)
        found = matching(found, name, iteration or None)
        # One that is not held is left to the reconciler: the operator may never have seen it.
        held = [e for e in found if e.held and (e.status == "conflict") == is_conflict]
        if not (held := [effect for effect in held if attempt in (None, effect.attempt)]):
            raise Refused(f"no {'open conflict' if is_conflict else 'held effect'} matches", code="CH-1021")
        results = apply_to_effects(client, held, settle)
    else:
        assert run_id and name
        results = [ActionResult(run_id, settle(client.run(run_id), name, attempt, iteration or None))]
    status = print_results(results, "acknowledged" if is_conflict else f"resolved as {resolution}")
    if run_id:
        note_if_no_worker(client, run_id)
    return status


def _chosen_resolution(flags: dict[str, bool], pairs: Sequence[str]) -> Any:
    chosen = [name for name, given in flags.items() if given]
    if len(chosen) != 1:
        raise click.UsageError("give one of --committed, --absent, --failed and --acknowledge")
    if pairs and chosen != ["committed"]:
        raise click.UsageError("--output goes only with --committed")
    return chosen[0]


@fleet_command
@click.argument("name", metavar="[HOST|WORKER]", required=False)
@click.option("--restore", is_flag=True, help="Everything that ran before Redis was restored from a backup.")
@required_reason_option
def attest(name: str | None, restore: bool, reason: str) -> None:
    """Give your word that a host or a worker is gone for good, for all of its effects at once.

    Their probes may then take "not found" as final, and send again. If it is only frozen or cut off, an
    effect can be repeated. `chordal effects` shows who may still send.
    """
    if bool(name) == restore:
        raise click.UsageError("give either a host or worker, or --restore")
    attested = open_client().attest(name, restore=restore, reason=reason)
    show(
        attested,
        f"Recorded as gone: {', '.join(attested.slots)}\n"
        f"This bears on {plural(len(attested.effects), 'unsettled effect')}. "
        "Any with no probe still needs `chordal resolve`.",
    )


def _select(client: Client, run_id: str | None, target: str | None, **filters: Any) -> list[UnsettledEffect]:
    found = client.effects(run_id, **filters)
    if run_id is not None and not found:
        client.run(run_id)
    return [effect for effect in found if target is None or target in (effect.target or "")]
