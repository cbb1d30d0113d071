"""The form that starts a scheduled workflow by hand: its fields, and the inputs that their texts mean.

A field that is not sent keeps the schedule's own value, which so never passes through a text.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec

from chordal.authoring.typed.input_schemas import OWN_CHECKS, Schema, conform, resolved
from chordal.client.answers import merge_texts
from chordal.engine.documents import Prepared
from chordal.engine.input_files import InputFiles
from chordal.language.expressions.evaluation import walk
from chordal.maintenance.schedules.firing import time_inputs_at
from chordal.maintenance.schedules.model import ScheduleSpec
from chordal.maintenance.schedules.timetable import Timetable
from chordal.rules.ports import BAD_VALUE, input_ports, unknown_port
from chordal.web.access import Denied
from chordal.web.endpoints import BadFields
from chordal.web.roles import Role
from chordal_shared import values
from chordal_shared.errors import Refused
from chordal_shared.files.reference import refs_in, replace_refs
from chordal_shared.model.plan import Node, Plan, Port
from chordal_shared.steps.builtin import LIST_FILES

_HOLD_NO_PATH = ("boolean", "integer", "number", "decimal", "date", "dateTime", "time", "timedelta", "uuid")
_LEFT_OUT: Any = object()


class Field(msgspec.Struct):
    name: str
    type: str | None
    description: str | None
    text: str
    """What the schedule gives it, or else its default."""
    default: str | None
    if_empty: str | None
    """What an empty field stands for. None if it must not be empty."""
    options: list[str] | None
    parts: list[str]
    """The fields of an object."""
    is_json: bool | None
    """Whether `text` is JSON, for a port whose type does not say. None for any other port."""
    is_time: bool
    fixed: str | None
    """Why this user may not change it."""


class StartForm:
    def __init__(self, terms: ScheduleSpec, prepared: Prepared, role: Role, now: float) -> None:
        self._terms, self._role = terms, role
        self._ports = input_ports(prepared.plan.graphs[0])
        self._times = time_inputs_at(terms, prepared, Timetable(terms.cron, terms.zone).local(int(now)))
        self._listed_by = _inputs_of_listings(prepared.plan)

    def fields(self) -> list[Field]:
        return [self._field(name, port) for name, port in self._ports.items()]

    def read(
        self, texts: Mapping[str, str], json_texts: Mapping[str, str], files: InputFiles
    ) -> dict[str, Any]:
        """The run's inputs. Raises `BadFields` with all that is wrong, or `Denied`."""
        inputs, problems = {**files.due(self._terms.inputs), **self._times}, {}
        for name, text in {**texts, **json_texts}.items():
            if name not in self._ports:
                raise Refused(unknown_port(self._ports, name, "input"), code=BAD_VALUE)
            if name in texts and name in json_texts:
                raise Refused(f"input {name!r} is given twice", code=BAD_VALUE)
            if why := self._fixed(name):
                raise Denied(403, "CH-1610", f"input {name!r} {why}")
            try:
                inputs[name] = self._value(name, text, name in json_texts, files)
            except (ValueError, Refused) as error:
                problems[name] = error.message if isinstance(error, Refused) else str(error)
        if problems:
            raise BadFields(problems)
        return {name: value for name, value in inputs.items() if value is not _LEFT_OUT}

    def _value(self, name: str, text: str, is_json: bool, files: InputFiles) -> Any:
        port, place, schema = self._ports[name], f"input {name!r}", self._schema(name)
        is_text = port.type in (None, "string") and not is_json
        if not (text if is_text else text.strip()):
            if self._if_empty(name) is None:
                raise ValueError(f"{place} needs a value")
            if not (is_text and port.default):
                return _LEFT_OUT
        ports, typed = {name: port}, {name: text}
        if is_json:
            given = merge_texts({name: Port(name, "json")}, typed, None, "input")
            value = merge_texts(ports, {}, given, "input")[name]
        else:
            value = merge_texts(ports, typed, None, "input")[name]
        if value is None and port.required:
            raise ValueError(f"{place} needs a value, so it cannot be null")
        if OWN_CHECKS not in schema:
            value = conform(value, schema, place) if schema.keys() - {"description"} else value
        return files.checked(values.to_json(value, port.type, place=place), place, is_typed=True)

    def _field(self, name: str, port: Port) -> Field:
        schema, default = self._schema(name), _default_of(port)
        value = {**self._terms.inputs, **self._times}.get(name, default)
        kind = resolved(schema)
        says_too_little = port.type is None or (values.has_domain_type(port.type) and not schema)
        text = _as_text(value, port)
        return Field(
            name,
            port.type,
            port.description or schema.get("description"),
            text,
            None if default is None else _as_text(default, port),
            self._if_empty(name),
            [_as_text(option, port) for option in kind["enum"]] if "enum" in kind else None,
            list(_parts(schema, resolved(schema, kind["items"]) if "items" in kind else kind)),
            value not in (None, text) if says_too_little else None,
            name in self._times,
            self._fixed(name),
        )

    def _schema(self, name: str) -> Schema:
        return self._terms.schemas.get(name, {})

    def _if_empty(self, name: str) -> str | None:
        port = self._ports[name]
        if port.default:
            return "empty text" if port.type in (None, "string") else "its default"
        return None if port.required else "no value"

    def _fixed(self, name: str) -> str | None:
        """An admin could submit any document, and so gains nothing by an input. An operator would."""
        port, schema = self._ports[name], self._schema(name)
        if self._role >= Role.ADMIN:
            return None
        is_free_text = port.type not in _HOLD_NO_PATH and "enum" not in resolved(schema)
        if (
            values.names_files(port.type)
            or (port.type or "").lower() in ("path", "array<path>")
            or any(refs_in(self._terms.inputs.get(name)))
            or (name in self._listed_by and is_free_text)
        ):
            return "says which files the run reads, so only an admin may change it"
        if OWN_CHECKS in schema:
            return (
                "has checks in the workflow's code, which Flower cannot run, so only an admin may change it"
            )
        return None


