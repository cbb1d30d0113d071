"""The result of a Celery task: a line that says what it carried, for people to read and search in Flower."""

from collections import Counter

from chordal_shared.model.attempt import Invocation, Report

TROUBLE_MARKS = ("HELD ", "FAILED ", "UNKNOWN ")
LONGEST_RESULT = 256 * 1024
NO_STEPS = "0 steps"
_MOST_TROUBLES_NAMED = 5
_PROBED = {"committed": "found committed", "absent": "found absent", "indeterminate": "unknown"}


class TaskSummary:
    """Reads `FAILED pay[3]/send CH-4001 in r1 | 9 steps: 8 succeeded, 1 failed | runs: r1 r2`."""

    def __init__(self) -> None:
        self._returned = 0
        self._others: Counter[str] = Counter()
        self._troubles: list[str] = []
        self._runs: dict[str, None] = {}

    def add(self, invocation: Invocation, report: Report, is_cancelled: bool = False) -> None:
        self._runs[invocation.run_id] = None
        if report.ending == "returned" and not is_cancelled:
            self._returned += 1
            return
        word = _word_for(invocation, report, is_cancelled)
        self._others[word] += 1
        if (mark := f"{word.upper()} ") in TROUBLE_MARKS:
            code = f" {report.failure.code}" if report.failure else ""
            self._troubles.append(f"{mark}{invocation.operation}{code} in {invocation.run_id}")

    def __str__(self) -> str:
        counts = Counter(succeeded=self._returned) + self._others
        if not (steps := counts.total()):
            return NO_STEPS
        parts = [
            ", ".join(self._troubles[:_MOST_TROUBLES_NAMED]),
            f"{steps} step{'s' * (steps != 1)}: " + ", ".join(f"{n} {word}" for word, n in counts.items()),
            f"run{'s' * (len(self._runs) != 1)}: {' '.join(self._runs)}",
        ]
        return " | ".join(filter(None, parts))


def outcome_of(invocation: Invocation, report: Report, is_cancelled: bool) -> str:
    """How an attempt that was no probe ended, as one of `ended_steps.OUTCOMES`."""
    if report.ending == "returned" and not is_cancelled:
        return "succeeded"
    word = _word_for(invocation, report, is_cancelled)
    return "unknown" if word == "held" else word


def _word_for(invocation: Invocation, report: Report, is_cancelled: bool) -> str:
    contract, ending = invocation.contract, report.ending
    if invocation.probing:
        return _PROBED.get(ending, "held")
    if is_cancelled and not contract.guarded:
        timeout = invocation.node.timeout
        return "failed" if timeout and report.seconds > timeout.seconds else "cancelled"
    if ending == "returned":
        return "succeeded"
    if ending == "unusable":
        return "failed" if contract.idempotent else "held"
    if ending == "declined" or not contract.guarded:
        return "failed"
    return "unknown" if contract.probe or contract.dedup_window is not None else "held"
