"""How a model is reached: shared connections, certificates, proxies, and what a failure proves."""

import base64
import gzip
import json
import os
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import pytest
from msgspec.structs import replace

from chordal import step
from chordal_shared.model.attempt import Contract
from chordal_shared.model.plan import Resource
from chordal_workers.backends.inference import exchange
from chordal_workers.backends.inference.step import inference
from support.operations import refusal
from support.performing import Bench, call_of, outputs_of
from support.remotes import certificate, closed_port, http_server, keeping_alive
from support.servers import TcpServer, wait_until

ANSWER = {"model": "m", "choices": [{"message": {"content": "Yes."}, "finish_reason": "stop"}]}
BODY = json.dumps(ANSWER).encode()


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MODEL_KEY", "the first word")


def question(uri, step="chordal.inference", **properties):
    model = Resource(
        "model", "model", uri=uri, properties={"model": "m", **properties}, credential_ref="MODEL_KEY"
    )
    return call_of(step, {"text": "Well?"}, resources=[model], outputs={"text": "string"})


def ask(call, bench=None):
    return (bench or Bench()).start(call).result(30)


def test_calls_share_a_connection_but_no_cookie_and_only_under_one_credential(monkeypatch):
    bench = Bench()
    with keeping_alive(body=BODY) as server:
        for credential in ("the first word", "the first word", "the second word"):
            monkeypatch.setenv("MODEL_KEY", credential)
            assert outputs_of(ask(question(server.url), bench)) == {"text": "Yes."}
    assert [request.served for request in server.requests] == [1, 2, 1]
    assert not any("cookie" in request.headers for request in server.requests)


@pytest.mark.parametrize(("idempotent", "served"), [(True, [1, 2, 1]), (False, [1, 1])])
def test_only_an_idempotent_call_meets_a_used_connection_and_it_outlives_its_closing(idempotent, served):
    bench = Bench()
    with keeping_alive(lambda request: request.served == 1, BODY) as server:
        call = replace(question(server.url), contract=Contract(idempotent))
        assert [ask(call, bench).ending for _ in range(2)] == ["returned"] * 2
    assert [request.served for request in server.requests] == served


def test_a_new_connection_that_is_dropped_is_not_tried_again():
    with keeping_alive(lambda _: False) as server:
        assert ask(question(server.url)).ending == "raised"
    assert len(server.requests) == 1


def test_calls_wait_together_and_an_interruption_ends_only_its_own():
    bench, release = Bench(), threading.Event()
    with keeping_alive(lambda _: release.wait(30), BODY) as server:
        calls = [question(server.url) for _ in range(4)]
        first, *others = map(bench.start, calls)
        wait_until(lambda: len(server.requests) == 4, "the requests")
        bench.runner.interrupt(calls[0])
        assert first.result(10).ending == "interrupted"
        release.set()
        assert [report.result(10).ending for report in others] == ["returned"] * 3


@step("plain")
def plain(ctx, text):
    return ctx.call(inference, "ask", {"text": text})


@step("awaiting")
async def awaiting(ctx, text):
    return await ctx.call(inference, "ask", {"text": text})


@step("blocking")
async def blocking(ctx, text):
    return (lambda: ctx.call(inference, "ask", {"text": text}))()


@pytest.mark.parametrize("caller", [plain, awaiting, blocking])
def test_any_kind_of_step_can_call_it(caller):
    bench = Bench(caller)
    with keeping_alive(body=BODY) as server:
        for _ in range(2):
            assert outputs_of(bench.runner.perform(question(server.url, caller), bench)) == {"text": "Yes."}


def test_the_certificate_is_checked(tmp_path):
    tls = certificate(tmp_path)
    with http_server(lambda _: (200, ANSWER), tls.context) as server:
        assert "CERTIFICATE_VERIFY_FAILED" in refusal(ask(question(server.url)))
        assert server.requests == []
        assert ask(question(server.url, caFile=tls.ca_file)).ending == "returned"


def test_a_redirect_is_not_followed():
    with http_server(lambda _: (307, b"", {"location": "/elsewhere"})) as server:
        assert "answered 307" in refusal(ask(question(server.url)))
    assert len(server.requests) == 1


