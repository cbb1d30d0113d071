"""What an HTTP reply proves, and the outputs that it gives."""

import base64
from contextlib import suppress
from typing import Any

from chordal_shared import values
from chordal_shared.errors import KEY_REUSED, EffectUnknown
from chordal_shared.steps.error_classes import class_of_status
from chordal_shared.steps.verdicts import Absent, Committed, Conflicting, Indeterminate, ProbeResult
from chordal_workers.adapters.errors import nothing_done
from chordal_workers.adapters.http.exchange import HttpReply
from chordal_workers.adapters.http.options import HttpOptions, listed
from chordal_workers.adapters.http_client import retry_after

_OWN_CLASSES = {407: "unauthorized", **dict.fromkeys((409, 423, 425, 529), "transient")}


def succeeded(reply: HttpReply, options: HttpOptions) -> bool:
    by_default = 200 <= reply.status < 300 and not listed(reply.status, options.refusal_status)
    return by_default or listed(reply.status, options.accept_status)


def failure(reply: HttpReply, options: HttpOptions, message: str) -> Exception:
    status = reply.status
    otherwise = "transient" if status >= 500 else "invalid_input"
    error_class = _OWN_CLASSES.get(status) or class_of_status(status, otherwise)
    delay = retry_after(reply.headers)
    refusal = nothing_done(message, error_class, delay)
    if options.reads or listed(status, options.refusal_status):
        return refusal
    if options.keyed and listed(status, options.in_flight_status):
        message += " (a request with this key is in flight)"
    elif (options.keyed and listed(status, options.mismatch_status)) or _says_key_was_reused(reply):
        return EffectUnknown(
            f"{message} (this key was used for another request)", error_class, code=KEY_REUSED
        )
    elif status in (307, 308) or 400 <= status < 499:
        return refusal
    # A gateway sends 5xx after passing a request on, and 302 or 303 leads to a result or to a login page.
    return EffectUnknown(message, error_class=error_class, retry_after=delay)


def body_of(reply: HttpReply, form: str) -> Any:
    """The body as JSON, text or base64. Raises ValueError if it cannot be had in that form."""
    if reply.problem:
        raise ValueError(reply.problem)
    if form == "base64":
        return base64.b64encode(reply.body).decode()
    try:
        text = reply.body.decode(reply.charset).removeprefix("\ufeff")
    except (UnicodeError, LookupError):
        raise ValueError(f"is not {reply.charset} text; use a binary port or response=base64") from None
    is_json = reply.headers.get("content-type", "").partition(";")[0].strip().lower().endswith("json")
    if form == "text" or (form == "auto" and text and not is_json):
        return text
    try:
        return values.decode(text) if text else None
    except values.BadValue:
        raise ValueError("is not JSON") from None


def verdict(reply: HttpReply, field: str | None) -> ProbeResult:
    """Judge a look-up. A `Committed` holds the record that was found."""
    if reply.status == 404 and field is None:
        return _absent(reply, "the look-up answered 404")
    if reply.status != 200:
        return Indeterminate(f"the look-up answered {reply.status}")
    try:
        found = body_of(reply, "json")
    except ValueError as problem:
        return Indeterminate(f"the look-up's reply {problem}")
    if field is None:
        if isinstance(found, dict) and found:
            return Committed(found)
        return Indeterminate("the look-up's reply is not one record; if it lists matches, set 'lookupField'")
    for name in filter(None, field.split(".")):
        if not isinstance(found, dict) or name not in found:
            return Indeterminate(f"the look-up's reply has no field {field!r}")
        found = found[name]
    if not isinstance(found, list):
        return Indeterminate(f"{field!r} in the look-up's reply is not a list of matches")
    if len(found) > 1:
        return Conflicting(f"the look-up found {len(found)} records for one request")
    return Committed(found[0]) if found else _absent(reply, "the look-up found no match")


def _absent(reply: HttpReply, detail: str) -> Absent | Indeterminate:
    if reply.headers.get("age", "").strip("0"):
        return Indeterminate(
            f"{detail}, but from a cache, which may have stored that before the request landed"
        )
    return Absent(detail)


def _says_key_was_reused(reply: HttpReply) -> bool:
    """Stripe says so in the body of a 400, where others answer 422."""
    with suppress(ValueError, LookupError, TypeError):
        return reply.status == 400 and bool(body_of(reply, "json")["error"]["type"] == "idempotency_error")
    return False
