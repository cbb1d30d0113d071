import base64
import gzip
import json
import random
import re
import secrets
import subprocess
import sys
import threading
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from chordal_shared.steps.definition import step
from chordal_workers.adapters import http
from support.operations import Operation, refusal
from support.performing import outputs_of
from support.remotes import certificate, closed_port, http_server

POST = {"method": "POST", "path": "/payments"}
WINDOW = {**POST, "dedupWindow": "PT24H"}
LOOKUP = {**POST, "lookup": "/payments/{idempotencyKey}", "settle": "30"}
SEARCH = {**POST, "lookup": "/payments?reference={idempotencyKey}", "lookupField": "page.data"}
FORM = {"contentType": "application/x-www-form-urlencoded"}


def operation(server, config, inputs=None, **options):
    return Operation(http.http_step, server.url + "/v1", config, inputs, **options)


@pytest.mark.parametrize(
    ("config", "guarantee", "idempotent"),
    [
        ({}, "at-least-once", True),
        ({"method": "PUT"}, "at-least-once", True),
        ({"method": "DELETE"}, "at-least-once", True),
        (POST, "at-most-once", False),
        ({"method": "PATCH"}, "at-most-once", False),
        ({**POST, "readOnly": "true"}, "at-least-once", True),
        (WINDOW, "idempotent-within-window", True),
        (LOOKUP, "reconciled", False),
    ],
)
def test_the_contract_follows_from_the_config(config, guarantee, idempotent):
    contract = http.http_step.contract_for(config)
    assert (contract.guarantee, contract.idempotent, contract.fences) == (guarantee, idempotent, False)


def test_durations_are_seconds_or_iso():
    contract = http.http_step.contract_for({**LOOKUP, **WINDOW, "patience": "0.5"})
    assert (contract.dedup_window, contract.settle, contract.patience) == (86_400, 30, 0.5)


def test_every_attempt_sends_the_same_bytes_under_the_same_key():
    with http_server(lambda request: (201, {"id": "p1"}, {"set-cookie": "session=1"})) as server:
        first = operation(server, WINDOW, {"payee": "Zoë", "amount": 5})
        report = first.attempt(1)
        operation(server, WINDOW, {"amount": 5, "payee": "Zoë"}).attempt(2)
    one, two = server.requests
    assert (one.path, one.body, one.headers.items()) == (two.path, two.body, two.headers.items())
    assert json.loads(one.body) == {"amount": 5, "payee": "Zoë"}
    assert one.headers["idempotency-key"] == f'"{first.key}"'
    outputs = outputs_of(report)
    assert (outputs["status"], outputs["body"]) == (201, {"id": "p1"})
    assert "set-cookie" not in outputs["headers"]
    assert report.facts["target"] == first.target == f"POST {server.url}/v1/payments"


def test_the_key_can_go_unquoted_and_into_a_form():
    form = {**FORM, "keyField": "metadata[ref]"}
    with http_server(lambda request: 204) as server:
        pay = operation(
            server, {**POST, **form, "keyHeader": "X-Id", "keyQuoted": "false"}, {"note": "a&b=c"}
        )
        assert outputs_of(pay.attempt())["body"] is None
    (request,) = server.requests
    assert request.headers["x-id"] == pay.key
    assert parse_qs(request.body.decode()) == {"note": ["a&b=c"], "metadata[ref]": [pay.key]}


@pytest.mark.parametrize(
    ("config", "status", "ending", "error_class"),
    [
        (POST, 400, "declined", "invalid_input"),
        (POST, 401, "declined", "unauthorized"),
        (POST, 404, "declined", "not_found"),
        (POST, 409, "declined", "transient"),
        (POST, 422, "declined", "invalid_input"),
        (WINDOW, 409, "raised", "transient"),
        (LOOKUP, 409, "raised", "transient"),
        (WINDOW, 422, "raised", "invalid_input"),
        ({**WINDOW, "mismatchStatus": ""}, 422, "declined", "invalid_input"),
        (WINDOW, 429, "declined", "rate_limit"),
        (POST, 500, "raised", "transient"),
        (POST, 503, "raised", "unavailable"),
        (POST, 504, "raised", "timeout"),
        ({**POST, "refusalStatus": "501 503"}, 503, "declined", "unavailable"),
        ({"method": "PUT"}, 502, "raised", "unavailable"),
        ({}, 503, "declined", "unavailable"),
        (POST, 302, "raised", "invalid_input"),
        (POST, 303, "raised", "invalid_input"),
        (POST, 307, "declined", "invalid_input"),
        (POST, 308, "declined", "invalid_input"),
    ],
)
def test_a_status_proves_only_what_it_can(config, status, ending, error_class):
    with http_server(lambda request: (status, b"no", {"location": "/again"})) as server:
        report = operation(server, config).attempt()
    assert (report.ending, report.failure.error_class) == (ending, error_class)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        ({"tag": ["a", "b"], "none": None, "expand[]": ["x"]}, "expand[]=x&tag=a&tag=b"),
        (
            {
                "items": [{"price": "p", "tax": [1, 2]}],
                "metadata": {"paid": True, "no": None},
                "expand": ["x"],
            },
            "expand[0]=x&items[0][price]=p&items[0][tax][0]=1&items[0][tax][1]=2&metadata[paid]=true",
        ),
    ],
)
def test_a_flat_form_repeats_names_and_a_nested_one_has_brackets(fields, sent):
    with http_server(lambda request: 200) as server:
        operation(server, {**POST, **FORM}, fields).attempt()
    assert unquote(server.requests[0].body.decode()) == sent


