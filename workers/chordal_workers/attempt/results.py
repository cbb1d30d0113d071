"""Checks what a step returned against its node's output ports."""

from collections.abc import Mapping
from typing import Any

from chordal_shared.errors import Failure
from chordal_shared.suggestions import did_you_mean
from chordal_shared.values import BadValue, describe, dump_model, encode_as
from chordal_workers.attempt.failures import BAD_RESULT, CREDENTIAL_IN_DATA, Unusable
from chordal_workers.attempt.redaction import SECRETS, Secret


def encode_outputs(
    result: Any, ports: Mapping[str, str | None], own: list[Secret], *, only_declared: bool
) -> dict[str, bytes]:
    """Each output as JSON text. With `only_declared`, outputs that the node has no port for are left out."""
    try:
        outputs = _encode(_as_mapping(result, ports), ports, only_declared)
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


def _as_mapping(result: Any, ports: Mapping[str, str | None]) -> Mapping[Any, Any]:
    if isinstance(result, dict | Mapping):
        return result
    if hasattr(type(result), "model_dump"):
        return _fields(result, ports)
    example = f"{{{next(iter(ports), 'result')!r}: ...}}"
    raise BadValue(f"is not a mapping keyed by output port, such as {example}", result, "the result")


def _encode(
    result: Mapping[Any, Any], ports: Mapping[str, str | None], only_declared: bool
) -> dict[str, bytes]:
    outputs = {}
    for name, value in result.items():
        if not isinstance(name, str) or not name.isprintable():
            raise BadValue("cannot name an output port", name, "the result")
        if ports and name not in ports:
            if only_declared:
                continue
            hint = did_you_mean(name, ports) or f" (it has {', '.join(map(repr, ports))})"
            raise BadValue(f"is not an output of the node{hint}", name, "the result")
        outputs[str.__str__(name)] = encode_as(value, ports.get(name), place=f"output {name!r}")
    return outputs


def _fields(model: Any, ports: Mapping[str, str | None]) -> Mapping[Any, Any]:
    """A model's JSON, except for binary ports: a model writes its bytes as UTF-8, not as base64."""
    native = model.model_dump(by_alias=True)
    binary = {name for name in native if "binary" in (ports.get(name) or "")}
    fields = type(model).model_fields
    aliases = {name for name, field in fields.items() if field.serialization_alias in binary}
    return {**dump_model(model, exclude=binary | aliases), **{name: native[name] for name in binary}}
