"""What a command prints once it has acted on runs."""

from collections.abc import Mapping, Sequence

from chordal.cli.output import echo_err, one_line, show
from chordal.cli.status_report import how_to_carry_on
from chordal.client.client import Client
from chordal.client.selection import ActionResult
from chordal.engine.dispatch.local_queues import serving
from chordal.history.commands import command
from chordal.witness.survivors import surviving_workers


def print_results(results: Sequence[ActionResult], done: str | Mapping[str, str]) -> int:
    """Prints a line for each, and returns 1 if any was refused. `done` says what was done, or does by run."""
    lines = []
    for result in results:
        if result.refusal:
            outcome = f"refused: {result.code} {result.refusal}"
        else:
            outcome = done if isinstance(done, str) else done[result.run]
        lines.append(one_line(f"{' '.join(filter(None, (result.run, result.operation)))}: {outcome}"))
    show(results, "\n".join(lines) or "Nothing matches.")
    return int(any(result.refusal for result in results))


def note_if_no_worker(client: Client, run_id: str) -> None:
    """Says so if, in local mode, no worker is there to take up the work that an action has released."""
    ledger = client.engine.ledger
    if (
        ledger.settings.local
        and client.run(run_id).summary().outcome == "running"
        and not serving(ledger, surviving_workers(ledger), run_id)
    ):
        up = command("up", options="--steps MODULE")
        echo_err(f"No worker is running: {how_to_carry_on(run_id)}, as does `{up}`.")
