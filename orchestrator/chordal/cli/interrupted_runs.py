"""Finds the run that a local command left unreported, so that the same command carries it on.

A run whose last step ends while Ctrl-C is being obeyed has still not been reported, so the record of the
command counts, and not whether the run has ended.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import msgspec

from chordal.cli.output import echo_err
from chordal.client.client import Client
from chordal.client.run import Run
from chordal.history.commands import command
from chordal.local.command_lock import CommandLock
from chordal_shared import identities
from chordal_shared.errors import NotFound, Refused
from chordal_shared.ledger import followed_runs
from chordal_shared.ledger.followed_runs import FollowedRun


class InterruptedRun(NamedTuple):
    workers: str
    """The name of the local workers that the interrupted command had."""
    followed: FollowedRun
    run: Run


def digest_of(*parts: object) -> str:
    return identities.digest(msgspec.json.encode(parts))[-32:]


def take_over(client: Client, wanted: FollowedRun, *, new: bool) -> Run | None:
    """Returns the interrupted run that `wanted` asks for again, and gives it to this command's workers.

    Raises `Refused` if the same arguments now mean another run, which could repeat that one's effects.
    """
    ledger = client.engine.ledger
    with ExitStack() as locks:
        interrupted = list(_find_interrupted(client, wanted, locks))
        same = [found for found in interrupted if found.followed.request == wanted.request]
        if same and not new:
            workers, _, run = same[0]
            client.engine.local_routing.assign(write := ledger.write(), run.id)
            followed_runs.update(write, workers, None)
            ledger.apply_anyway(write)
            if run.summary().result:
                echo_err(f"Run {run.id!r} was interrupted, and has ended since. --new starts another.")
            else:
                echo_err(f"Carrying on run {run.id!r}, which was interrupted. --new starts another.")
            return run
        for _, _, run in interrupted:
            if not new and run.read(lambda view: any(op.effect for _, op in view.operations())):
                raise _changed_since(run)
        for _, _, run in interrupted:
            if not run.summary().result:
                echo_err(f"Run {run.id!r} is left unfinished. `{command('cancel', run.id)}` ends it.")
        followed_runs.forget(ledger, *(found.workers for found in interrupted))
    return None


def mark_reported(client: Client, run_id: str) -> None:
    """Records that the user knows how the run ended, so that the same command now starts another."""
    ledger = client.engine.ledger
    for workers, followed in followed_runs.by_command(ledger).items():
        if followed.run == run_id:
            followed_runs.forget(ledger, workers)
            if (lock := CommandLock(ledger.settings.home, workers)).take():
                lock.release()


def _find_interrupted(client: Client, wanted: FollowedRun, locks: ExitStack) -> Iterator[InterruptedRun]:
    """Yields the runs that are related to `wanted`, each locked so that only one command takes it over."""
    ledger = client.engine.ledger
    for workers, followed in followed_runs.by_command(ledger).items():
        is_related = followed.request == wanted.request or followed.words == wanted.words
        lock = CommandLock(ledger.settings.home, workers)
        if not (is_related or followed.request is None) or not lock.take():
            continue
        locks.callback(lock.release)
        run = _unless_cancelled(client, followed.run) if is_related else None
        if run is None:
            followed_runs.forget(ledger, workers)
        elif workers in followed_runs.by_command(ledger):
            yield InterruptedRun(workers, followed, run)


def _unless_cancelled(client: Client, run_id: str) -> Run | None:
    try:
        run = client.run(run_id)
        return None if run.status().cancellation else run
    except NotFound:
        return None


def _changed_since(run: Run) -> Refused:
    fork = f"`{command('fork', run.id)}` with the new FILE or inputs"
    cure = fork if run.summary().result else f"`{command('cancel', run.id)}`, and then {fork},"
    return Refused(
        f"this command was interrupted in run {run.id!r}, and its workflow or inputs have changed since. "
        f"A new run could repeat the effects that it made. {cure} carries it on without repeating any. "
        "--new starts another run all the same.",
        code="CH-1063",
    )
