"""What a command says once it has acted on runs."""

from collections.abc import Sequence

from chordal.cli.output import one_line, print_json, say, tell
from chordal.client.client import Client
from chordal.client.selection import Acted
from chordal.history.commands import command


def print_results(results: Sequence[Acted], done: str, as_json: bool) -> int:
    """Returns 1 if any was refused."""
    if as_json:
        print_json(results)
    elif not results:
        say("Nothing matches.")
    for result in () if as_json else results:
        outcome = f"refused: {result.code} {result.refusal}" if result.refusal else done
        say(one_line(f"{' '.join(filter(None, (result.run, result.operation)))}: {outcome}"))
    return int(any(result.refusal for result in results))


def note_if_idle(client: Client, run_id: str) -> None:
    """In local mode there may be no worker to take up what an action has released."""
    from chordal.cli.report import carry_on
    from chordal.engine.dispatch.local_queues import serving
    from chordal.witness.survivors import surviving_workers

    ledger = client.engine.ledger
    if (
        ledger.settings.local
        and client.run(run_id).summary().outcome == "running"
        and not serving(ledger, surviving_workers(ledger), run_id)
    ):
        tell(
            f"No worker is running: {carry_on(run_id)}, as does `{command('up', options='--steps MODULE')}`."
        )