@pytest.mark.parametrize(("kind", "code"), [("idempotency_error", "CH-4252"), ("card_error", "CH-4251")])
def test_a_400_that_says_the_key_was_used_before_is_no_proof_of_absence(kind, code):
    with http_server(lambda request: (400, {"error": {"type": kind}})) as server:
        assert operation(server, WINDOW).attempt().failure.code == code


def test_a_listed_status_counts_as_success():
    with http_server(lambda request: 404) as server:
        report = operation(server, {"method": "DELETE", "acceptStatus": "404 410"}).attempt()
    assert outputs_of(report)["status"] == 404


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    ("header", "delay"),
    [("7", 7), ("soon", None), ("-1", None), ("9" * 400, 86_400), ("Sun, 06 Nov 1994 08:49:37 GMT", 0)],
)
def test_retry_after_is_passed_on(status, header, delay):
    with http_server(lambda request: (status, b"", {"retry-after": header})) as server:
        assert operation(server, WINDOW).attempt().failure.retry_after == delay


def test_a_refused_connection_did_nothing_but_a_lost_reply_is_unknown():
    with closed_port() as port:
        assert "was not sent" in refusal(
            Operation(http.http_step, f"http://127.0.0.1:{port}", POST).attempt()
        )
    with http_server(lambda request: None) as server:
        assert operation(server, POST).attempt().ending == "raised"
        assert len(server.requests) == 1
        assert operation(server, {}).attempt().ending == "declined"


def test_a_reply_that_is_too_late_is_unknown():
    release = threading.Event()
    with http_server(lambda request: release.wait() and 200) as server:
        report = operation(server, {**POST, "timeout": "0.3"}).attempt()
        release.set()
    assert (report.ending, report.failure.error_class) == ("raised", "timeout")


@pytest.mark.parametrize("quoted", ["true", "false"])
@pytest.mark.parametrize("stored", [str, lambda key: key.strip('"')], ids=["verbatim", "parsed"])
@pytest.mark.parametrize("config", [LOOKUP, SEARCH], ids=["record", "search"])
def test_the_look_up_finds_a_payment_however_the_server_stored_its_key(config, stored, quoted):
    paid = {}

    def bank(request):
        if request.method == "POST":
            paid[stored(request.headers["idempotency-key"])] = json.loads(request.body)
            return None
        found = paid.get(unquote(re.split("[/=]", request.path)[-1]))
        if config is SEARCH:
            return 200, {"page": {"data": [found] if found else []}}
        return (200, found) if found else 404

    with http_server(bank) as server:
        pay = operation(server, {**config, "keyQuoted": quoted}, {"amount": 5}, outputs={"body": "json"})
        assert pay.probe().ending == "absent"
        assert len(server.requests) == (2 if quoted == "true" else 1)
        assert pay.attempt().ending == "raised"
        found = pay.probe()
    assert (found.ending, outputs_of(found)) == ("committed", {"body": {"amount": 5}})


@pytest.mark.parametrize(
    ("bare", "quoted", "verdict"),
    [(404, 400, "indeterminate"), (500, 404, "indeterminate"), (400, (200, {"id": 1}), "committed")],
)
def test_absence_needs_a_clear_answer_for_both_spellings_of_the_key(bare, quoted, verdict):
    with http_server(lambda request: quoted if "%22" in request.path else bare) as server:
        assert operation(server, LOOKUP).probe().ending == verdict


