"""What a simulation came to."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from chordal.client.run import Run
from chordal.history.status import Status
from chordal_shared.model.lifecycle import COMPENSATED, FAILED, PENDING, READY, RETRYING, SETTLED
from chordal_shared.model.operation_id import parse_prefix, split_id

_SKIPPED_CHECKS = (
    "A simulation runs no steps. It does not check principals, permissions, isolation or signatures, "
    "and opens no resource, credential or artifact."
)


class ScriptedAttempt(NamedTuple):
    """One call of a scripted step, or one question put to a person. `at` is in seconds from the start."""

    operation: str
    attempt: int
    at: float
    inputs: dict[str, Any]


class Simulated(Status, kw_only=True, dict=True):
    """A run's status, with its conformance trace and how many virtual seconds have passed."""

    trace: list[dict[str, Any]]
    seconds: float
    notes: list[str]

    def result(self) -> Any:
        """What the workflow returned. Raises `RunFailed` unless the run succeeded."""
        return vars(self)["run_of"]._result_in(self)


def result_of(run: Run, seconds: float, notes: list[str]) -> Simulated:
    events = run.trace()
    warnings = (f"{event['node']}: {event['message']}" for event in events if event.get("event") == "warning")
    notes = [*notes, *dict.fromkeys(warnings), _SKIPPED_CHECKS]
    status = replace(run.status(), waiting_for=[])  # That is worded as commands for a fleet.
    simulated = Simulated(**asdict(status), trace=conformance_trace(events), seconds=seconds, notes=notes)
    vars(simulated)["run_of"] = run
    return simulated


def conformance_trace(events: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The moves in the form of the specification's traces, where a compensator makes only one."""
    trace = []
    for event in events:
        old, new = event.get("from"), event.get("to")
        if new is None:
            continue
        if _is_compensator(event["operation"]):
            if new not in SETTLED:
                continue
            old = PENDING
        attempt = 0 if new == COMPENSATED else event["attempt"] + ((old, new) == (RETRYING, READY))
        move = {"node": event["node"], "from": old, "to": new, "attempt": attempt}
        if new in (FAILED, RETRYING) and "errorClass" in event:
            move["errorClass"] = event["errorClass"]
        trace.append(move)
    return trace


def _is_compensator(operation: str) -> bool:
    prefix = split_id(operation)[0]
    return bool(prefix) and parse_prefix(prefix).kind == "undo"
