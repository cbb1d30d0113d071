import email
import email.policy
import random
import secrets

import pytest
from aiosmtpd.smtp import AuthResult

from chordal_shared.errors import StepError
from chordal_shared.steps.definition import step
from chordal_workers.adapters import smtp
from chordal_workers.adapters.smtp import session
from chordal_workers.adapters.smtp.message import compose
from support.operations import Operation, refusal
from support.performing import outputs_of
from support.remotes import certificate, closed_port, faulty_link, smtp_server

MAIL = {"from": "Bills <bills@example.com>", "to": "ann@example.com", "subject": "Paid", "text": "Thank you"}
CLEAR = {"tls": "none"}


@pytest.fixture
def server():
    with smtp_server() as mailbox:
        yield mailbox


def operation(port, *, origin="smtp://127.0.0.1", properties=CLEAR, credential=None, **inputs):
    uri = f"{origin}:{port}"
    return Operation(
        smtp.smtp_step, uri, {}, {**MAIL, **inputs}, properties=properties, credential=credential
    )


def parsed(data):
    return email.message_from_bytes(data, policy=email.policy.default)


def test_a_mail_arrives_as_it_was_written(server):
    text = "Grüße\n.\n..dots\r.\r\nQUIT\n"
    send = operation(server.port, subject="Bezahlt ✓", text=text, bcc=["audit@example.com"])
    report = send.attempt()
    assert (send.contract.guarantee, send.contract.probe) == ("at-most-once", False)
    assert outputs_of(report) == {"messageId": f"<{send.key}@example.com>", "reply": "Queued as 42"}
    assert (
        report.facts["target"]
        == send.target
        == "mail to ann@example.com, audit@example.com through 127.0.0.1"
    )
    (envelope,) = server.messages
    message = parsed(envelope.content)
    assert (envelope.mail_from, envelope.rcpt_tos) == (
        "bills@example.com",
        ["ann@example.com", "audit@example.com"],
    )
    assert (message["subject"], message.get_content().splitlines()) == ("Bezahlt ✓", text.splitlines())
    assert b"audit" not in envelope.content


@pytest.mark.parametrize(
    ("host", "helo", "greeting"),
    [
        ("worker-7f9c", {}, "[127.0.0.1]"),
        ("localhost.localdomain", {}, "[127.0.0.1]"),
        ("1.0.0.127.in-addr.arpa", {}, "[127.0.0.1]"),
        ("my_host.example.com", {}, "[127.0.0.1]"),
        ("worker.example.com", {}, "worker.example.com"),
        ("worker", {"helo": "out.example.com"}, "out.example.com"),
    ],
)
def test_the_greeting_is_a_full_name_or_an_address(server, monkeypatch, host, helo, greeting):
    monkeypatch.setattr("socket.getfqdn", lambda: host)
    monkeypatch.setattr(session, "_own_domain", session._own_domain.__wrapped__)
    report = operation(server.port, properties=CLEAR | helo).attempt()
    assert (report.ending, server.greeted_as) == ("returned", greeting)


def test_a_malformed_host_or_greeting_did_nothing(server):
    assert "was not sent" in refusal(operation(server.port, origin="smtp://mail..example").attempt())
    assert "full domain" in refusal(operation(server.port, properties=CLEAR | {"helo": "a\r\nb"}).attempt())


def test_a_lone_dot_in_plain_text_does_not_end_the_mail(server):
    operation(server.port, text="a\n.\r.\r\n..b").attempt()
    assert parsed(server.messages[0].content).get_content().splitlines() == ["a", ".", ".", "..b"]


def test_a_connection_lost_after_the_final_dot_is_unknown(server):
    server.hang_up_after_storing = True
    assert (operation(server.port).attempt().ending, len(server.messages)) == ("raised", 1)


@pytest.mark.parametrize("command", [b"ehlo", b"MAIL FROM", b"RCPT TO", b"DATA"])
def test_a_connection_lost_before_it_did_nothing(server, command):
    with faulty_link(server.port, command, "lose-reply") as link:
        assert (operation(link.port).attempt().ending, server.messages) == ("declined", [])


def test_a_connection_lost_on_leaving_is_still_a_delivery(server):
    with faulty_link(server.port, b"QUIT", "cut") as link:
        assert (operation(link.port).attempt().ending, len(server.messages)) == ("returned", 1)


@pytest.mark.parametrize("at", ["bob@example.com", "DATA"])
@pytest.mark.parametrize(("reply", "error_class"), [("451 Later", "transient"), ("550 No", "invalid_input")])
def test_a_refusal_means_that_nobody_got_it(server, at, reply, error_class):
    server.replies[at] = reply
    report = operation(server.port, cc="bob@example.com").attempt()
    assert (report.ending, report.failure.error_class, server.messages) == ("declined", error_class, [])