@pytest.mark.parametrize(
    ("config", "reply", "verdict"),
    [
        (LOOKUP, (200, b"<html>Please log in</html>"), "indeterminate"),
        (LOOKUP, (200, []), "indeterminate"),
        (LOOKUP, (200, b"null"), "indeterminate"),
        (LOOKUP, (202, {"state": "pending"}), "indeterminate"),
        (LOOKUP, (302, b"", {"location": "/login"}), "indeterminate"),
        (LOOKUP, (404, b"", {"age": "40"}), "indeterminate"),
        (LOOKUP, (404, b"", {"age": "0"}), "absent"),
        (SEARCH, (200, {"page": {"data": []}}, {"age": "10"}), "indeterminate"),
        (LOOKUP, 410, "indeterminate"),
        (LOOKUP, 500, "indeterminate"),
        (LOOKUP, None, "indeterminate"),
        (SEARCH, (200, {"page": {"data": []}}), "absent"),
        (SEARCH, (200, {"page": {"data": [{"id": 1}]}}), "committed"),
        (SEARCH, (200, {"page": {"data": [{"id": 1}, {"id": 2}]}}), "conflicting"),
        (SEARCH, (200, {"page": {"data": None}}), "indeterminate"),
        (SEARCH, (200, {"error": "busy"}), "indeterminate"),
        (SEARCH, 404, "indeterminate"),
    ],
)
def test_a_look_up_gives_a_verdict_only_on_a_clear_answer(config, reply, verdict):
    with http_server(lambda request: reply) as server:
        assert operation(server, config).probe().ending == verdict


@pytest.mark.parametrize("auth", ["bearer", "basic", "header:X-Api-Key"])
def test_a_redirect_takes_no_credential_to_another_origin(auth):
    token = secrets.token_hex(16)
    with http_server(lambda request: (200, {"ok": True})) as elsewhere:
        hops = {"/v1": "/moved", "/moved": elsewhere.url + "/file"}
        with http_server(lambda request: (302, b"", {"location": hops[request.path]})) as server:
            get = operation(
                server, {"header.X-Tenant": "a"}, credential=token + "\n", properties={"auth": auth}
            )
            assert outputs_of(get.attempt())["body"] == {"ok": True}
    sent = base64.b64encode(token.encode()).decode() if auth == "basic" else token
    assert [sent in str(request.headers) for request in server.requests] == [True, True]
    (request,) = elsewhere.requests
    assert {name.lower() for name in request.headers} == {
        "host",
        "connection",
        "accept",
        "accept-encoding",
        "user-agent",
    }


def test_a_redirect_loop_ends():
    with http_server(lambda request: (302, b"", {"location": "/v1"})) as server:
        assert "302" in refusal(operation(server, {}).attempt())
    assert len(server.requests) == 6


def test_an_echoed_credential_stays_out_of_the_report():
    token = secrets.token_hex(100)
    with http_server(
        lambda request: (401, b"x" * 100 + request.headers["authorization"].encode() * 3)
    ) as server:
        report = operation(server, POST, credential=token).attempt()
    assert "401" in refusal(report)
    assert token[:10] not in repr(report) and token[-10:] not in repr(report)


def test_tls_is_verified_and_never_dropped_by_a_redirect(tmp_path):
    tls = certificate(tmp_path)
    with (
        http_server(lambda request: 200) as plain,
        http_server(lambda request: (302, b"", {"location": plain.url}), tls.context) as server,
    ):
        assert "CERTIFICATE_VERIFY_FAILED" in refusal(operation(server, POST).attempt())
        assert server.requests == []
        assert "302" in refusal(operation(server, {}, properties={"caFile": tls.ca_file}).attempt())
    assert plain.requests == []


@pytest.mark.parametrize(
    "reply",
    [
        (200, b"x" * 2000),
        (200, gzip.compress(b"x" * 200_000), {"content-encoding": "gzip"}),
        (200, b"{", {"content-type": "application/json"}),
        (200, b"half", {"content-length": 100}),
    ],
    ids=["large", "compressed", "malformed", "cut"],
)
def test_a_bad_body_fails_a_read_but_never_undoes_a_write(reply):
    limit = {"maxResponseBytes": "1000"}
    with http_server(lambda request: reply) as server:
        assert operation(server, limit).attempt().ending == "declined"
        written = operation(server, {**POST, **limit}).attempt()
    assert (written.ending, set(written.outputs)) == ("returned", {"status", "headers"})
    assert "but its body" in written.log


def test_binary_ports_carry_bytes_both_ways():
    data = base64.b64encode(bytes(range(256))).decode()
    ports = {"body": "binary"}
    with http_server(lambda request: (200, request.body)) as server:
        report = operation(server, {"method": "PUT"}, {"body": data}, ports=ports, outputs=ports).attempt()
    assert server.requests[0].body == bytes(range(256))
    assert outputs_of(report) == {"body": data}


