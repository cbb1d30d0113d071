"""What `ctx.call` raises for a call that has failed, whether just now or on the record."""

from chordal_shared.errors import EffectUnknown, Failure, StepError


def error_for(name: str, failure: Failure, *, did_nothing: bool) -> StepError | EffectUnknown:
    message, error_class, retry_after = failure.message, failure.error_class, failure.retry_after
    if did_nothing:
        return StepError(message, error_class=error_class, code=failure.code, retry_after=retry_after)
    return EffectUnknown(f"call {name!r}: {message}", error_class, retry_after)
