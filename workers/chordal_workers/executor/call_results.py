"""What a step gets back from a call that it made through `ctx.call`."""

from typing import Any

from chordal_shared import values
from chordal_shared.errors import EffectUnknown, StepError
from chordal_shared.model.attempt import Report
from chordal_workers.attempt.interruption import Interrupted


def outputs_of(report: Report, name: str) -> dict[str, Any]:
    failure = report.failure
    if report.ending == "returned":
        return {port: values.decode(text) for port, text in (report.outputs or {}).items()}
    if report.ending == "interrupted" or failure is None:
        raise Interrupted
    if report.ending == "declined":
        raise StepError(
            failure.message,
            error_class=failure.error_class,
            code=failure.code,
            retry_after=failure.retry_after,
        )
    raise EffectUnknown(f"call {name!r}: {failure.message}", failure.error_class, failure.retry_after)
