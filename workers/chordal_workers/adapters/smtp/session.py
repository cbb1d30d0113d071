"""One SMTP conversation. Before the final dot nothing is delivered; after it, the mail may be."""

import base64
import functools
import re
import smtplib
import socket
from contextlib import ExitStack, closing, suppress
from urllib.parse import unquote

from chordal_shared.errors import EffectUnknown, StepError
from chordal_shared.steps.resources import ResolvedResource
from chordal_workers.adapters.errors import bad_input, nothing_done
from chordal_workers.adapters.options import split_uri
from chordal_workers.adapters.pool import Pool, key_of
from chordal_workers.adapters.smtp.message import Mail
from chordal_workers.adapters.tls import verifying_context

_LEADING_DOT = re.compile(rb"^\.", re.MULTILINE)
_DOMAIN = re.compile(
    r"([a-z0-9]([a-z0-9-]*[a-z0-9])?\.)+[a-z]([a-z0-9-]*[a-z0-9])?", re.IGNORECASE | re.ASCII
)
_NOT_A_HOST_NAME = re.compile(r"^localhost|\.(arpa|local|localdomain)$", re.IGNORECASE)


def _quit(server: smtplib.SMTP) -> None:
    with closing(server):
        server.putcmd("QUIT")


_pool = Pool[smtplib.SMTP](_quit, idle_seconds=4.0)


def deliver(mail: Mail, resource: ResolvedResource, timeout: float, accept_timeout: float) -> str:
    """Sends the mail, and returns the server's words of acceptance."""
    key = key_of(resource, timeout)
    server = _begin_on_used(_pool.take(key), mail, timeout) or _begin_on_new(resource, mail, timeout)
    with ExitStack() as on_failure:
        on_failure.callback(server.close)
        words = _finish(server, accept_timeout)
        on_failure.pop_all()
    _pool.give_back(key, server)
    return words


def _begin_on_used(server: smtplib.SMTP | None, mail: Mail, timeout: float) -> smtplib.SMTP | None:
    """None on any failure. Nothing has been delivered, and the session may only be stale, or used up."""
    if server and server.sock:
        with ExitStack() as on_failure, suppress(OSError, UnicodeError, StepError):
            on_failure.callback(server.close)
            server.sock.settimeout(timeout)
            _send_all_but_the_dot(server, mail)
            on_failure.pop_all()
            return server
    return None


def _begin_on_new(resource: ResolvedResource, mail: Mail, timeout: float) -> smtplib.SMTP:
    with ExitStack() as on_failure:
        try:
            server = on_failure.enter_context(closing(_connect(resource, timeout)))
            _secure(server, resource)
            _send_all_but_the_dot(server, mail)
        except smtplib.SMTPResponseException as error:
            raise _refusal("the session", error.smtp_code, error.smtp_error) from None
        except (OSError, UnicodeError) as error:
            raise nothing_done(f"the mail was not sent to {resource.uri}: {error}", "unavailable") from None
        on_failure.pop_all()
        return server


def _connect(resource: ResolvedResource, timeout: float) -> smtplib.SMTP:
    uri = split_uri(resource.uri, "smtp", "smtps")
    tls = resource.properties.get("tls", "required")
    if tls != "required" and (tls != "none" or uri.scheme == "smtps" or resource.credential is not None):
        raise bad_input(
            f"resource {resource.id!r} has tls={tls!r}; only smtp:// with no credential may have 'none'"
        )
    if (resource.credential is None) != (not uri.username):
        raise bad_input(f"resource {resource.id!r} needs both a user in its uri and a credential, or neither")
    name = resource.properties.get("helo")
    if name is not None and not _DOMAIN.fullmatch(name):
        raise bad_input(f"resource {resource.id!r} has helo={name!r:.200}, which is not a full domain name")
    host, name = uri.hostname or "", name or _own_domain()
    server: smtplib.SMTP
    if uri.scheme == "smtps":
        context = verifying_context(resource.properties.get("caFile"))
        server = smtplib.SMTP_SSL(host, uri.port or 465, name, timeout=timeout, context=context)
    else:
        server = smtplib.SMTP(host, uri.port or 587, name, timeout)
    if not name:
        assert server.sock is not None
        address = server.sock.getsockname()[0].partition("%")[0]
        name = f"[IPv6:{address}]" if ":" in address else f"[{address}]"
    server.local_hostname = name
    return server


