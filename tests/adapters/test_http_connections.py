"""Which requests share a connection, and what comes of one that the server has closed."""

import asyncio
import threading

import pytest

from chordal_shared.steps.definition import step
from chordal_workers.adapters import http
from support.operations import Operation
from support.performing import Bench, outputs_of
from support.remotes import keeping_alive
from support.servers import wait_until


def ports(server):
    return [request.port for request in server.requests]


def test_requests_share_a_connection_but_no_cookie_and_only_under_one_credential():
    with keeping_alive() as server:
        for credential in ("the first word", "the first word", "the second word"):
            assert Operation(http.http_step, server.url, {}, credential=credential).attempt().outputs
    assert ports(server)[0] == ports(server)[1] != ports(server)[2]
    assert not any("cookie" in request.headers for request in server.requests)


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_a_repeatable_request_outlives_a_connection_that_is_closed_under_it(method):
    with keeping_alive(lambda request: request.served == 1) as server:
        request = Operation(http.http_step, server.url, {"method": method})
        assert [request.attempt().ending for _ in range(2)] == ["returned"] * 2
    assert [request.served for request in server.requests] == [1, 2, 1]


@pytest.mark.parametrize("config", [{}, {"dedupWindow": "60"}, {"lookup": "/{idempotencyKey}"}])
def test_a_request_with_an_effect_to_guard_never_meets_a_used_connection(config):
    with keeping_alive(lambda request: request.served == 1) as server:
        Operation(http.http_step, server.url, {}).attempt()
        pay = Operation(http.http_step, server.url, {"method": "POST", **config})
        assert [pay.attempt().ending for _ in range(2)] == ["returned"] * 2
    assert len(set(ports(server))) == len(server.requests) == 3


def test_an_async_step_awaits_several_requests_at_once():
    together = threading.Barrier(4)

    @step("outer")
    async def outer(ctx):
        replies = await asyncio.gather(*(http.request(ctx, f"get-{n}", "GET") for n in range(4)))
        return {"statuses": [reply.status for reply in replies]}

    with keeping_alive(lambda _: together.wait(30) >= 0) as server:
        assert outputs_of(Operation(outer, server.url, {}).attempt()) == {"statuses": [200] * 4}


def test_an_interruption_ends_the_wait_for_a_reply():
    release = threading.Event()
    with keeping_alive(lambda _: release.wait(30) and False) as server:
        bench, invocation = Bench(), Operation(http.http_step, server.url, {"method": "PUT"}).call
        # With a window, its thread is waited for and not given up.
        invocation.contract = http.http_step.contract_for({"method": "PUT", "dedupWindow": "60"})
        report = bench.start(invocation)
        wait_until(lambda: server.requests, "the request")
        bench.runner.interrupt(invocation)
        assert report.result(10).ending == "interrupted"
        release.set()
