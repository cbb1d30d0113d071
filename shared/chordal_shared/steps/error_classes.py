"""From an exception to the error class that `retryOn` matches. Nothing here guesses `transient`."""

from collections.abc import Callable
from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)

# By top-level package and class name, so that no library has to be imported.
_BUILT_IN = {
    "builtins.TimeoutError": "timeout",
    "builtins.ConnectionError": "unavailable",
    "builtins.PermissionError": "unauthorized",
    "builtins.FileNotFoundError": "not_found",
    "socket.gaierror": "unavailable",
    "subprocess.TimeoutExpired": "timeout",
    "httpx.TimeoutException": "timeout",
    "httpx.NetworkError": "unavailable",
    "httpx.RemoteProtocolError": "unavailable",
    "requests.Timeout": "timeout",
    "requests.ConnectTimeout": "timeout",
    "requests.ConnectionError": "unavailable",
}
_STATUSES = {
    **dict.fromkeys((400, 413, 422), "invalid_input"),
    **dict.fromkeys((401, 403), "unauthorized"),
    **dict.fromkeys((404, 410), "not_found"),
    **dict.fromkeys((408, 504), "timeout"),
    **dict.fromkeys((502, 503, 529), "unavailable"),
    429: "rate_limit",
}
_registered: dict[type[BaseException], str | Callable[[Any], str | None]] = {}


def register_error_class(exception: type[E], error_class: str | Callable[[E], str | None]) -> None:
    """Give an exception and its subclasses an error class, or a function that picks one or returns None.

    This decides only what `retryOn` matches. The effect of a step that raises it is still unknown.
    """
    if not (isinstance(exception, type) and issubclass(exception, BaseException)):
        raise TypeError(f"{exception!r} is not an exception class")
    if not callable(error_class) and (not isinstance(error_class, str) or len(error_class.split()) != 1):
        raise ValueError(f"an error class is one word, not {error_class!r}")
    _registered[exception] = error_class


def classify(error: BaseException) -> str:
    ancestry = type(error).__mro__
    for kind in ancestry:
        rule = _registered.get(kind)
        if chosen := rule(error) if callable(rule) else rule:
            return str(chosen)
    for kind in ancestry:
        name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
        if name in _BUILT_IN:
            return _BUILT_IN[name]
        if name == "urllib.HTTPError":
            return class_of_status(getattr(error, "code", None))
        if name == "urllib.URLError" and isinstance(reason := getattr(error, "reason", None), OSError):
            return classify(reason)
    return class_of_status(getattr(getattr(error, "response", error), "status_code", None))


def class_of_status(status: object, otherwise: str = "internal") -> str:
    """The error class of an HTTP status."""
    return _STATUSES.get(status, otherwise) if isinstance(status, int) else otherwise