@functools.cache
def _own_domain() -> str:
    """This host's full name, or nothing: RFC 5321 allows no bare name in EHLO."""
    name = socket.getfqdn()
    return name if _DOMAIN.fullmatch(name) and not _NOT_A_HOST_NAME.search(name) else ""


def _secure(server: smtplib.SMTP, resource: ResolvedResource) -> None:
    server.ehlo_or_helo_if_needed()
    if not isinstance(server, smtplib.SMTP_SSL) and resource.properties.get("tls") != "none":
        if not server.has_extn("starttls"):
            raise bad_input(
                f"{resource.uri} offers no STARTTLS; to send in the clear, set the property tls=none"
            )
        server.starttls(context=verifying_context(resource.properties.get("caFile")))
        server.ehlo_or_helo_if_needed()
    if resource.credential is not None:
        _log_in(server, unquote(split_uri(resource.uri, "smtp", "smtps").username or ""), resource.credential)


def _log_in(server: smtplib.SMTP, user: str, password: str) -> None:
    try:
        if (user + password).isascii():
            server.login(user, password)
            return
        # smtplib encodes logins as ASCII.
        code, _ = server.docmd("AUTH PLAIN", base64.b64encode(f"\0{user}\0{password}".encode()).decode())
    except smtplib.SMTPAuthenticationError as error:
        code = error.smtp_code
    if code != 235:
        # Without the server's text, which may echo what was sent.
        raise nothing_done(f"the login of {user!r} was refused with {code}", _class_of(code, "unauthorized"))


def _send_all_but_the_dot(server: smtplib.SMTP, mail: Mail) -> None:
    _expect(f"the sender {mail.sender}", server.docmd(f"MAIL FROM:<{mail.sender}>"), 2)
    # One refusal stops the mail for all, so that a failure never means "sent to some".
    for recipient in mail.recipients:
        _expect(f"the recipient {recipient}", server.docmd(f"RCPT TO:<{recipient}>"), 2)
    _expect("DATA", server.docmd("DATA"), 3)
    server.send(_LEADING_DOT.sub(b"..", mail.data).removesuffix(b"\r\n") + b"\r\n")


def _finish(server: smtplib.SMTP, accept_timeout: float) -> str:
    assert server.sock is not None
    server.sock.settimeout(accept_timeout)
    with suppress(OSError):  # Or the lone dot would wait 40 ms for the message's last acknowledgement.
        server.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        server.send(b".\r\n")
        code, text = server.getreply()
    except OSError as error:
        raise EffectUnknown(
            f"the mail was sent, but not answered: {error}", error_class="unavailable"
        ) from None
    if 400 <= code < 600:
        raise _refusal("the mail", code, text)
    if code // 100 != 2:
        raise EffectUnknown(f"the mail was sent, and answered with {code} {text!r:.200}")
    return text.decode(errors="replace")


def _expect(what: str, reply: tuple[int, bytes], first_digit: int) -> None:
    if reply[0] // 100 != first_digit:
        raise _refusal(what, *reply)


def _refusal(what: str, code: int, text: bytes | str) -> StepError:
    words = text.decode(errors="replace") if isinstance(text, bytes) else text
    permanent = "unauthorized" if code == 530 else "invalid_input"
    return nothing_done(f"the server refused {what}: {code} {words!r:.300}", _class_of(code, permanent))


def _class_of(code: int, permanent: str) -> str:
    return permanent if code >= 500 else "transient"
