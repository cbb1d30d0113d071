"""Sets up the webhook and the traces that the settings ask for."""

import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec

from chordal.engine.engine import Engine
from chordal.maintenance.monitoring.relay import Relay
from chordal.maintenance.monitoring.webhook import Webhook
from chordal_shared.settings import BadSetting, Settings

_FINISH_SECONDS = 5.0


def reporting_tasks(engine: Engine) -> list[Callable[[], float]]:
    """Returns a periodic task for each."""
    return [relay.run_once for relay in _relays(engine)]


def finish_reporting(engine: Engine) -> bool:
    """Sends what waits, for a few seconds at most. False if some of it still does."""
    finished = [relay.finish(time.monotonic() + _FINISH_SECONDS) for relay in _relays(engine)]
    return all(finished)


def _relays(engine: Engine) -> Iterator[Relay]:
    settings = engine.ledger.settings
    if settings.webhook:
        yield Webhook(engine.ledger, settings.webhook)
    if settings.otlp_endpoint:
        require_extras(settings)
        from chordal.maintenance.monitoring.traces import TraceSender

        yield TraceSender(engine, settings.otlp_endpoint)


def require_extras(settings: Settings) -> None:
    """Raises `BadSetting` if traces are asked for and OpenTelemetry is not installed."""
    if not settings.otlp_endpoint:
        return
    try:
        found = find_spec("opentelemetry.exporter.otlp.proto.http") and find_spec("opentelemetry.sdk")
    except ImportError:
        found = None
    if not found:
        raise BadSetting("CHORDAL_OTLP_ENDPOINT is set, so Chordal must be installed with its `otel` extra")
