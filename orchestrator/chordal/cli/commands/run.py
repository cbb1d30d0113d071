"""Commands that start a run and wait for one."""

import math
import os
from collections.abc import Sequence
from typing import Any

import click

from chordal.cli.forecast_report import print_forecast
from chordal.cli.launch import Launcher, concurrency_option, follow_and_report, new_option
from chordal.cli.local_workers import LocalWorkers, stand_by
from chordal.cli.options import PATH, current_settings, fleet_command, group_option, open_client, steps_option
from chordal.cli.output import echo_err
from chordal.cli.program import CommandInterrupted, stop_on_signals
from chordal.cli.references import find_document, with_own_steps
from chordal.cli.run_ids import RUN_ID
from chordal.cli.values import input_options, read_budget, read_inputs
from chordal.engine.sources import read_document
from chordal_shared import identities

_MOST_WARNINGS = 10


@fleet_command
@click.argument("file", type=PATH)
@steps_option
@input_options
@click.option(
    "--id", "run_id", metavar="ID", help="The run's id. The same id and inputs carry on the same run."
)
@new_option
@click.option("--detach", is_flag=True, help="Print the run's id and return, leaving it going.")
@click.option("--dry-run", is_flag=True, help="Say what would run and what the cache has, and start nothing.")
@click.option("--no-cache", is_flag=True, help="Run every cached step, and replace what the cache holds.")
@group_option
@click.option(
    "--budget", "amounts", metavar="[UNIT=]AMOUNT", multiple=True,
    help="Pause the run once its steps have charged this much. May be repeated.",
)  # fmt: skip
@concurrency_option
def run(
    file: str,
    pairs: Sequence[str],
    inputs_file: str | None,
    group: str | None,
    amounts: Sequence[str],
    **options: Any,
) -> int:
    """Run a workflow, showing its progress.

    FILE is a document, or FILE:NAME or MODULE:NAME for a workflow in Python, which needs no --steps.

    In local mode this starts a private Redis and workers with your --steps, and stops them afterwards.
    If it is interrupted there, the same command carries the run on. A fleet's workers have their own steps.

    Exits 0 if the run succeeded; 1 if it failed, was compensated or cancelled, or is invalid; 2 if the tool
    failed; 3 if it is held.
    """
    launcher = Launcher(**options)
    launcher.check_options()
    has_local_options = bool(launcher.steps or launcher.concurrency)
    launcher.steps = with_own_steps(launcher.steps, file)
    if launcher.dry_run:
        client = open_client()
        prepared = client.documents.prepare(find_document(file))
        inputs = read_inputs(prepared.plan, pairs, inputs_file)
        forecast = client.dry_run(prepared, inputs, steps=launcher.steps, no_cache=launcher.no_cache)
        return print_forecast(forecast)
    stop_on_signals()
    launcher.prepare_workers()
    document = find_document(file)
    source = read_document(file, launcher.settings.max_document_bytes) if document is file else None
    if launcher.run_id is not None:
        identities.check_run_id(launcher.run_id)
    budget = read_budget(amounts)
    if group is not None:
        identities.check_group(group)
    if not launcher.workers and has_local_options:
        echo_err("note: --steps and -c are for local mode; the fleet's workers run their own steps")

    from chordal.engine.submission import checked_inputs, identity_of

    client = launcher.client
    prepared = (
        client.documents.prepare_source(*source) if source else client.documents.prepare(document, logs=False)
    )
    for warning in prepared.warnings[:_MOST_WARNINGS]:
        echo_err(warning)
    inputs = read_inputs(prepared.plan, pairs, inputs_file)
    if launcher.workers and launcher.steps and not launcher.detach:
        launcher.workers.start_for(prepared.plan)  # It imports the steps while the input files are read.
    identity = identity_of(prepared, checked_inputs(prepared, inputs, client.files))
    paths = [path and os.fsencode(os.path.realpath(path)) for path in (file, inputs_file)]
    interrupted = launcher.provide_workers(prepared, [identity], [*paths, sorted(pairs)])
    try:
        started = interrupted or client.submit(
            prepared, inputs, launcher.run_id, no_cache=launcher.no_cache, group=group, budget=budget
        )
    except KeyboardInterrupt:
        message = "Interrupted while submitting. `chordal runs` shows whether the run exists."
        raise CommandInterrupted(message) from None
    return launcher.follow_or_detach(started)


def _not_nan(context: click.Context, option: click.Parameter, seconds: float | None) -> float | None:
    if seconds is not None and math.isnan(seconds):
        raise click.BadParameter("nan is not a number of seconds.")
    return seconds


@fleet_command
@click.argument("run_id", metavar="ID", type=RUN_ID)
@click.option(
    "--timeout", type=click.FloatRange(0), callback=_not_nan, metavar="SECONDS",
    help="Give up after this long, with status 2.",
)  # fmt: skip
def wait(run_id: str, timeout: float | None) -> int:
    """Wait until a run ends or is held, and exit as `run` does. It starts no workers."""
    stop_on_signals()
    client = open_client()
    return follow_and_report(client, client.run(run_id), timeout=timeout)


@click.command()
@click.argument("run_id", metavar="ID")
@steps_option
@concurrency_option
@click.option("--crew", "inherited", type=(str, int), required=True, hidden=True)
def carry(run_id: str, steps: Sequence[str], concurrency: int | None, inherited: tuple[str, int]) -> int:
    """Keep local workers going until a run ends or is held. `run --detach` starts this."""
    stop_on_signals()
    settings = current_settings()
    workers = LocalWorkers(settings, steps, concurrency, stand_by(settings), inherited)
    click.get_current_context().with_resource(workers)
    detached = workers.client.run(run_id)
    workers.start_for(detached.read(lambda view: view.program.plan))
    return follow_and_report(workers.client, detached, workers)
