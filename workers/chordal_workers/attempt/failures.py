"""Turns whatever ended an attempt into a failure that is safe to store."""

from asyncio import CancelledError

from chordal_shared.durations import usable_seconds
from chordal_shared.errors import EffectUnknown, Failure, Fault, StepError
from chordal_shared.files.reference import FileError
from chordal_shared.model.attempt import AttemptEnding
from chordal_shared.steps.error_classes import classify
from chordal_shared.steps.tracebacks import user_traceback
from chordal_workers.attempt.interruption import Interrupted
from chordal_workers.attempt.redaction import SECRETS

RAISED = "CH-4002"
BAD_RESULT = "CH-4003"
BAD_SIGNATURE = "CH-4004"
BAD_INPUT = "CH-4005"
NO_SUCH_STEP = "CH-4006"
INTERRUPTED = "CH-4007"
CREDENTIAL_IN_DATA = "CH-4008"
ARTIFACT_UNREADABLE = "CH-4010"

_MESSAGE_LIMIT = 4_000
_TRACEBACK_LIMIT = 16_000


class Ended(Exception):
    """Carries a failure that the worker itself found."""

    ending: AttemptEnding

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Declined(Ended):
    """The step did nothing."""

    ending = "declined"


class Unusable(Ended):
    """The step returned, but its result cannot be used."""

    ending = "unusable"


def explain(error: BaseException) -> tuple[AttemptEnding, Failure]:
    try:
        ending, failure = _explain(error)
        return ending, _cleaned(failure)
    except BaseException:
        # The exception's own `__str__`, or a user's classifier, has failed too.
        return "raised", Failure(RAISED, f"{type(error).__name__}, which could not be described")


def _explain(error: BaseException) -> tuple[AttemptEnding, Failure]:
    if isinstance(error, Ended):
        return error.ending, error.failure
    if isinstance(error, Fault | FileError):
        return "raised", error.failure
    trace = user_traceback(error)
    # First, because a step that turns its interruption into a StepError cannot know that it did nothing.
    if _was_interrupted(error):
        return "interrupted", Failure(INTERRUPTED, "the step was interrupted", "timeout", trace)
    if isinstance(error, StepError | EffectUnknown):
        # A built-in step has no frames of the user's, and its message says it all.
        own_trace = trace if "Traceback (most recent call last)" in trace else None
        seconds = usable_seconds(error.retry_after)
        retry_after = None if seconds is None else float(seconds)
        failure = Failure(error.code, error.message, error.error_class, own_trace, retry_after)
        return "declined" if isinstance(error, StepError) else "raised", failure
    message = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, CancelledError):
        message += "; it awaited a task that was cancelled, as a task is when the step that started it ends"
    return "raised", Failure(RAISED, message, classify(error), trace)


def _was_interrupted(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(Interrupted) is not None
    return isinstance(error, Interrupted) or isinstance(error.__context__, Interrupted)


def _cleaned(failure: Failure) -> Failure:
    return Failure(
        SECRETS.clean(str(failure.code), 100),
        SECRETS.clean(str(failure.message), _MESSAGE_LIMIT),
        SECRETS.clean(str(failure.error_class), 100),
        failure.traceback and SECRETS.clean(failure.traceback, _TRACEBACK_LIMIT),
        failure.retry_after,
        failure.structural,
    )
