"""A typed workflow's inputs as JSON Schema, for a process that has to check them and lacks their classes.

Two keywords are added. `x-limits` has the bounds of what JSON holds as text, such as a decimal or a date.
`x-own-checks` marks a type that has validators, which no schema can stand in for.
"""

import inspect
import re
from typing import Any, cast

import msgspec
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaValidator, ValidationError, to_jsonable_python
from typing_extensions import override

from chordal_shared.steps.interface import Codec, Interface
from chordal_shared.values import BadValue

Schema = dict[str, Any]
OWN_CHECKS = "x-own-checks"
_LIMITS = ("le", "ge", "lt", "gt", "multiple_of", "max_digits", "decimal_places", "tz_constraint", "now_op")
_FORMATS = {
    "decimal": "decimal",
    "date": "date",
    "date-time": "datetime",
    "time": "time",
    "duration": "timedelta",
    "uuid": "uuid",
}
_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "none"}
_BOUNDS = {
    "minimum": "ge",
    "maximum": "le",
    "exclusiveMinimum": "gt",
    "exclusiveMaximum": "lt",
    "multipleOf": "multiple_of",
    "pattern": "pattern",
    **{
        f"{end}{what}": f"{end}_length"
        for end in ("min", "max")
        for what in ("Length", "Items", "Properties")
    },
}
_NEEDS_CODE = re.compile(r"function-.*|is-.*|call.*|.*url|complex")
_SETTINGS_THAT_CHANGE_TEXT = ("str_strip_whitespace", "str_to_lower", "str_to_upper")


def schemas_of(interface: Interface) -> dict[str, Schema]:
    """Has those inputs of which there is more to say than their ports do."""
    docstring, found = inspect.getdoc(interface.function) or "", {}
    for name in interface.parameters:
        codec = interface.codec(name)
        schema = {} if codec.is_core else _schema_of(codec)
        notes = [note for note in getattr(codec.hint, "__metadata__", ()) if isinstance(note, str)]
        if description := schema.get("description") or " ".join(notes) or _documented(docstring, name):
            schema["description"] = description
        if schema:
            found[name] = schema
    return found


