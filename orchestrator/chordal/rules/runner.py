"""Works through a transaction's chores. Their names are stored in the ledger, so they never change."""

from collections.abc import Callable

from chordal.rules import containment, waits
from chordal.rules.attempts import calls, reports
from chordal.rules.effects import reconciliation
from chordal.rules.graph import compensation, loops, progress, starting, stopping
from chordal.rules.limits import allowances, permits
from chordal.rules.reuse import replay
from chordal.rules.transaction import BATCH, Transaction

CHORES: dict[str, Callable[..., None]] = {
    "open": progress.open_graph,
    "notify": progress.notify,
    "judge": progress.judge,
    "close": progress.close_graph,
    "tend": loops.tend,
    "iterated": loops.iterated,
    "retry": starting.retry,
    "timeout": reports.time_out,
    "follow-up": reconciliation.follow_up,
    "called": calls.called,
    "stop": stopping.stop,
    "outrun": stopping.outrun,
    "unwind": compensation.unwind,
    "undone": compensation.undone,
    "elapse": waits.elapse,
    "wake": waits.wake,
    "rouse": waits.rouse,
    "end-replay": replay.end_replay,
    "permitted": permits.permitted,
    "free-permits": reconciliation.free_permits,
    "forfeit": permits.forfeit,
    "admit": allowances.admit,
    "count-start": allowances.count_start,
    "release": allowances.release,
    "abandon": containment.abandon,
}


def work_through(tx: Transaction) -> None:
    """Does chores until there are none or the write is full. The rest become follow-ups."""
    agenda = tx.pending
    while agenda:
        name, args = agenda.popleft().stored()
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