def as_shown(value: Any) -> str:
    """A value for people to read. A file is shown as its place, and a browser would round a long number."""
    value = replace_refs(value, lambda ref: ref.place or ref.name)
    return value if isinstance(value, str) else _as_json(value)


def _as_json(value: Any) -> str:
    text = msgspec.json.encode(value)
    return msgspec.json.format(text, indent=2 if len(text) > 60 else 0).decode()


def _as_text(value: Any, port: Port) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        with suppress(ValueError):
            if values.parse_text(value, port.type) == value:
                return value
        return _as_json(value)
    return as_shown(value)


def _default_of(port: Port) -> Any:
    return port.default.tree[1] if port.default and port.default.tree[0] == "const" else None


def _parts(schema: Schema, kind: Schema) -> Iterator[str]:
    for name, part in kind.get("properties", {}).items():
        its = resolved(schema, part)
        what = " or ".join(map(_as_json, its.get("enum", ()))) or its.get("format") or its.get("type", "any")
        default = f" = {_as_json(part['default'])}" if "default" in part else ""
        yield f"{name}: {what}{default}"


def _inputs_of_listings(plan: Plan) -> set[str]:
    """The inputs that reach `list_files` with no step in between, which could have checked them."""

    @cache
    def of_graph(index: int | None) -> set[str]:
        if index is None:
            return set()
        graph, read = plan.graphs[index], set[tuple[str, str | None]]()
        reached = [
            node
            for node in graph.nodes.values()
            if node.impl == LIST_FILES or (node.subworkflow and of_graph(node.subworkflow.graph))
        ]
        seen = {node.id for node in reached}
        for node in reached:
            read.update(sources := set(_read_by(node)))
            further = {source for source, _ in sources if not graph.nodes[source].impl}.union(node.owners)
            reached += (graph.nodes[name] for name in further - seen)
            seen |= further
        return {name for name, source in graph.inputs.items() if source in read}

    return of_graph(0)


def _read_by(node: Node) -> Iterator[tuple[str, str | None]]:
    yield from ((link.source, link.from_port) for link in node.links if link.from_port)
    for expression in (*(port.value for port in node.inputs), node.loop and node.loop.over):
        for tree in walk(expression.tree) if expression else ():
            if tree[0] == "out":
                yield tree[1], tree[2]
