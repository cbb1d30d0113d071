"""Works through a transaction's chores. Their names are stored in the ledger, so they never change."""

from collections.abc import Callable

from chordal.rules import (
    allowances,
    attempts,
    containment,
    effects,
    graphs,
    limits,
    loops,
    replaying,
    starting,
    stopping,
    sub_calls,
    unwinding,
    waits,
)
from chordal.rules.transaction import BATCH, Transaction

CHORES: dict[str, Callable[..., None]] = {
    "open": graphs.open_graph,
    "notify": graphs.notify,
    "judge": graphs.judge,
    "close": graphs.close_graph,
    "tend": loops.tend,
    "iterated": loops.iterated,
    "retry": starting.retry,
    "timeout": attempts.time_out,
    "follow-up": effects.follow_up,
    "called": sub_calls.called,
    "stop": stopping.stop,
    "outrun": stopping.outrun,
    "unwind": unwinding.unwind,
    "undone": unwinding.undone,
    "elapse": waits.elapse,
    "wake": waits.wake,
    "rouse": waits.rouse,
    "end-replay": replaying.end_replay,
    "permitted": limits.permitted,
    "free-permits": effects.free_permits,
    "forfeit": limits.forfeit,
    "admit": allowances.admit,
    "count-start": allowances.count_start,
    "release": allowances.release,
    "abandon": containment.abandon,
}


def work_through(tx: Transaction) -> None:
    """Does chores until there are none or the write is full. The rest become follow-ups."""
    agenda = tx.agenda
    while agenda:
        name, args = agenda.popleft()
        if failure := tx.enter(name, *args):
            containment.after_failed_chore(tx, name, args, failure)
        elif name not in CHORES:
            containment.put_off(tx, name, args)  # A later version's workers may know it.
        elif tx.work < 4 * BATCH or name == "called":
            CHORES[name](tx, *args)
        else:
            tx.crowded = True
            tx.afterwards(name, *args)
        tx.leave()
