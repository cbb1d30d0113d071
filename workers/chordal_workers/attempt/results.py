"""Checks what a step returned against its node's output ports."""

from collections.abc import Mapping
from typing import Any

import msgspec

from chordal_shared.errors import Failure
from chordal_shared.steps.builtin import BUILTIN_PREFIX
from chordal_shared.steps.calls import gives_outputs, has_named_parts
from chordal_shared.steps.registry import AnyStep
from chordal_shared.suggestions import did_you_mean
from chordal_shared.values import RETURN, BadValue, describe, dump_model, encode_as
from chordal_workers.attempt.failures import BAD_RESULT, CREDENTIAL_IN_DATA, Unusable
from chordal_workers.attempt.redaction import SECRETS, Secret


def encode_outputs(
    result: Any, step: AnyStep, ports: Mapping[str, str | None], own: list[Secret], *, is_call: bool
) -> dict[str, bytes]:
    """Each output of a step's result as JSON text. `is_call` says that `ctx.call` ran it."""
    try:
        outputs = _outputs(result, step, ports, is_call)
    except BadValue as error:
        raise Unusable(Failure(BAD_RESULT, safe_message(error))) from None
    except Exception as error:
        raise Unusable(Failure(BAD_RESULT, f"the result could not be read: {error!r}")) from None
    if SECRETS.known:
        for name, data in outputs.items():
            if secret := SECRETS.find(f"{name} {data.decode()}", own):
                message = f"output {name!r} holds the credential {secret.ref!r}, so the result was not stored"
                raise Unusable(Failure(CREDENTIAL_IN_DATA, message, structural=True))
    return outputs


def safe_message(error: BadValue) -> str:
    """The error's message, less its value if that holds a credential, which shortening would disguise."""
    if SECRETS.known:
        try:
            whole = repr(error.value)
        except (ValueError, RecursionError):
            whole = describe(error.value)
        if SECRETS.mask(whole) != whole:
            return f"{error.place}: a value that holds a credential {error.problem}"
    return str(error)


def _outputs(result: Any, step: AnyStep, ports: Mapping[str, str | None], is_call: bool) -> dict[str, bytes]:
    if RETURN in ports or (is_call and not gives_outputs(step, result)):
        return {RETURN: msgspec.json.encode(step.interface.returns.dump(result, "the result"))}
    if result is None:
        return {}
    if not step.is_named:
        result = _by_port(result, step, ports)
    named = result if type(result) is dict else _as_mapping(result, ports)
    return _encode(named, ports, step)


def _by_port(result: Any, step: AnyStep, ports: Mapping[str, str | None]) -> Any:
    """A typed step's result for a node that names its own outputs: the value's fields, or the whole."""
    if step.interface.returns_nothing:
        return {}
    if not has_named_parts(result):
        result = step.interface.returns.dump(result, "the result")
    is_named = has_named_parts(result) and (
        len(ports) != 1 or ports.keys() <= _as_mapping(result, ports).keys()
    )
    return result if is_named or len(ports) > 1 else dict.fromkeys(ports, result)


def _as_mapping(result: Any, ports: Mapping[str, str | None]) -> Mapping[Any, Any]:
    if isinstance(result, dict | Mapping):
        return result
    if hasattr(type(result), "model_dump"):
        return _fields(result, ports)
    example = f"{{{next(iter(ports), 'result')!r}: ...}}"
    raise BadValue(f"is not a mapping keyed by output port, such as {example}", result, "the result")


def _encode(result: Mapping[Any, Any], ports: Mapping[str, str | None], step: AnyStep) -> dict[str, bytes]:
    outputs = {}
    for name, value in result.items():
        if type(name) is not str or name not in ports:
            if not isinstance(name, str) or not name.isprintable():
                raise BadValue("cannot name an output port", name, "the result")
            if ports and name not in ports:
                if step.name.startswith(BUILTIN_PREFIX):
                    continue  # It gives all that it has, and the node takes what it declares.
                hint = did_you_mean(name, ports) or f" (it has {', '.join(map(repr, ports))})"
                raise BadValue(f"is not an output of the node{hint}", name, "the result")
            name = str.__str__(name)
        try:
            outputs[name] = encode_as(value, ports.get(name), place="")
        except BadValue as error:
            raise error.within(f"output {name!r}") from None
    return outputs


def _fields(model: Any, ports: Mapping[str, str | None]) -> Mapping[Any, Any]:
    """A model's JSON, except for binary ports: a model writes its bytes as UTF-8, not as base64."""
    native = model.model_dump(by_alias=True)
    binary = {name for name in native if "binary" in (ports.get(name) or "")}
    fields = type(model).model_fields
    aliases = {name for name, field in fields.items() if field.serialization_alias in binary}
    return {**dump_model(model, exclude=binary | aliases), **{name: native[name] for name in binary}}
