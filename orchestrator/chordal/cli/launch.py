"""What `run`, `resume`, `fork` and `replay` share: finding workers for a run, then following or leaving it.

Modules are imported late here, so that a local worker's code loads while they do.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import click

from chordal.cli.forecast_report import describe_forecast, print_forecast
from chordal.cli.local_workers import LocalWorkers, stand_by
from chordal.cli.options import CONCURRENCY, combined, current_settings, open_client, steps_option, wants_json
from chordal.cli.output import echo, echo_err, print_json
from chordal.cli.program import CommandInterrupted, stop_on_signals
from chordal.cli.status_report import exit_status, print_status
from chordal.history.commands import command, follow_or_cancel
from chordal.local.standby import Standby
from chordal_shared.errors import ChordalError, Unavailable
from chordal_shared.settings import Settings

if TYPE_CHECKING:
    from chordal.client.client import Client
    from chordal.client.run import Run
    from chordal.engine.documents import Prepared

_OUTAGE_SECONDS = 60.0

concurrency_option = click.option(
    "-c", "--concurrency", type=CONCURRENCY, metavar="N",
    help="How many steps local mode runs at once.  [default: 8 to 32, as the workflow is wide]",
)  # fmt: skip
new_option = click.option(
    "--new", is_flag=True, help="Start another run, though this command was interrupted before."
)
id_option = click.option("--id", "run_id", metavar="ID", help="The new run's id.")
continuation_options = combined(
    steps_option,
    id_option,
    new_option,
    click.option("--rerun", metavar="NODE", multiple=True, help="Run it again though it has a result."),
    click.option("--no-cache", is_flag=True, help="Run every cached step again, as --rerun would."),
    click.option("--dry-run", is_flag=True, help="Say what would run, and start nothing."),
    click.option("--detach", is_flag=True, help="Print the new run's id and return, leaving it going."),
    concurrency_option,
)


@dataclass
class Launcher:
    """Starts one run for a command. Its fields are the command's options of the same names."""

    steps: Sequence[str]
    run_id: str | None
    concurrency: int | None
    new: bool = False
    rerun: Sequence[str] = ()
    no_cache: bool = False
    dry_run: bool = False
    detach: bool = False
    _standby: Standby | None = field(default=None, init=False)

    @cached_property
    def settings(self) -> Settings:
        return current_settings()

    def prepare_workers(self) -> None:
        """Lets local workers start sooner. Call it first, before any of the user's code is imported."""
        if self.settings.url is None and not (self.dry_run or self.detach):
            self._standby = stand_by(self.settings)

    @cached_property
    def workers(self) -> LocalWorkers | None:
        """Local mode's, whose Redis starts when this is first read. None if the settings name a fleet."""
        stop_on_signals()
        if self.settings.url is not None:
            return None
        workers = LocalWorkers(self.settings, self.steps, self.concurrency, self._standby)
        return click.get_current_context().with_resource(workers)

    @cached_property
    def client(self) -> "Client":
        return self.workers.client if self.workers else open_client(self.settings)

    def check_options(self) -> None:
        if self.new and self.run_id is not None:
            raise click.UsageError("give --new or --id, and not both: the same id is always the same run")

    def provide_workers(
        self, prepared: "Prepared", request: Sequence[object] = (), arguments: Sequence[object] = ()
    ) -> "Run | None":
        """In local mode, starts workers for the coming run. Returns an interrupted run to carry on instead.

        A run with no `--id` is recognised by `request` and `arguments`, as `LocalWorkers.expect_run` says.
        """
        if self.workers is None:
            return None
        self.workers.provide_for(prepared, detach=self.detach)
        return self.workers.expect_run(request if self.run_id is None else (), arguments, new=self.new)

    def continue_run(
        self,
        ended: "Run",
        kind: Literal["resume", "fork"],
        reason: str | None,
        prepared: "Prepared | None" = None,
        inputs: dict[str, Any] | None = None,
    ) -> int:
        """Resumes or forks a run, having said what will run. Returns the exit status."""
        following = ended.continuation(
            kind, prepared, inputs, self.rerun, reason, self.steps, no_cache=self.no_cache
        )
        continuation = following.continuation
        if self.dry_run:
            return print_forecast(following.forecast)
        self.check_options()
        interrupted = self.provide_workers(continuation.prepared, continuation.request)
        if not interrupted and not continuation.is_started(self.run_id):
            continuation.check()
            echo_err(describe_forecast(continuation.outlook))
        return self.follow_or_detach(interrupted or following.start(self.run_id))

    def follow_or_detach(self, run: "Run") -> int:
        """Follows a run that has just been started, or leaves it going. Returns the exit status."""
        workers = self.workers
        if workers:
            workers.assign_run(run.id)
        if not self.detach:
            echo_err(f"run {run.id}")
            return follow_and_report(self.client, run, workers)
        if workers and workers.is_needed:
            echo_err(f"Process {workers.detach(run.id)} keeps workers going until the run ends or is held.")
        elif workers:
            from chordal.cli.interrupted_runs import mark_reported

            mark_reported(self.client, run.id)
        if wants_json():
            print_json(run.status())
        else:
            echo(run.id)
            echo_err(follow_or_cancel(run.id))
        return 0


def follow_and_report(
    client: "Client", run: "Run", workers: LocalWorkers | None = None, timeout: float | None = None
) -> int:
    """Waits until the run ends or is held, prints its status, and returns the exit status."""
    try:
        from chordal.cli.progress import wait_with_progress

        if workers:
            workers.wait_for_probes(run)
        else:
            client.engine.ledger.connection.patience = min(timeout or _OUTAGE_SECONDS, _OUTAGE_SECONDS)
        status = wait_with_progress(run, workers, timeout)
    except Unavailable as error:
        if workers:
            raise
        advice = f"\nRun {run.id!r} has not been cancelled. {follow_or_cancel(run.id)}"
        raise Unavailable(error.message + advice, code=error.code) from None
    except TimeoutError as error:
        raise ChordalError(str(error), code="CH-1033") from None
    except KeyboardInterrupt:
        raise _interruption(run, had_workers=bool(workers and workers.workers)) from None
    is_local = client.engine.ledger.settings.local
    if is_local and status.evidence in ("completed", "partial"):
        from chordal.maintenance.sealer import try_to_seal

        status.evidence = "finalized" if try_to_seal(client.engine, run.id) else status.evidence
    print_status(status, client)
    if is_local:
        _finish_locally(client, run, has_ended=status.outcome != "held")
    return exit_status(status.outcome)


def _interruption(run: "Run", *, had_workers: bool) -> CommandInterrupted:
    if not had_workers:
        return CommandInterrupted(f"Interrupted. Run {run.id!r} is still going. {follow_or_cancel(run.id)}")
    but = " without --new" if click.get_current_context().params.get("new") else ""
    return CommandInterrupted(
        f"Interrupted. Run {run.id!r} is kept: the same command{but} carries it on, "
        f"and `{command('cancel', run.id)}` ends it."
    )


def _finish_locally(client: "Client", run: "Run", *, has_ended: bool) -> None:
    """Records that the run was reported, and sends the webhook and traces before the workers stop."""
    from chordal.cli.interrupted_runs import mark_reported

    if has_ended:
        with suppress(BrokenPipeError):
            sys.stdout.flush()
        mark_reported(client, run.id)
    settings = client.engine.ledger.settings
    if settings.webhook or settings.otlp_endpoint:
        from chordal.maintenance.monitoring.reporting import finish_reporting

        if not finish_reporting(client.engine):
            echo_err("note: a webhook call or a trace is unsent, and is tried again when workers next run")
