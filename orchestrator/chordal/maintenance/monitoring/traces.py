"""Sends each run that ends to an OpenTelemetry collector, as one trace made from its log."""

import hashlib
import logging
import os
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import requests
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags

from chordal.engine.engine import Engine
from chordal.history.attempts import AttemptSpan, attempt_spans
from chordal.history.runs import read_run
from chordal.history.view import RunView
from chordal.maintenance.monitoring.relay import Relay, TryLater, Undeliverable, refusal
from chordal_shared.errors import ChordalError, Unavailable
from chordal_shared.ledger.streams import StreamEntry
from chordal_shared.model.fields import RESULT
from chordal_shared.model.operation_id import node_of, parse_prefix, split_id, step_of
from chordal_shared.model.records import RunResult

MOST_SPANS = 10_000
_SPANS_AT_ONCE = 1000
_TROUBLED = ("FAILED", "RETRYING", "UNKNOWN", "LOST")
_SCOPE = InstrumentationScope("chordal")


class TraceSender(Relay):
    def __init__(self, engine: Engine, endpoint: str) -> None:
        super().__init__(engine.ledger, "traces")
        self._engine = engine
        self._endpoint = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        self._status: int | None = None
        # Its messages hold the URL, which may hold a password.
        logging.getLogger("opentelemetry.exporter").setLevel(logging.CRITICAL)

    @cached_property
    def _exporter(self) -> OTLPSpanExporter:
        session = requests.Session()
        # The exporter says only that it failed, and not whether trying again could help.
        session.hooks["response"].append(lambda reply, **_: setattr(self, "_status", reply.status_code))
        is_set = any(map(_variable, ("EXPORTER_OTLP_TRACES_TIMEOUT", "EXPORTER_OTLP_TIMEOUT")))
        return OTLPSpanExporter(self._endpoint, timeout=None if is_set else self.timeout, session=session)

    @cached_property
    def _provider(self) -> TracerProvider:
        """Supplies the sampler and the resource that the standard variables ask for."""
        ours = {"service.name": "chordal", "service.namespace": self._engine.ledger.settings.namespace}
        resource = Resource.create(ours).merge(OTELResourceDetector().detect())
        return TracerProvider(resource=resource, shutdown_on_exit=False)

    def deliver(self, entry: StreamEntry) -> None:
        if _variable("SDK_DISABLED") == "true" or _variable("TRACES_EXPORTER") == "none":
            return
        spans = self._spans(entry.fields["run"], entry.time)
        for first in range(0, len(spans), _SPANS_AT_ONCE):
            self._status = None
            if self._exporter.export(spans[first : first + _SPANS_AT_ONCE]) is not SpanExportResult.SUCCESS:
                raise refusal(self._status) if self._status else TryLater("the collector did not answer")

    def _spans(self, run_id: str, ended: float) -> list[ReadableSpan]:
        fleet = self._engine.ledger.fleet_id, self._provider
        try:
            return read_run(self._engine, run_id, lambda view: list(Trace(view, *fleet).spans(ended)))
        except Unavailable:
            raise
        except ChordalError as error:
            raise Undeliverable(error.message) from None


class Trace:
    """The spans of one run. Their ids derive from the run's, so sending them twice makes one trace."""

    def __init__(self, view: RunView, fleet_id: str, provider: TracerProvider) -> None:
        self._view = view
        self._seed = f"{fleet_id}\0{view.id}"
        self._provider, self._limits = provider, SpanLimits()
        self._common = {"chordal.run": view.id, "chordal.workflow": view.head.workflow}

    def spans(self, ended: float) -> Iterator[ReadableSpan]:
        view = self._view
        sampled = self._provider.sampler.should_sample(None, self._context("").trace_id, view.head.workflow)
        if sampled.decision is not Decision.RECORD_AND_SAMPLE:
            return
        attempts = list(islice(attempt_spans(view), MOST_SPANS + 1))
        outcome = (view.get(RESULT, RunResult) or RunResult("running")).outcome
        started = next(view.events()).time / 1000
        details = {"chordal.outcome": outcome, "chordal.truncated": len(attempts) > MOST_SPANS}
        problem = outcome if outcome in ("failed", "compensated") else None
        yield self._span(view.head.workflow, "", None, (started, ended), details, problem)
        known = {(attempt.operation, attempt.number) for attempt in attempts[:MOST_SPANS]}
        for attempt in attempts[:MOST_SPANS]:
            parent = _parent_of(attempt.operation)
            yield self._attempt_span(attempt, _name(*parent) if parent in known else "", ended)

    def _attempt_span(self, attempt: AttemptSpan, parent: str, ended: float) -> ReadableSpan:
        node = node_of(attempt.operation)
        is_step = self._view.program.locate(step_of(attempt.operation)).node.impl is not None
        details = {
            "chordal.node": node,
            "chordal.operation": attempt.operation,
            "chordal.attempt": attempt.number,
            "chordal.state": attempt.state,
            **({"chordal.worker": attempt.slot} if is_step else {}),
            **({"error.type": attempt.error} if attempt.error else {}),
        }
        problem = (attempt.error or attempt.state.lower()) if attempt.state in _TROUBLED else None
        times = attempt.start, attempt.end or ended
        return self._span(node, _name(attempt.operation, attempt.number), parent, times, details, problem)

    def _span(
        self,
        title: str,
        name: str,
        parent: str | None,
        times: tuple[float, float],
        details: dict[str, Any],
        problem: str | None,
    ) -> ReadableSpan:
        limits = self._limits
        attributes = BoundedAttributes(
            limits.max_span_attributes,
            {**self._common, **details},
            max_value_len=limits.max_span_attribute_length,
        )
        return ReadableSpan(
            title,
            self._context(name),
            None if parent is None else self._context(parent),
            self._provider.resource,
            attributes,
            status=Status(StatusCode.ERROR, problem) if problem else Status(StatusCode.UNSET),
            start_time=int(times[0] * 1e9),
            end_time=int(times[1] * 1e9),
            instrumentation_scope=_SCOPE,
        )

    def _context(self, name: str) -> SpanContext:
        trace, span = _number(self._seed, 16), _number(f"{self._seed}\0{name}", 8)
        return SpanContext(trace, span, is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED))


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


def _name(operation: str, attempt: int) -> str:
    return f"{operation}\0{attempt}"


def _parent_of(operation: str) -> tuple[str, int]:
    """The loop, subworkflow or calling step that an operation lies in, and which attempt of it."""
    prefix = split_id(operation)[0]
    scope = parse_prefix(prefix) if prefix else None
    return (scope.owner, scope.attempt) if scope and scope.kind != "undo" else ("", 0)


def _number(text: str, size: int) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:size])
