"""The fleet's counters, and how long each step usually takes."""

from chordal_shared.ledger.connection import pairs
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write

RUN_TIME = "run-time"
"""Its counters are `run-time:BOUND` for a bucket and `run-time:sum`, both in milliseconds."""
RUN_TIME_BOUNDS = tuple(25 * 4**power for power in range(13))
_MOST_WORKFLOWS = 200
_DURATIONS_KEPT_FOR = 7 * 86400


def counters(ledger: Ledger) -> dict[str, int]:
    return {name: int(count) for name, count in pairs(ledger.connection.call("HGETALL", ledger.keys.metrics))}


def add(write: Write, counter: str, amount: int) -> None:
    # As text, since Lua would write a large number with an exponent.
    write.command("HINCRBY", write.keys.metrics, counter, str(amount))


def add_for_workflow(write: Write, workflow: str, counter: str, amount: int) -> None:
    write.commands.append(("tally", *_labelled(write, workflow), counter, str(amount)))


def add_run_time(write: Write, workflow: str, run_id: str, listed_in: str) -> None:
    """Counts the time since the run was submitted, which is its score in the list of that name."""
    place = write.key(write.keys.listed(listed_in)), run_id
    write.commands.append(("tally_age", *_labelled(write, workflow), RUN_TIME, RUN_TIME_BOUNDS[0], *place))


def by_workflow(ledger: Ledger) -> dict[str, dict[str, int]]:
    """Each workflow's counters. Those past the limit are counted together, under an empty name."""
    found: dict[str, dict[str, int]] = {}
    for field, count in ledger.connection.scan_hash(ledger.keys.workflow_metrics):
        counter, _, workflow = field.decode().partition(" ")
        found.setdefault(workflow, {})[counter] = int(count)
    return found


def _labelled(write: Write, workflow: str) -> tuple[int, int, int, str]:
    keys = write.keys
    return write.key(keys.workflow_metrics), write.key(keys.workflow_labels), _MOST_WORKFLOWS, workflow


def increment(ledger: Ledger, counter: str) -> None:
    ledger.connection.call("HINCRBY", ledger.keys.metrics, counter, 1)


def duration(ledger: Ledger, step: str) -> tuple[float, float]:
    """The step's typical and peak seconds. Both are zero if it has not been measured."""
    typical, peak = (ledger.connection.call("GET", ledger.keys.duration(step)) or "0 0").split()
    return float(typical), float(peak)


def set_duration(write: Write, step: str, typical: float, peak: float) -> None:
    write.command("SET", write.keys.duration(step), f"{typical} {peak}", "EX", _DURATIONS_KEPT_FOR)
