"""Starts a run, and waits for one."""

import math
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from chordal.cli.options import current_settings, fleet_options, json_option, open_client, steps_option
from chordal.cli.output import print_json, say, tell
from chordal.cli.program import Interrupted
from chordal.cli.report import exit_status, print_status
from chordal.cli.values import input_option, inputs_option, read_inputs
from chordal.engine.sources import read_document
from chordal.history.commands import command, follow_or_cancel
from chordal_shared import identities
from chordal_shared.errors import ChordalError, Unavailable

if TYPE_CHECKING:
    from chordal.cli.local_workers import LocalWorkers
    from chordal.client.client import Client
    from chordal.client.run import Run

_MOST_WARNINGS = 10
_OUTAGE_SECONDS = 60.0

slots_option = click.option(
    "-c", "--concurrency", type=click.IntRange(1, 1024), metavar="N",
    help="How many steps local mode runs at once.  [default: 8 to 32, as the workflow is wide]",
)  # fmt: skip
new_option = click.option(
    "--new", "afresh", is_flag=True, help="Start another run, though this command was interrupted before."
)


def _not_nan(context: click.Context, option: click.Parameter, seconds: float | None) -> float | None:
    if seconds is not None and math.isnan(seconds):
        raise click.BadParameter("nan is not a number of seconds.")
    return seconds


timeout_option = click.option(
    "--timeout", type=click.FloatRange(0), callback=_not_nan, metavar="SECONDS",
    help="Give up after this long, with status 2.",
)  # fmt: skip


