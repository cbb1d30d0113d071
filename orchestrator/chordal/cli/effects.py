"""The operators' queue of unsettled effects."""

from collections.abc import Sequence
from typing import Any

import click

from chordal.cli.action_report import note_if_idle, print_results
from chordal.cli.decisions import iteration_option
from chordal.cli.inspect import workflow_option
from chordal.cli.options import fleet_options, json_option, open_client
from chordal.cli.output import counted, duration, print_json, print_table, say
from chordal.cli.values import output_option, split_pairs
from chordal.client import typed_outputs
from chordal.client.client import Client
from chordal.client.run import Run
from chordal.client.selection import Acted, act_on_each
from chordal.engine.arguments import require_reason
from chordal.history.worklists import UnsettledEffect, matching
from chordal_shared.errors import Refused

reason_option = click.option("--reason", metavar="TEXT", required=True, help="How you know, for the record.")
node_option = click.option("--node", metavar="NODE", help="Only effects of this node.")
target_option = click.option("--target", metavar="TEXT", help="Only effects whose target contains this.")


@click.command()
@click.argument("run_id", metavar="[ID]", required=False)
@workflow_option
@node_option
@target_option
@json_option
@fleet_options
def effects(
    run_id: str | None, workflow: str | None, node: str | None, target: str | None, as_json: bool
) -> None:
    """List every unsettled effect, in the fleet or in one run, with the command that settles it."""
    client = open_client()
    found = matching(_select(client, run_id, workflow, target), node)
    if run_id and not found:
        client.run(run_id).require_node(node)
    if as_json:
        print_json(found)
        return
    for effect in found:
        state = "held" if effect.held and effect.status != "conflict" else effect.status
        say(f"{effect.run}  {effect.operation}  attempt {effect.attempt}: {state}", state=state)
        rows = {
            "key": effect.key,
            "target": effect.target,
            "age": None if effect.age is None else duration(effect.age),
            "cause": effect.cause and f"{effect.cause.code} {effect.cause.message}",
            "verdicts": "; ".join(effect.verdicts) or "none",
            "why": effect.held or "the reconciler is still at work on it",
            "may still send": ", ".join(effect.senders),
        }
        print_table([], (row for row in rows.items() if row[1]), indent="  ")
        say(f"  {effect.command}\n")
    if not found:
        say("No effect is unsettled.")


@click.command()
@click.argument("run_id", metavar="ID", required=False)
@click.argument("name", metavar="NODE", required=False)
@click.option("--committed", is_flag=True, help="It happened. The step succeeds with the outputs given.")
@output_option
@click.option("--absent", is_flag=True, help="It did not happen, and no longer can.")
@click.option("--failed", is_flag=True, help="Give up: the step fails, and its effect may exist.")
@click.option("--acknowledge", is_flag=True, help="Take a conflict off the queue. It stays on record.")
@reason_option
@iteration_option
@click.option(
    "--attempt", type=click.IntRange(1), metavar="N", help="Refuse unless this is the attempt in doubt."
)
@click.option("--all", "every", is_flag=True, help="Every held effect that matches ID, NODE and the filters.")
@workflow_option
@node_option
@target_option
@json_option
@fleet_options
def resolve(
    run_id: str | None,
    name: str | None,
    pairs: Sequence[str],
    reason: str,
    iteration: Sequence[int],
    attempt: int | None,
    every: bool,
    workflow: str | None,
    node: str | None,
    target: str | None,
    as_json: bool,
    **verdicts: bool,
) -> int:
    """Say what became of an unknown effect, having asked the remote system.

    NODE is an operation, such as 'each[3]/pay', or a node's id if only one of its iterations is unsettled.
    """
    settler = _Settler(verdicts, pairs, reason)
    name, filtered = name or node, bool(workflow or target)
    if not (run_id or name or filtered) if every else (filtered or not run_id or not name):
        raise click.UsageError("give ID and NODE; or --all, with ID, --workflow, --node or --target")
    client = open_client()
    if every:
        found = matching(_select(client, run_id, workflow, target), name, iteration or None)
        results = settler.settle_all(
            client, [effect for effect in found if attempt in (None, effect.attempt)]
        )
    else:
        assert run_id and name
        results = [Acted(run_id, settler.settle(client.run(run_id), name, attempt, iteration or None))]
    status = print_results(results, settler.done, as_json)
    if run_id:
        note_if_idle(client, run_id)
    return status


class _Settler:
    def __init__(self, verdicts: dict[str, bool], pairs: Sequence[str], reason: str) -> None:
        chosen = [verdict for verdict, given in verdicts.items() if given]
        if len(chosen) != 1:
            raise click.UsageError("give one of --committed, --absent, --failed and --acknowledge")
        if pairs and chosen != ["committed"]:
            raise click.UsageError("--output goes only with --committed")
        require_reason(reason)
        self._verdict: Any = chosen[0]
        self._texts, self._reason = split_pairs(pairs, "output"), reason
        self._is_for_conflicts = self._verdict == "acknowledge"
        self.done = "acknowledged" if self._is_for_conflicts else f"resolved as {self._verdict}"

    def settle(self, run: Run, name: str, attempt: int | None, iteration: Sequence[int] | None = None) -> str:
        if self._is_for_conflicts:
            return run.acknowledge(name, reason=self._reason, attempt=attempt, iteration=iteration)
        operation = run.find_effect(name, iteration)
        outputs = typed_outputs.for_operation(run, operation, self._texts)
        return run.resolve(operation, self._verdict, outputs, reason=self._reason, attempt=attempt)

    def settle_all(self, client: Client, found: Sequence[UnsettledEffect]) -> list[Acted]:
        """Those that are not held are left to the reconciler: the operator may never have seen them."""
        held = [e for e in found if e.held and (e.status == "conflict") == self._is_for_conflicts]
        if not held:
            raise Refused(
                f"no {'open conflict' if self._is_for_conflicts else 'held effect'} matches", code="CH-1021"
            )
        return act_on_each(
            ((Acted(effect.run, effect.operation), effect) for effect in held),
            lambda effect: self.settle(Run(client, effect.run), effect.operation, effect.attempt),
        )


@click.command()
@click.argument("name", metavar="[HOST|WORKER]", required=False)
@click.option("--restore", is_flag=True, help="Everything that ran before Redis was restored from a backup.")
@reason_option
@json_option
@fleet_options
def attest(name: str | None, restore: bool, reason: str, as_json: bool) -> None:
    """Give your word that a host or a worker is gone for good, for all of its effects at once.

    Their probes may then take "not found" as final, and send again. If it is only frozen or cut off, an
    effect can be repeated. `chordal effects` shows who may still send.
    """
    if bool(name) == restore:
        raise click.UsageError("give either a host or worker, or --restore")
    attested = open_client().attest(name, restore=restore, reason=reason)
    if as_json:
        print_json(attested)
        return
    say(f"Recorded as gone: {', '.join(attested.slots)}")
    say(
        f"This bears on {counted(len(attested.effects), 'unsettled effect')}. "
        "Any with no probe still needs `chordal resolve`."
    )


def _select(
    client: Client, run_id: str | None, workflow: str | None, target: str | None
) -> list[UnsettledEffect]:
    found = client.effects(run_id)
    if run_id is not None and not found:
        client.run(run_id)
    return [
        e for e in found if workflow in (None, e.workflow) and (target is None or target in (e.target or ""))
    ]
