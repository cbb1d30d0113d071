"""Failures after which it is certain that nothing was done. Any other is `EffectUnknown`."""

from chordal_shared.errors import StepError


def bad_input(message: str) -> StepError:
    """The config, the resource or an input is wrong, so nothing was sent."""
    return StepError(message, error_class="invalid_input", code="CH-4250")


def nothing_done(message: str, error_class: str, retry_after: float | None = None) -> StepError:
    """The remote system was not reached, or said no."""
    return StepError(message, error_class=error_class, code="CH-4251", retry_after=retry_after)