def test_nothing_goes_in_the_clear_unless_the_resource_says_so(server):
    assert "no STARTTLS" in refusal(operation(server.port, properties={}).attempt())
    login = {"origin": "smtp://bills@127.0.0.1", "credential": secrets.token_hex(8)}
    assert "no credential" in refusal(operation(server.port, **login).attempt())
    assert server.messages == []
    with closed_port() as port:
        assert "was not sent" in refusal(operation(port).attempt())


@pytest.mark.parametrize("scheme", ["smtp", "smtps"])
@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.2"])
def test_the_certificate_must_be_trusted_and_name_the_host(tmp_path, scheme, address):
    tls = certificate(tmp_path, address)
    origin = f"{scheme}://127.0.0.1"
    with smtp_server(**{"tls_context" if scheme == "smtp" else "ssl_context": tls.context}) as server:
        assert "VERIFY_FAILED" in refusal(operation(server.port, origin=origin, properties={}).attempt())
        report = operation(server.port, origin=origin, properties={"caFile": tls.ca_file}).attempt()
    assert (report.ending, len(server.messages)) == (
        ("returned", 1) if address == "127.0.0.1" else ("declined", 0)
    )


@pytest.mark.filterwarnings("ignore:Session.login_data")
@pytest.mark.parametrize("start", ["plain", "pâss"])
def test_the_credential_logs_in(tmp_path, start):
    tls, password = certificate(tmp_path), start + secrets.token_hex(8)

    def check(server, session, envelope, mechanism, given):
        return AuthResult(success=given == (b"bills@example.com", password.encode()), handled=False)

    resource = {"origin": "smtp://bills%40example.com@127.0.0.1", "properties": {"caFile": tls.ca_file}}
    with smtp_server(tls_context=tls.context, authenticator=check, auth_required=True) as server:
        wrong = operation(server.port, credential=password + "x", **resource).attempt()
        right = operation(server.port, credential=password, **resource).attempt()
    assert (wrong.ending, wrong.failure.error_class) == ("declined", "unauthorized")
    assert (right.ending, len(server.messages)) == ("returned", 1)


@pytest.mark.parametrize(
    "inputs",
    [
        {"subject": "Hi\r\nBcc: eve@example.com"},
        {"to": "ann@example.com, eve@example.com"},
        {"to": "ann@example.com>\r\nRCPT TO:<eve@example.com"},
        {"to": "ann"},
        {"to": []},
        {"from": None},
        {"text": None},
        {"body": "misnamed"},
        {"attachments": [{"name": "a"}]},
    ],
)
def test_a_mistake_is_refused(server, inputs):
    report = operation(server.port, **inputs).attempt()
    assert (report.ending, report.failure.code, server.messages) == ("declined", "CH-4250", [])


def test_no_text_adds_a_header_or_a_recipient():
    rng = random.Random(4)
    pieces = [
        *'",;:<>@\\()é日',
        " ",
        "a" * 40,
        "=?utf-8?q?=0D=0ABcc:_eve@example.com?=",
        "\u2028",
        "Ann",
        "J.",
    ]
    expected = parsed(compose(MAIL, "key").data).keys()
    composed = 0
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 6))).strip()
        quoted = text.replace("\\", "\\\\").replace('"', '\\"')
        for fields in (
            {"subject": text},
            {"to": f"{text} <ann@example.com>"},
            {"to": f'"{quoted}" <ann@example.com>'},
        ):
            try:
                mail = compose({**MAIL, **fields}, "key")
            except StepError:
                continue
            composed += 1
            message = parsed(mail.data)
            assert (message.keys(), message["subject"].strip()) == (expected, fields.get("subject", "Paid"))
            assert (
                [each.addr_spec for each in message["to"].addresses] == mail.recipients == ["ann@example.com"]
            )
    assert composed > 400


def test_a_step_can_send_html_and_attachments(server):
    @step("test.notify")
    def notify(ctx):
        parts = {"text": "Hi", "html": "<p>Hi</p>", "attachments": {"été.bin": b"\xff\0"}}
        sent = smtp.send(
            ctx, "mail", sender="a@example.com", to="Zoë <b@example.com>", subject="Scan", **parts
        )
        return {"id": sent.message_id}

    report = Operation(notify, f"smtp://127.0.0.1:{server.port}", {}, properties=CLEAR).attempt()
    message = parsed(server.messages[0].content)
    assert outputs_of(report) == {"id": message["message-id"]}
    assert (message["to"], message.get_body().get_content().strip()) == ("Zoë <b@example.com>", "<p>Hi</p>")
    assert [(part.get_filename(), part.get_content()) for part in message.iter_attachments()] == [
        ("été.bin", b"\xff\0")
    ]


def test_mails_share_a_session_and_one_that_breaks_before_the_dot_costs_nothing(server):
    with faulty_link(server.port, b"third@example.com", "cut") as link:
        reports = [operation(link.port, to=f"{name}@example.com").attempt() for name in ("a", "b")]
        assert server.greetings == 1
        reports.append(operation(link.port, to="third@example.com").attempt())
    assert [report.ending for report in reports] == ["returned"] * 3
    assert (len(server.messages), server.greetings) == (3, 2)
