"""What a collector is sent, under the standard variables and when it refuses."""

import time

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

from chordal import Client, Workflow
from chordal.maintenance.monitoring.metrics import registry_for
from chordal.maintenance.monitoring.traces import Trace, TraceSender
from chordal_shared.settings import Settings
from support import watched
from support.fleet import Fleet
from support.receiver import Receiver
from support.servers import RedisServer


@pytest.fixture
def client():
    with (
        RedisServer() as redis,
        Client(settings=Settings(url=redis.url, otlp_endpoint="http://unused")) as client,
    ):
        yield client


def traced(client, *runs, statuses=()):
    """The resource and the root span's attributes, for each trace that the collector took."""
    flow = Workflow("nothing")
    flow.sink("end", after=flow.source("start"))
    for run in runs:
        client.submit(flow, run_id=run).wait(30)
    with Receiver(*statuses) as collector:
        assert TraceSender(client.engine, collector.url).finish(time.monotonic() + 60)
    batches = [ExportTraceServiceRequest.FromString(body).resource_spans[0] for body in collector.taken]
    return [
        {
            each.key: each.value.string_value
            for each in (*batch.resource.attributes, *batch.scope_spans[0].spans[0].attributes)
        }
        for batch in batches
    ]


def test_a_trace_refused_with_400_is_dropped_and_the_next_is_sent(client):
    assert [trace["chordal.run"] for trace in traced(client, "bad", "good", statuses=[400])] == ["good"]
    assert (
        registry_for(client.engine.ledger).get_sample_value("chordal_dropped_total", {"kind": "traces"}) == 1
    )


def test_a_trace_that_is_refused_otherwise_is_kept_and_holds_up_no_other(client):
    assert [trace["chordal.run"] for trace in traced(client, "a", "b", statuses=[403, 403])] == ["b", "a"]


@pytest.mark.parametrize(
    ("variable", "value", "attribute", "expected"),
    [
        ("OTEL_SERVICE_NAME", "", "service.name", "chordal"),
        ("OTEL_SERVICE_NAME", "payouts", "service.name", "payouts"),
        ("OTEL_RESOURCE_ATTRIBUTES", "service.name=payouts", "service.name", "payouts"),
        ("OTEL_RESOURCE_ATTRIBUTES", "service.namespace=finance", "service.namespace", "finance"),
        ("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "4", "chordal.workflow", "noth"),
    ],
)
def test_the_standard_variables_shape_a_trace(client, monkeypatch, variable, value, attribute, expected):
    monkeypatch.setenv(variable, value)
    assert traced(client, "run")[0][attribute] == expected


@pytest.mark.parametrize(
    "setting", ["OTEL_SDK_DISABLED=True", "OTEL_TRACES_EXPORTER=none", "OTEL_TRACES_SAMPLER=always_off"]
)
def test_the_standard_variables_turn_traces_off(client, monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))
    assert traced(client, "run") == []


def test_a_resumed_run_has_spans_only_for_what_it_did_and_only_steps_name_a_worker(tmp_path):
    with Fleet(tmp_path, [watched.STEPS], lease=30) as fleet:
        fleet.start_worker()
        rows = [{"name": "ana", "amount": 1}, {"name": "bo", "amount": -1}]
        (first := fleet.client.submit(watched.checking(2, tmp_path), {"rows": rows})).wait(30)
        (resumed := first.resume()).wait(30)
        _, *spans = resumed.read(lambda view: list(Trace(view, "fleet", TracerProvider()).spans(time.time())))
    has_worker = {span.attributes["chordal.operation"]: "chordal.worker" in span.attributes for span in spans}
    assert has_worker == {"start": False, "each[=bo]/check": True, "each": False}
