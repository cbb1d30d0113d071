"""Exceptions that users see, and the record of a runtime failure."""

from typing import Annotated, Any, TypeAlias

import msgspec

KEY_REUSED = "CH-4252"
"""The code of an `EffectUnknown` whose remote system knows the key for another request."""
QUOTES_VALUES = msgspec.Meta(extra={"quotes_values": True})
FreeText: TypeAlias = Annotated[str, QUOTES_VALUES]
RETRY_ASKED = "CH-4364"
"""The code of an attempt that is retried whatever its node's policy says, as a Celery task keeps its own."""
"""Text that may quote the values of a run, such as a message or a log. Erasing the run removes it."""


class ChordalError(Exception):
    """A problem whose message is all that the user needs. The CLI prints it with no traceback."""

    code = "CH-1000"
    exit_status = 2

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.code


class Refused(ChordalError):
    """The request is wrong: a bad document, input or action. Nothing was changed."""

    code = "CH-1001"
    exit_status = 1


class NotFound(ChordalError):
    """There is no such run, node or bundle."""

    code = "CH-1002"


class Unavailable(ChordalError):
    """Redis or the store cannot be reached, or cannot be trusted as it is set up."""

    code = "CH-1003"


class StepError(Exception):
    """Raised by a step to say that this attempt failed and **did nothing**."""

    def __init__(
        self,
        message: str,
        *,
        error_class: str = "internal",
        code: str = "CH-4001",
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.error_class = error_class
        self.code = code
        self.retry_after = retry_after


class EffectUnknown(Exception):
    """An effect may or may not have happened, so it must be reconciled before anything is sent again."""

    def __init__(
        self,
        message: str,
        error_class: str = "internal",
        retry_after: float | None = None,
        *,
        code: str = "CH-4009",
    ) -> None:
        super().__init__(message)
        self.message = message
        self.error_class = error_class
        self.retry_after = retry_after
        self.code = code


class Failure(msgspec.Struct, frozen=True, omit_defaults=True):
    """Why an attempt failed. A structural failure is the workflow's fault and is never retried."""

    code: str
    message: FreeText
    error_class: str = msgspec.field(default="internal", name="class")
    traceback: FreeText | None = None
    retry_after: float | None = None
    structural: bool = False

    def __str__(self) -> str:
        return f"{self.code} {self.message}"

    def as_value(self) -> dict[str, str]:
        """As a workflow passes it on, to a handler or in a loop's `results`."""
        return {"code": self.code, "class": self.error_class, "message": self.message}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        def read(given: Any) -> "Failure":
            return msgspec.convert(given.as_value() if isinstance(given, cls) else given, cls)

        writer = core_schema.plain_serializer_function_ser_schema(cls.as_value, when_used="json")
        return core_schema.no_info_plain_validator_function(read, serialization=writer)


class Fault(Exception):
    """Carries a structural failure, such as HX-4106, to the rule that fails the node."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{code} {message}")
        self.failure = Failure(code, message, structural=True)