def conform(value: Any, schema: Schema, place: str) -> Any:
    """The JSON as the input's own type would write it, with its fields' defaults. Raises `BadValue`."""
    definitions = [{**_core(part), "ref": name} for name, part in schema.get("$defs", {}).items()]
    core = {"type": "definitions", "schema": _core(schema), "definitions": definitions}
    try:
        checked = SchemaValidator(cast(Any, core)).validate_json(msgspec.json.encode(value), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        path = "".join(f"[{part!r}]" for part in first["loc"] if part != "")
        raise BadValue(f"does not fit ({first['msg']})", first["input"], place + path) from None
    return to_jsonable_python(checked)


def resolved(schema: Schema, part: Schema | None = None) -> Schema:
    """What a schema, or a part of it, allows besides null."""
    part = schema if part is None else part
    others = [each for each in part.get("anyOf", ()) if each.get("type") != "null"]
    if len(others) == 1:
        return resolved(schema, others[0])
    return resolved(schema, schema["$defs"][_name_in(part)]) if "$ref" in part else part


class _Generator(GenerateJsonSchema):
    @override
    def generate_inner(self, schema: Any) -> Schema:
        written = super().generate_inner(schema)
        if schema["type"] == "decimal":
            written = {key: written[key] for key in written.keys() & {"description"}} | {"format": "decimal"}
        if written.get("format") in _FORMATS and (limits := {k: schema[k] for k in _LIMITS if k in schema}):
            written["x-limits"] = to_jsonable_python(limits)
        return written

    @override
    def default_schema(self, schema: Any) -> Schema:
        """A default that is made anew each time is known only if it is empty. Otherwise it must be given."""
        if schema.get("default_factory") in (list, dict, set, tuple):
            schema = {**schema, "default": schema["default_factory"]()}
        written = super().default_schema(schema)
        return written if "default" in written else {**written, "x-required": True}

    @override
    def emit_warning(self, kind: Any, detail: str) -> None:
        return None


def _schema_of(codec: Codec) -> Schema:
    adapter = codec.conversion.adapter
    try:
        whole = adapter.json_schema(schema_generator=_Generator)
    except Exception:  # A type's schema is the user's code, and may raise anything.
        return {OWN_CHECKS: True}
    schema = {**whole["prefixItems"][0], **({"$defs": whole["$defs"]} if "$defs" in whole else {})}
    if _needs_code(adapter.core_schema):
        schema[OWN_CHECKS] = True
    return cast(Schema, msgspec.json.decode(msgspec.json.encode(schema)))


def _needs_code(core: Any) -> bool:
    if isinstance(core, list | tuple):
        return any(map(_needs_code, core))
    if not isinstance(core, dict):
        return False
    if not isinstance(kind := core.get("type"), str):
        return any(map(core.get, _SETTINGS_THAT_CHANGE_TEXT)) or any(map(_needs_code, core.values()))
    if _NEEDS_CODE.fullmatch(kind) or any(map(core.get, ("post_init", "custom_init", "strip_whitespace"))):
        return True
    unused = ("python_schema", "serialization", "metadata", "default")
    return any(_needs_code(part) for key, part in core.items() if key not in unused)


def _documented(docstring: str, name: str) -> str:
    """What a docstring says of a parameter, in Google's, Sphinx's or NumPy's style."""
    heading = rf"(?::param (?:\S+ )?{name}:|{name}(?: \(.*?\))?:|{name} : .*)"
    found = re.search(rf"^( *){heading}(.*(?:\n\1 +\S.*)*)", docstring, re.MULTILINE)
    return " ".join(found[2].split()) if found else ""


def _name_in(schema: Schema) -> str:
    return str(schema["$ref"]).rpartition("/")[2]


def _core(schema: Schema | bool) -> Schema:
    """The schema in the form that pydantic checks by."""
    if isinstance(schema, bool):
        return {"type": "any"}
    bounds = {ours: schema[theirs] for theirs, ours in _BOUNDS.items() if theirs in schema}
    if "$ref" in schema:
        return {"type": "definition-ref", "schema_ref": _name_in(schema)}
    if "enum" in schema or "const" in schema:
        return {"type": "literal", "expected": schema.get("enum") or [schema["const"]]}
    if members := schema.get("anyOf") or schema.get("oneOf"):
        choices = [(_core(each), "") for each in members if each.get("type") != "null"]
        either = {"type": "union", "choices": choices}
        return either if len(choices) == len(members) else {"type": "nullable", "schema": either}
    if schema.get("format") in _FORMATS:
        return {"type": _FORMATS[schema["format"]], **schema.get("x-limits", {})}
    if "prefixItems" in schema:
        return {"type": "tuple", "items_schema": list(map(_core, schema["prefixItems"]))}
    if schema.get("type") == "array":
        return {"type": "list", "items_schema": _core(schema.get("items", True)), **bounds}
    if "properties" in schema:
        return _object(schema)
    if schema.get("type") == "object":
        keys, of = schema.get("propertyNames"), schema.get("additionalProperties", True)
        return {"type": "dict", "keys_schema": _core(keys or True), "values_schema": _core(of), **bounds}
    return {"type": _SCALARS.get(schema.get("type", ""), "any"), **bounds}


def _object(schema: Schema) -> Schema:
    """A field that the type lacks is refused, since it is likely to be a misspelt one."""
    fields = {}
    for name, part in schema["properties"].items():
        core = _core(part)
        if "default" in part:
            core = {"type": "default", "schema": core, "default": part["default"]}
        is_required = name in schema.get("required", ()) or "x-required" in part
        fields[name] = {"type": "typed-dict-field", "schema": core, "required": is_required}
    extra = "allow" if schema.get("additionalProperties") else "forbid"
    return {"type": "typed-dict", "fields": fields, "extra_behavior": extra}
