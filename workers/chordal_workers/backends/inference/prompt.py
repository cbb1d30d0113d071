"""What a model is told: the node's instructions, its inputs and artifacts, and the shape of the answer."""

import base64
import re
from itertools import chain
from typing import Any, NamedTuple

from chordal_shared.files.value import File
from chordal_shared.model.plan import Port
from chordal_shared.values import encode
from chordal_workers.adapters.errors import bad_input
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.backends.command_files import files_in

_MEDIA = {
    "application/pdf": rb"%PDF-",
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}
Schema = dict[str, Any]
_FORMATS = {"date": "date", "dateTime": "date-time"}


class Attachment(NamedTuple):
    name: str
    media_type: str
    base64: str


class Prompt(NamedTuple):
    system: str
    parts: list[str | Attachment]
    schema: Schema | None
    """The shape of a JSON answer. None asks for text."""


def build_prompt(ctx: AttemptContext, inputs: dict[str, Any]) -> Prompt:
    """Instructions and data travel in different messages, and data only as JSON or an attachment."""
    ports = ctx.plan_node.outputs
    schema = _answer_schema(ports) if asks_for_json(ctx.config.get("responseFormat"), ports) else None
    system = [ctx.config.get("systemPrompt", "")]
    if schema:
        shape = encode(schema).decode()
        system.append(f"Answer with one JSON object and nothing else. It must fit this schema:\n{shape}")
    parts: list[str | Attachment] = [ctx.config["prompt"]] if ctx.config.get("prompt") else []
    attached = {name: _contents(ctx, name, value) for name, value in inputs.items()}
    if plain := {name: value for name, value in ctx.json_inputs.items() if not attached.get(name)}:
        parts.append(encode(plain).decode())
    for name, content in chain(*attached.values(), _artifacts(ctx)):
        parts += _attach(name, content)
    if not parts:
        raise bad_input("there is nothing to ask the model: give the node an input, or config 'prompt'")
    return Prompt("\n\n".join(filter(None, system)), parts, schema)


def asks_for_json(response_format: str | None, ports: tuple[Port, ...]) -> bool:
    if response_format not in (None, "json", "text"):
        raise bad_input(f"config 'responseFormat' must be json or text, not {response_format!r}")
    if response_format == "text" and len(ports) > 1:
        raise bad_input(f"config 'responseFormat' is text, which fills one output; the node has {len(ports)}")
    if response_format is None:
        return len(ports) > 1 or any(port.type not in (None, "string") for port in ports)
    return response_format == "json"


def _contents(ctx: AttemptContext, name: str, value: Any) -> list[tuple[str, bytes]]:
    """What an input attaches: its bytes, its file or its list of files. Empty if it is plain JSON."""
    if isinstance(value, bytes):
        return [(name, value)]
    if not (files := list(files_in(value))):
        return []
    if value not in (files, files[0]) or not all(isinstance(file, File) for file in files):
        raise bad_input(
            f"input {name!r} is or holds a folder or a file; a model takes a file, or a list of them"
        )
    _require_small(ctx, f"input {name!r}", sum(file.size for file in files))
    return [(f"{name}/{file.name}" if value == files else name, file.path.read_bytes()) for file in files]


def _artifacts(ctx: AttemptContext) -> list[tuple[str, bytes]]:
    contents = []
    for name, artifact in ctx.artifacts.items():
        if artifact.direction != "out" and artifact.uri is not None:
            _require_small(ctx, f"artifact {name!r}", (path := ctx.fetch(artifact)).stat().st_size)
            contents.append((name, path.read_bytes()))
    return contents


def _require_small(ctx: AttemptContext, what: str, size: int) -> None:
    if size > (limit := ctx.settings.max_value_bytes):
        raise bad_input(f"{what} is larger than {limit} bytes, too large to send to a model")


def _attach(name: str, content: bytes) -> list[str | Attachment]:
    for media_type, opening in _MEDIA.items():
        if re.match(opening, content):
            return [f"{name}:", Attachment(name, media_type, base64.b64encode(content).decode())]
    try:
        return [encode({name: content.decode("utf-8-sig")}).decode()]
    except UnicodeDecodeError:
        raise bad_input(f"{name!r} is not UTF-8 text, a PDF or a PNG, JPEG, GIF or WebP image") from None


def _answer_schema(ports: tuple[Port, ...]) -> Schema:
    """A node's output ports as a JSON Schema."""
    properties = {
        port.name: _of_type(port.type) | ({"description": port.description} if port.description else {})
        for port in ports
    }
    return {"type": "object", "properties": properties, "required": [p.name for p in ports if p.required]}


def strict(schema: Schema) -> Schema | None:
    """The form that providers enforce: every member is required, and an optional one may be null.

    None if a port takes any JSON or any keys, which that form cannot say.
    """
    members = schema["properties"]
    if not members or not all(map(_is_closed, members.values())):
        return None
    properties = {
        name: member if name in schema["required"] else {"anyOf": [member, {"type": "null"}]}
        for name, member in members.items()
    }
    return {**schema, "properties": properties, "required": list(members), "additionalProperties": False}


def _is_closed(schema: Schema) -> bool:
    if "items" in schema:
        return _is_closed(schema["items"])
    return schema.get("type") not in (None, "object") and "contentEncoding" not in schema


def _of_type(port_type: str | None) -> dict[str, Any]:
    kind = "".join((port_type or "json").split())
    if kind in ("string", "number", "integer", "boolean"):
        return {"type": kind}
    if kind in _FORMATS:
        return {"type": "string", "format": _FORMATS[kind]}
    if kind == "binary":
        return {"type": "string", "contentEncoding": "base64"}
    outer, _, inner = kind.removesuffix(">").partition("<")
    if outer == "array":
        return {"type": "array", "items": _of_type(inner)}
    if outer == "map":
        return {"type": "object", "additionalProperties": _of_type(inner.partition(",")[2])}
    return {} if kind == "json" else {"title": kind}