def stop_on_signals() -> None:
    """SIGTERM acts as Ctrl-C does, and Ctrl-C works though a shell started the command in the background."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


@click.command()
@click.argument("file", type=click.Path(readable=False))
@steps_option
@input_option
@inputs_option
@click.option(
    "--id", "run_id", metavar="ID", help="The run's id. The same id and inputs carry on the same run."
)
@new_option
@click.option("--detach", is_flag=True, help="Print the run's id and return, leaving it going.")
@click.option("--dry-run", is_flag=True, help="Say what would run and what the cache has, and start nothing.")
@click.option("--no-cache", is_flag=True, help="Run every cached step, and replace what the cache holds.")
@slots_option
@json_option
@fleet_options
def run(
    file: str,
    steps: Sequence[str],
    pairs: Sequence[str],
    inputs_file: str | None,
    run_id: str | None,
    afresh: bool,
    detach: bool,
    dry_run: bool,
    no_cache: bool,
    concurrency: int | None,
    as_json: bool,
) -> int:
    """Run a workflow, showing its progress.

    In local mode this starts a private Redis and workers with your --steps, and stops them afterwards.
    If it is interrupted there, the same command carries the run on. A fleet's workers have their own steps.

    Exits 0 if the run succeeded; 1 if it failed, was compensated or cancelled, or is invalid; 2 if the tool
    failed; 3 if it is held.
    """
    check_new(run_id, afresh)
    if dry_run:
        from chordal.cli import reuse

        return reuse.dry_run(file, steps, pairs, inputs_file, as_json, no_cache=no_cache)
    stop_on_signals()
    settings = current_settings()
    source = read_document(file, settings.max_document_bytes)
    if run_id is not None:
        identities.check_run_id(run_id)
    crew = None
    if settings.url is None:
        from chordal.cli.local_workers import LocalWorkers

        crew = click.get_current_context().with_resource(LocalWorkers(settings, steps, concurrency))
        settings = crew.settings
        if not detach:
            crew.start_early()
    elif steps or concurrency:
        tell("note: --steps and -c are for local mode; the fleet's workers run their own steps")

    from chordal.engine.submission import checked_inputs, identity_of
    from chordal.rules.ports import input_ports

    client = open_client(settings)
    prepared = client.documents.prepare_source(*source)
    for warning in prepared.warnings[:_MOST_WARNINGS]:
        tell(warning)
    inputs = read_inputs(input_ports(prepared.plan.graphs[0]), pairs, inputs_file)
    texts, left = checked_inputs(prepared, inputs), None
    if crew:
        crew.muster(client, prepared, detach=detach)
        words = [
            *(path and os.fsencode(os.path.realpath(path)) for path in (file, inputs_file)),
            sorted(pairs),
        ]
        left = crew.take_on(client, run_id, [identity_of(prepared, texts)], words, afresh=afresh)
    try:
        submitted = left or client.submit(prepared, inputs, run_id, no_cache=no_cache)
    except KeyboardInterrupt:
        raise Interrupted(
            "Interrupted while submitting. `chordal runs` shows whether the run exists."
        ) from None
    return hand_over(client, submitted, crew, detach=detach, as_json=as_json)


def check_new(run_id: str | None, afresh: bool) -> None:
    if afresh and run_id is not None:
        raise click.UsageError("give --new or --id, and not both: the same id is always the same run")


def hand_over(
    client: "Client", submitted: "Run", crew: "LocalWorkers | None", *, detach: bool, as_json: bool
) -> int:
    """Follows a run that has just been started, or leaves it going."""
    if crew:
        crew.serve(client, submitted.id)
    if not detach:
        tell(f"run {submitted.id}")
        return see_through(client, submitted, crew, as_json=as_json)
    if crew and crew.is_needed:
        tell(f"Process {crew.detach(submitted.id)} keeps workers going until the run ends or is held.")
    elif crew:
        _forget_interruptions(client, submitted)
    if as_json:
        print_json(submitted.status())
    else:
        say(submitted.id)
        tell(follow_or_cancel(submitted.id))
    return 0


@click.command()
@click.argument("run_id", metavar="ID")
@timeout_option
@json_option
@fleet_options
def wait(run_id: str, timeout: float | None, as_json: bool) -> int:
    """Wait until a run ends or is held, and exit as `run` does. It starts no workers."""
    stop_on_signals()
    client = open_client()
    return see_through(client, client.run(run_id), None, as_json=as_json, timeout=timeout)


@click.command()
@click.argument("run_id", metavar="ID")
@steps_option
@slots_option
@click.option("--crew", "inherited", type=(str, int), required=True, hidden=True)
def carry(run_id: str, steps: Sequence[str], concurrency: int | None, inherited: tuple[str, int]) -> int:
    """Keep local workers going until a run ends or is held. `run --detach` starts this."""
    from chordal.cli.local_workers import LocalWorkers

    stop_on_signals()
    crew = click.get_current_context().with_resource(
        LocalWorkers(current_settings(), steps, concurrency, inherited)
    )
    client = open_client(crew.settings)
    found = client.run(run_id)
    crew.start_for(found.read(lambda view: view.program.plan))
    return see_through(client, found, crew, as_json=False)


def see_through(
    client: "Client", run: "Run", crew: "LocalWorkers | None", *, as_json: bool, timeout: float | None = None
) -> int:
    try:
        from chordal.cli.follow import follow

        if crew:
            crew.ask_probes_again(client, run)
        else:
            client.engine.ledger.connection.patience = min(timeout or _OUTAGE_SECONDS, _OUTAGE_SECONDS)
        status = follow(run, timeout, crew.check) if crew else follow(run, timeout)
    except Unavailable as error:
        if crew:
            raise
        left = f"\nRun {run.id!r} has not been cancelled. {follow_or_cancel(run.id)}"
        raise Unavailable(error.message + left, code=error.code) from None
    except TimeoutError as error:
        raise ChordalError(str(error), code="CH-1033") from None
    except KeyboardInterrupt:
        if crew and crew.workers:
            but = " without --new" if click.get_current_context().params.get("afresh") else ""
            raise Interrupted(
                f"Interrupted. Run {run.id!r} is kept: the same command{but} carries it on, "
                f"and `{command('cancel', run.id)}` ends it."
            ) from None
        raise Interrupted(f"Interrupted. Run {run.id!r} is still going. {follow_or_cancel(run.id)}") from None
    if client.engine.ledger.settings.local and status.evidence in ("completed", "partial"):
        from chordal.maintenance.sealer import try_to_seal

        status.evidence = "finalized" if try_to_seal(client.engine, run.id) else status.evidence
    print_status(status, as_json=as_json, client=client)
    if client.engine.ledger.settings.local and status.outcome != "held":
        with suppress(BrokenPipeError):
            sys.stdout.flush()
        _forget_interruptions(client, run)
    _report_before_leaving(client)
    return exit_status(status.outcome)


def _forget_interruptions(client: "Client", run: "Run") -> None:
    from chordal.cli.interruptions import forget

    forget(client, run.id)


def _report_before_leaving(client: "Client") -> None:
    """Local mode's workers, which send the webhook and the traces, stop with this command."""
    settings = client.engine.ledger.settings
    if settings.local and (settings.webhook or settings.otlp_endpoint):
        from chordal.maintenance.monitoring.duties import finish_reporting

        if not finish_reporting(client.engine):
            tell("note: a webhook call or a trace is unsent, and is tried again when workers next run")
