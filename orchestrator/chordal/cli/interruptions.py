"""Finds the run that a local command left unreported, so that the same command carries it on.

A run whose last step ends while Ctrl-C is being obeyed has still not been reported, so the record of the
command counts, and not whether the run has ended.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import msgspec

from chordal.cli.output import tell
from chordal.client.client import Client
from chordal.client.run import Run
from chordal.engine.dispatch import local_queues
from chordal.engine.dispatch.local_queues import FollowedRun
from chordal.history.commands import command
from chordal.witness.presence import Presence
from chordal_shared import identities
from chordal_shared.errors import NotFound, Refused


class Left(NamedTuple):
    crew: str
    assignment: FollowedRun
    run: Run


def digest_of(*parts: object) -> str:
    return identities.digest(msgspec.json.encode(parts))[-32:]


def take_over(client: Client, wanted: FollowedRun, *, afresh: bool) -> Run | None:
    """The interrupted run that `wanted` asks for again, which becomes this crew's.

    Raises `Refused` if the same arguments now mean another run, which could repeat that one's effects.
    """
    ledger = client.engine.ledger
    with ExitStack() as locks:
        left = list(_left_by_others(client, wanted, locks))
        same = [each for each in left if each.assignment.request == wanted.request]
        if same and not afresh:
            crew, _, run = same[0]
            client.engine.membership.assign(write := ledger.write(), run.id)
            write.command("HDEL", ledger.keys.crews, crew)
            ledger.apply_anyway(write)
            ended = run.summary().result
            tell(
                f"Run {run.id!r} was interrupted, and has ended since. --new starts another."
                if ended
                else f"Carrying on run {run.id!r}, which was interrupted. --new starts another."
            )
            return run
        for each in () if afresh else left:
            if each.run.read(lambda view: any(op.effect for _, op in view.operations())):
                raise _changed_since(each.run)
        for each in left:
            if not each.run.summary().result:
                tell(f"Run {each.run.id!r} is left unfinished. `{command('cancel', each.run.id)}` ends it.")
        local_queues.dismiss(ledger, *(each.crew for each in left))
    return None


def forget(client: Client, run_id: str) -> None:
    """The user knows how the run ended, so the command that started it may start another."""
    ledger = client.engine.ledger
    for crew, assignment in local_queues.assignments(ledger).items():
        if assignment.run == run_id:
            local_queues.dismiss(ledger, crew)
            if (presence := Presence(ledger.settings.home, crew)).take():
                presence.release()


def _left_by_others(client: Client, wanted: FollowedRun, locks: ExitStack) -> Iterator[Left]:
    """Each is locked, so that of two commands at once only one takes it over."""
    ledger = client.engine.ledger
    for crew, assignment in local_queues.assignments(ledger).items():
        is_related = assignment.request == wanted.request or assignment.words == wanted.words
        presence = Presence(ledger.settings.home, crew)
        if not (is_related or assignment.request is None) or not presence.take():
            continue
        locks.callback(presence.release)
        run = _unless_cancelled(client, assignment.run) if is_related else None
        if run is None:
            local_queues.dismiss(ledger, crew)
        elif crew in local_queues.assignments(ledger):
            yield Left(crew, assignment, run)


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