def test_a_compressed_reply_is_read_up_to_the_limit():
    def packed(body):
        return http_server(lambda _: (200, gzip.compress(body), {"content-encoding": "gzip"}))

    with packed(BODY) as small, packed(b" " * 5_000_000 + BODY) as large:
        bench = Bench(max_value_bytes=100_000)
        assert ask(question(small.url), bench).ending == "returned"
        assert "longer than 100000 bytes" in ask(question(large.url), bench).failure.message


def test_a_closed_port_means_that_nothing_was_sent():
    with closed_port() as port:
        assert "cannot be reached" in refusal(ask(question(f"http://127.0.0.1:{port}")))


def test_the_proxy_gets_the_request_and_its_own_password(monkeypatch):
    with http_server(lambda _: (200, ANSWER)) as proxy, closed_port() as port:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("://", "://ann:sesame@"))
        assert ask(question(f"http://127.0.0.1:{port}")).ending == "returned"
    assert proxy.requests[0].headers["proxy-authorization"] == "Basic YW5uOnNlc2FtZQ=="


@pytest.mark.parametrize("form", ["socks5://ann:sesame@{}", "http://ann:sesame@{}x", "http://ann:sesame@{}"])
def test_a_proxy_that_is_unusable_or_refuses_a_tunnel_means_that_nothing_was_sent(monkeypatch, form):
    with http_server(lambda _: (200, ANSWER)) as proxy, closed_port() as port:
        monkeypatch.setenv("ALL_PROXY", form.format(proxy.url.removeprefix("http://")))
        message = refusal(ask(question(f"https://127.0.0.1:{port}")))
    assert ("cannot be reached" in message, "sesame" in message, proxy.requests) == (True, False, [])


def test_a_url_keeps_its_escapes_and_may_hold_no_user():
    with http_server(lambda _: (200, ANSWER)) as proxy, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HTTP_PROXY", proxy.url.replace("://", "://ann:пароль@"))
        assert ask(question(f"{proxy.url}/a%3Ab c?sig=a%2Fb")).ending == "returned"
        assert "user name" in refusal(ask(question(proxy.url.replace("://", "://ann@"))))
    (request,) = proxy.requests
    assert request.path.endswith("/a%3Ab%20c/chat/completions?sig=a%2Fb")
    assert base64.b64decode(request.headers["proxy-authorization"].split()[1]).decode() == "ann:пароль"


@contextmanager
def answering(*replies):
    """Sends each reply, which is a list of parts, to one request of a connection, and then hangs up."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(self.rfile.read(int(self.headers["content-length"])))
            for part in replies[min(len(requests), len(replies)) - 1]:
                self.wfile.write(part)
                time.sleep(0.05)  # So that each part is read by itself.
            self.close_connection = len(requests) >= len(replies)

    with TcpServer(("127.0.0.1", 0), Handler) as server:
        yield f"http://127.0.0.1:{server.server_address[1]}", requests


@pytest.mark.parametrize(
    "broken",
    [
        [b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nab\r\n", b"zz\r\n"],
        [b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\nab"],
        [b"nonsense\r\n\r\n"],
    ],
)
def test_a_broken_reply_fails_the_call_at_once_and_is_not_asked_for_again(broken):
    bench, good = Bench(), b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(BODY), BODY)
    with answering([good], broken) as (url, requests):
        first, second = (ask(question(url), bench) for _ in range(2))
    assert (first.ending, second.ending, second.failure.error_class) == ("returned", "raised", "unavailable")
    assert len(requests) == 2


def test_a_reply_that_is_cut_off_in_its_headers_is_not_quoted():
    with answering([b"HTTP/1.1 200 OK\r\nset-cookie: who=me\r\nx"]) as (url, _):
        assert ask(question(url)).failure.message.endswith("the server closed the connection")


def test_a_model_that_stays_silent_times_out(monkeypatch):
    monkeypatch.setattr(exchange, "_CONNECT_SECONDS", 1)
    monkeypatch.setattr(exchange, "_SILENT_SECONDS", 0)
    release = threading.Event()
    with keeping_alive(lambda _: release.wait(30) and False) as server:
        report = ask(question(server.url))
        release.set()
    assert report.failure.error_class == "timeout"
