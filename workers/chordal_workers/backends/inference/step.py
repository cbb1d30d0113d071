"""Asking the model, and checking its answer against the node's ports."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec

from chordal_shared import identities
from chordal_shared.amounts import TOKENS
from chordal_shared.errors import EffectUnknown, Failure, StepError
from chordal_shared.model.plan import Node
from chordal_shared.steps.definition import step
from chordal_shared.steps.error_classes import class_of_status
from chordal_shared.steps.resources import ResolvedResource
from chordal_shared.values import BadValue, decode, encode, parse_text
from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.http_client import NotSent, retry_after
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.attempt.failures import Declined, Unusable
from chordal_workers.attempt.redaction import SECRETS
from chordal_workers.attempt.results import safe_message
from chordal_workers.backends.inference.apis import ModelAnswer, ModelOptions, ModelRequest, api_of
from chordal_workers.backends.inference.prompt import Schema, asks_for_json, build_prompt, strict

if TYPE_CHECKING:
    from chordal_workers.backends.inference.exchange import ModelReply

NO_ANSWER = "CH-4220"
BAD_ANSWER = "CH-4221"
_UNDERSTOOD = {"systemPrompt", "prompt", "responseFormat", *ModelOptions.__struct_encode_fields__}
_FENCED = re.compile(r"(?s)```(?:json)?(.*)```")
_TURNED_AWAY = (503, 529)
_ABOUT_STRUCTURE = re.compile(
    rb"response.?format|output.?(config|format)|schema|json.?(object|mode)|grammar", re.I
)


@step("chordal.inference")
async def inference(ctx: AttemptContext, **inputs: Any) -> dict[str, Any]:
    resource = _model_resource(ctx)
    api, source = api_of(resource), f"the properties of resource {resource.id!r} and the node's config"
    options = _options({**resource.properties, **ctx.config}, source)
    build = partial(build_prompt, ctx, inputs)
    prompt = await asyncio.to_thread(build) if ctx.artifacts or ctx.has_files else build()
    if unsent := sorted(ctx.config.keys() - _UNDERSTOOD):
        ctx.log.warning("config %s is not sent to the model", ", ".join(map(repr, unsent)))
    reply = await _ask(ctx, api.requests(resource, options, prompt), resource)
    try:
        answer = api.answer(decode(reply))
    except (LookupError, TypeError, AttributeError, BadValue):
        raise _unusable(f"the endpoint's reply is not a model's answer: {_quote(reply)}") from None
    ctx.note(model=answer.model, usage=answer.usage)
    _charge_tokens(ctx, answer.usage)
    if answer.stopped:
        raise _unusable(f"model {answer.model!r} did not finish its answer (reason: {answer.stopped})")
    try:
        return _from_json(ctx, answer, prompt.schema) if prompt.schema else _from_text(ctx, answer)
    except BadValue as error:
        raise _unusable(safe_message(error.within(f"the answer of model {answer.model!r}"))) from None


def _check(node: Node) -> None:
    asks_for_json(node.config.get("responseFormat"), node.outputs)
    _options({"model": "", **node.config}, "config")


inference.check = _check
inference.preload = partial(import_module, "chordal_workers.backends.inference.exchange")


def _charge_tokens(ctx: AttemptContext, usage: Mapping[str, Any]) -> None:
    for unit, count in usage.items():
        with suppress(ValueError):  # Not every server counts them.
            ctx.charge(count, unit)
            ctx.charge(count, TOKENS)


def _model_resource(ctx: AttemptContext) -> ResolvedResource:
    models = [resource for resource in ctx.resources.values() if resource.type == "model"]
    if "model" not in ctx.resources and len(models) != 1:
        message = f"node {ctx.node!r} needs a resource with the role 'model', or just one of type model"
        raise StepError(message, error_class="invalid_input", code="HX-4102")
    return ctx.resources.get("model") or models[0]


def _options(given: Mapping[str, str], source: str) -> ModelOptions:
    try:
        return msgspec.convert(given, ModelOptions, strict=False)
    except msgspec.ValidationError as error:
        raise bad_input(f"{source}: {error}") from None


async def _ask(ctx: AttemptContext, requests: list[ModelRequest], resource: ResolvedResource) -> bytes:
    """Go on to the next request for as long as the server refuses the structure that one asks for."""
    for request in requests:
        body = encode(request.body)
        ctx.note(requested_model=request.body["model"], prompt_digest=identities.digest(body))
        reply = await _send(ctx, request, body, resource)
        if 200 <= reply.status < 300:
            return reply.body
        if reply.status not in (400, 422, 500, 501) or not _ABOUT_STRUCTURE.search(reply.body):
            break
        ctx.log.info("the server refused the answer's format: %s", _quote(reply.body))
    raise _failure(request, reply)


async def _send(
    ctx: AttemptContext, request: ModelRequest, body: bytes, resource: ResolvedResource
) -> "ModelReply":
    from chordal_workers.backends.inference.exchange import NoAnswer, post

    host, limit = urlsplit(request.url).netloc, ctx.settings.max_value_bytes
    try:
        reply = await post(
            ctx, resource, request.url, {"content-type": "application/json", **request.headers}, body
        )
    except NotSent as error:
        message = f"{host} cannot be reached: {error}"
        raise StepError(message, error_class="unavailable", code=NO_ANSWER) from None
    except NoAnswer as error:
        raise EffectUnknown(f"{host} gave no answer: {error}", error.error_class, code=NO_ANSWER) from None
    if len(reply.body) > limit:
        raise _unusable(f"the reply from {host} is longer than {limit} bytes")
    return reply


def _failure(request: ModelRequest, reply: "ModelReply") -> Exception:
    status = reply.status
    message = f"{urlsplit(request.url).netloc} answered {status}: {_quote(reply.body)}"
    if status == 402 or _is_out_of_credit(reply.body):
        return Declined(Failure(NO_ANSWER, message, "unauthorized", structural=True))
    delay = retry_after(reply.headers)
    if status < 500 or status in _TURNED_AWAY:
        return StepError(message, error_class=class_of_status(status), code=NO_ANSWER, retry_after=delay)
    return EffectUnknown(message, class_of_status(status), delay, code=NO_ANSWER)


def _is_out_of_credit(reply: bytes) -> bool:
    """OpenAI answers 429 for this too, but no wait cures it."""
    with suppress(BadValue, LookupError, TypeError, AttributeError):
        error = decode(reply)["error"]
        return "insufficient_quota" in (error.get("code"), error.get("type"))
    return False


def _from_text(ctx: AttemptContext, answer: ModelAnswer) -> dict[str, Any]:
    name, port_type = next(iter(ctx.outputs.items()), ("text", None))
    if not answer.text.strip():
        raise BadValue("is empty", answer.text)
    return {name: parse_text(answer.text, port_type, place="")}


def _from_json(ctx: AttemptContext, answer: ModelAnswer, schema: Schema) -> dict[str, Any]:
    fenced = _FENCED.fullmatch(answer.text.strip())
    outputs = decode(fenced[1] if fenced else answer.text)
    if not isinstance(outputs, dict):
        raise BadValue("is not a JSON object", outputs)
    for port in ctx.plan_node.outputs:
        if port.required and outputs.get(port.name) is None:
            raise BadValue(f"has no value for the output {port.name!r}", outputs)
    if strict(schema):  # It makes the model write null for an output that it would have left out.
        return {name: value for name, value in outputs.items() if value is not None}
    return outputs


def _quote(reply: bytes) -> str:
    return SECRETS.clean(reply.decode(errors="replace"), 600)


def _unusable(message: str) -> Unusable:
    return Unusable(Failure(BAD_ANSWER, message))
