"""`chordal.http` and its probe."""

from collections.abc import Mapping
from typing import Any

from chordal_shared.steps.context import Context
from chordal_shared.steps.verdicts import Absent, Committed, Conflicting, Indeterminate, ProbeResult
from chordal_workers.adapters import content, http_client
from chordal_workers.adapters.errors import nothing_done
from chordal_workers.adapters.http import replies, requests
from chordal_workers.adapters.http.exchange import HttpReply, exchange
from chordal_workers.adapters.http.options import HttpOptions
from chordal_workers.adapters.options import builtin_step, wants
from chordal_workers.attempt.redaction import SECRETS


@builtin_step("chordal.http", HttpOptions, threaded=True)
def http_step(ctx: Context, **inputs: Any) -> dict[str, Any]:
    options = HttpOptions.for_attempt(ctx, outputs=("status", "headers", "body"))
    resource = options.resource_in(ctx)
    request = requests.build(options, resource.uri, inputs, ctx.idempotency_key)
    if options.lookup:  # A look-up that cannot be built must fail now, not when it is needed.
        requests.build_lookups(options, resource.uri, inputs, ctx.idempotency_key)
    ctx.note(target=str(request))
    reply = exchange(ctx, request, resource, options, follow=options.method in ("GET", "HEAD"))
    answered = f"{request} answered {reply.status}"
    if not replies.succeeded(reply, options):
        raise replies.failure(reply, options, answered + _excerpt(reply))
    try:
        return _outputs(ctx, options, reply)
    except ValueError as problem:
        if options.reads:
            raise nothing_done(f"{answered}, but its body {problem}", "invalid_input") from None
        # The effect is committed, so this must return. A node that needs the body is held for want of it.
        ctx.log.warning("%s, but its body %s", answered, problem)
        return {"status": reply.status, "headers": reply.headers}


http_step.preload = http_client.preload


@http_step.probe()
def look_up(ctx: Context, **inputs: Any) -> ProbeResult:
    options = HttpOptions.read(ctx.config)
    if options.lookup is None:
        return Indeterminate("the node has no config 'lookup'")
    resource = options.resource_in(ctx)
    verdicts: list[Absent | Indeterminate] = []
    for request in requests.build_lookups(options, resource.uri, inputs, ctx.idempotency_key):
        verdict = replies.verdict(
            exchange(ctx, request, resource, options, follow=False), options.lookup_field
        )
        if isinstance(verdict, Committed):
            record = content.to_json(verdict.outputs)
            found = HttpReply(200, {"content-type": "application/json"}, record, "utf-8")
            return Committed(_outputs(ctx, options, found))
        if isinstance(verdict, Conflicting):
            return verdict
        verdicts.append(verdict)
    bare, as_sent = verdicts[0], verdicts[-1]
    if isinstance(bare, Absent) and isinstance(as_sent, Indeterminate):
        return Indeterminate(
            f"for the key in quotes, as it was sent, {as_sent.detail}; "
            "if the server takes keys without quotes, set config 'keyQuoted' to false"
        )
    return bare


@http_step.target
def _target(ctx: Context, inputs: Mapping[str, Any]) -> str:
    options = HttpOptions.read(ctx.config)
    values = {**inputs, requests.KEY: ctx.idempotency_key}
    url = requests.url(options.resource_in(ctx).uri, options.path, values, {})
    return str(requests.HttpRequest(options.method, url, {}))


def _outputs(ctx: Context, options: HttpOptions, reply: HttpReply) -> dict[str, Any]:
    outputs: dict[str, Any] = {"status": reply.status, "headers": reply.headers}
    if wants(ctx, "body"):
        form = {"binary": "base64", "string": "text"}.get(ctx.outputs.get("body") or "", options.response)
        outputs["body"] = replies.body_of(reply, form)
    return outputs


def _excerpt(reply: HttpReply) -> str:
    text = reply.headers.get("location") or reply.body.decode(errors="replace")
    return f": {' '.join(SECRETS.clean(text, 300).split())}" if text else ""
