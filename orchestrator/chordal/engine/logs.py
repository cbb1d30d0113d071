"""Logging for workers, reconcilers and Flower, as text or as one JSON object a line."""

import json
import logging
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from chordal_shared.model.attempt import Invocation, Report
from chordal_shared.settings import Settings

_attempts = logging.getLogger("chordal.attempt")
_FIELDS = ("run", "node", "operation", "attempt", "step", "probe", "ending", "seconds", "error", "log")


class JsonFormatter(logging.Formatter):
    running: Callable[[], Invocation | None] = staticmethod(lambda: None)
    """A slot sets this, so that whatever is logged during a step says which step."""

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if invocation := JsonFormatter.running():
            line.update(_about(invocation))
        line.update((name, value) for name in _FIELDS if (value := vars(record).get(name)) is not None)
        if record.exc_text or record.exc_info:
            line["traceback"] = record.exc_text or self.formatException(record.exc_info)  # type: ignore[arg-type]
        return json.dumps(line, default=str)


def set_up_logging(settings: Settings) -> None:
    as_json = settings.log_format == "json"
    handler = logging.StreamHandler(sys.stderr)
    text = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
    handler.setFormatter(JsonFormatter() if as_json else text)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(as_json)
    logging.getLogger("chordal").setLevel(logging.WARNING if settings.local and not as_json else logging.INFO)


def log_attempt(invocation: Invocation, report: Report) -> None:
    """The report has had its credentials removed."""
    failure = report.failure
    fields = {**_about(invocation), "ending": report.ending, "seconds": round(report.seconds, 6)}
    fields.update(log=report.log or None)
    what = f"{'probe of ' * invocation.probing}{invocation.operation}"
    text = f"run {invocation.run_id!r}: {what} attempt {invocation.attempt}"
    if failure is None:
        _attempts.info("%s: %s", text, report.ending, extra=fields)
    else:
        fields["error"] = {"code": failure.code, "class": failure.error_class, "message": failure.message}
        _attempts.warning(
            "%s: %s %s %.300r", text, report.ending, failure.code, failure.message, extra=fields
        )


def _about(invocation: Invocation) -> dict[str, Any]:
    node, probe = invocation.node, {"probe": True} if invocation.probing else {}
    about = {"run": invocation.run_id, "node": node.id, "operation": invocation.operation}
    return {**about, "attempt": invocation.attempt, "step": node.impl, **probe}
