"""Runs a Celery task's own code as a step. Celery is imported only if the user's code has imported it.

The task is called as an eager one is, so `self.retry` and `autoretry_for` send no message. They raise
`Retry`, having applied the task's own `max_retries` and backoff, and that becomes a retry in the ledger.
"""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from chordal_shared.errors import RETRY_ASKED, StepError
from chordal_shared.steps.context import Context
from chordal_shared.steps.error_classes import classify

_GAVE_UP = "CH-4365"
_CONTEXT = inspect.Parameter("chordal_context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Context)


def as_task(value: object) -> Any:
    """The task that the value is, or is Celery's proxy for. None if it is anything else."""
    if "celery.app.task" not in sys.modules:
        return None
    from celery import Task
    from celery.local import Proxy

    found = value._get_current_object() if issubclass(type(value), Proxy) else value  # type: ignore[attr-defined]
    return found if issubclass(type(found), Task) else None


def function_of(task: Any) -> Callable[..., Any]:
    """A function with the task's parameters, after one for the context."""

    @functools.wraps(task.run)
    def call(*args: Any, **kwargs: Any) -> Any:
        from celery import current_app

        context = kwargs.pop(_CONTEXT.name, None) or Context()  # A test calls it with none.
        before = current_app._get_current_object()
        task.app.set_current()
        task.push_request(
            id=context.idempotency_key,
            task=task.name,
            retries=context.attempt - 1,
            args=args,
            kwargs=kwargs,
            called_directly=False,
            is_eager=True,
            delivery_info={},
        )
        try:
            return _run(task, args, kwargs)
        finally:
            task.pop_request()
            before.set_current()

    own = inspect.signature(task.run)
    # Inputs come by name, so these kinds mean nothing to a step, and may not follow the context.
    parameters = [
        p.replace(kind=p.POSITIONAL_OR_KEYWORD) if p.kind is p.POSITIONAL_ONLY else p
        for p in own.parameters.values()
    ]
    call.__signature__ = own.replace(parameters=[_CONTEXT, *parameters])  # type: ignore[attr-defined]
    return call


def _run(task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls the task between its own handlers, as a Celery worker would."""
    from billiard.einfo import ExceptionInfo
    from celery.exceptions import Ignore, Retry

    about = task.request.id, args, kwargs
    try:
        task.before_start(*about)
        result = task(*args, **kwargs)
        if isinstance(result, Retry):  # The task passed `throw=False`.
            raise result
    except Ignore:
        return None
    except Retry as retry:
        task.on_retry(retry.exc, *about, ExceptionInfo())
        raise _as_step_error(task, retry, args, kwargs) from retry.exc
    except Exception as error:
        task.on_failure(error, *about, info := ExceptionInfo())
        task.after_return("FAILURE", error, *about, info)
        if _is_from_retry(error):
            message = f"it has used up its retries: {type(error).__name__}: {error}"
            raise StepError(message, error_class=classify(error), code=_GAVE_UP) from error
        raise
    task.on_success(result, *about)
    task.after_return("SUCCESS", result, *about, None)
    return result


def _as_step_error(task: Any, retry: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepError:
    cause, bind = retry.exc, inspect.signature(task.run).bind
    if retry.sig and bind(*retry.sig.args, **retry.sig.kwargs).arguments != bind(*args, **kwargs).arguments:
        return StepError(
            "it asked to be retried with other arguments, and a step's never change", code=_GAVE_UP
        )
    delay = retry.when
    if isinstance(delay, datetime):
        delay = (delay if delay.tzinfo else delay.replace(tzinfo=UTC)).timestamp() - datetime.now(
            UTC
        ).timestamp()
    message = f"{type(cause).__name__}: {cause}" if cause else "it asked to be retried"
    error_class = classify(cause) if cause else "transient"
    return StepError(message, error_class=error_class, retry_after=max(delay or 0, 0), code=RETRY_ASKED)


def _is_from_retry(error: Exception) -> bool:
    """Whether `retry` raised it, as that does once there are no retries left."""
    from celery import Task

    return any(frame.f_code is Task.retry.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))
