"""A node's output ports as the JSON Schema of the model's answer."""

from typing import Any

from chordal_shared.model.plan import Port

Schema = dict[str, Any]
_FORMATS = {"date": "date", "dateTime": "date-time"}


def answer_schema(ports: tuple[Port, ...]) -> Schema:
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