def test_any_value_arrives_as_itself_or_is_refused():
    rng = random.Random(4)
    pieces = [*"?#&=%/\\.:@+ {}é日\r\n", "..", "%2F", "{id}", "a"]
    arrived = 0
    with http_server(lambda request: 200) as server:
        for _ in range(120):
            value = "".join(rng.choices(pieces, k=rng.randint(0, 3)))
            report = operation(
                server, {"path": "/items/{id}/x?q={id}"}, {"id": value, "more": value}
            ).attempt()
            if report.ending == "returned":
                arrived += 1
                url = urlsplit(server.requests.pop().path)
                assert [unquote(level) for level in url.path.split("/")] == ["", "v1", "items", value, "x"]
                assert parse_qs(url.query) == {"q": [value], "more": [value]}
            assert server.requests == []
    assert arrived > 40


@pytest.mark.parametrize(
    ("config", "inputs", "words"),
    [
        ({"dedupWindw": "5"}, {}, "'dedupWindw' means nothing"),
        ({**POST, "dedupWindow": "a day"}, {}, "'dedupWindow' is 'a day'"),
        ({**POST, "dedupWindow": "0"}, {}, "longer than zero"),
        ({"method": "post"}, {}, "'method' is 'post'"),
        ({"dedupWindow": "5"}, {}, "requests that write"),
        ({**POST, "settle": "5"}, {}, "need a 'lookup'"),
        ({**POST, "lookup": "/payments"}, {}, "must name this request"),
        ({**POST, "lookup": "/payments?key={idempotencyKey}"}, {}, "lookupField"),
        ({**POST, "lookup": "/payments/{reference}"}, {}, "needs an input named 'reference'"),
        (LOOKUP, {"idempotencyKey": "mine"}, "rename the input"),
        ({"method": "DELETE", "path": "/a/{id}", "lookup": "/a/{id}"}, {"id": 1}, "whether or not"),
        ({**POST, **FORM}, {"metadata": {"a][b": 1}}, "would read as another"),
        ({"path": "/a/{id}"}, {"id": ".."}, "'..'"),
        ({"path": "/a/{id}"}, {"id": None}, "must be text"),
        ({"path": "/a/{id"}, {}, "lone"),
        ({"path": "http://127.0.0.1/"}, {}, "below the resource's uri"),
        ({"header.X-Note": "{note}"}, {"note": "a\r\nX-Admin: 1"}, "one line"),
        ({}, {"headers": {"Host": "other"}}, "set by the adapter"),
        ({"header.Authorization": "x"}, {}, "credential"),
        (POST, {"body": {}, "amount": 5}, "no use for the input 'amount'"),
        ({}, {"body": {}}, "has no body"),
        ({"resource": "bank"}, {}, "no resource 'bank'"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_sent(config, inputs, words):
    with http_server(lambda request: 200) as server:
        assert words in refusal(operation(server, config, inputs).attempt())
    assert server.requests == []


def test_an_output_that_cannot_be_filled_is_refused_before_sending():
    with http_server(lambda request: 200) as server:
        assert "no output 'receipt'" in refusal(operation(server, POST, outputs={"receipt": None}).attempt())
    assert server.requests == []


def test_each_call_from_a_step_has_a_key_of_its_own():
    @step("test.pay_twice")
    def pay_twice(ctx):
        first = http.request(
            ctx, "fee", "POST", "/to/{who}", values={"who": "a b"}, body={"n": 1}, dedup_window=60
        )
        second = http.request(ctx, "scan", "POST", body=b"\xff", query={"x": [1, 2]}, key_quoted=False)
        return {"answers": [first.body, second.status]}

    with http_server(lambda request: (201, {"id": 7})) as server:
        assert outputs_of(Operation(pay_twice, server.url, {}).attempt()) == {"answers": [{"id": 7}, 201]}
    fee, scan = server.requests
    assert (fee.path, fee.body, scan.path, scan.body) == ("/to/a%20b", b'{"n":1}', "/?x=1&x=2", b"\xff")
    assert fee.headers["idempotency-key"].strip('"') != scan.headers["idempotency-key"]


def test_reading_a_contract_imports_no_client_library():
    script = """
import sys
from chordal_shared.steps.registry import Registry
for name in ("http", "postgres", "file", "s3", "smtp"):
    assert Registry(allow=["*"]).get("chordal." + name).contract_for({})
print(sorted({"httpx", "psycopg", "botocore", "smtplib"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
