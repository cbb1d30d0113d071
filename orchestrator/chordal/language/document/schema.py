"""The tables that the reader checks a document against, worked out from the annotations in `elements`."""

import functools
from collections.abc import Callable, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec

from chordal.language.document import datatypes, elements
from chordal.language.document.elements import CHORDAL_NAMESPACE, HARNESS_NAMESPACE, MAY_BE_EMPTY, REQUIRED
from chordal_shared.suggestions import camel_case


class Child(NamedTuple):
    schema: "ElementSchema"
    field: str | None
    """Where its value goes. None if it is checked and then dropped."""
    rank: int
    """No child may follow one of a higher rank."""
    repeats: bool


class ElementSchema(msgspec.Struct):
    """What one kind of element may hold. Its value comes from `build`, or else from `text`."""

    build: Callable[..., Any] | None = None
    text: datatypes.Reader | None = None
    attributes: dict[str, tuple[str | None, datatypes.Reader]] = {}
    required_attributes: list[str] = []
    children: dict[str, Child] = {}
    required_children: list[str] = []
    namespace: str = HARNESS_NAMESPACE
    ordered: bool = True

    def add(
        self, name: str, child: "ElementSchema", field: str | None = None, marks: Sequence[Any] = ()
    ) -> "ElementSchema":
        tag = f"{{{self.namespace}}}{name}"
        self.children[tag] = Child(child, field, len(self.children) * self.ordered, Sequence in marks)
        self.required_children += [tag] * (REQUIRED in marks)
        return self


def _unwrap(hint: Any) -> tuple[Any, list[Any]]:
    """A field's innermost type, and what annotates it on the way there. `Sequence` counts as such a mark."""
    marks: list[Any] = []
    while (origin := get_origin(hint)) in (Annotated, Sequence, Union, UnionType):
        hint, *others = get_args(hint)
        marks += others if origin is Annotated else [origin] * (origin is Sequence)
    return hint, marks


def _reader(hint: Any) -> Any:
    if get_origin(hint) is Literal:
        return datatypes.one_of(*get_args(hint))
    return datatypes.boolean if hint is bool else hint


@functools.cache
def _schema_of(element: type[elements.Element], namespace: str) -> ElementSchema:
    schema = ElementSchema(element, namespace=namespace, ordered=namespace == HARNESS_NAMESPACE)
    for name in element.ignores:
        if name == "name":
            schema.attributes[name] = (None, str)
        else:
            schema.add(name, _metadata() if name == "metadata" else ElementSchema(text=str))
    for field in msgspec.structs.fields(element)[1:]:
        hint, marks = _unwrap(field.type)
        name = next((mark for mark in marks if isinstance(mark, str)), camel_case(field.name))
        if hint is elements.Description:
            schema.add(name, ElementSchema(text=hint), field.name)
        elif isinstance(hint, type) and issubclass(hint, elements.Element):
            child = EXTENSION if hint is elements.ExtensionElement else _schema_of(hint, namespace)
            name, _, item = name.partition("/")
            if item:
                item_marks = [Sequence] if MAY_BE_EMPTY in marks else [Sequence, REQUIRED]
                child = ElementSchema(lambda at, items=(): items).add(item, child, "items", item_marks)
                marks.remove(Sequence)
            schema.add(name, child, field.name, marks)
        elif hint is not NoneType:
            schema.attributes[name] = (field.name, next(filter(callable, marks), _reader(hint)))
            schema.required_attributes += [name] * (REQUIRED in marks)
    return schema


def _metadata() -> ElementSchema:
    """Nothing in `<metadata>` is kept, so it has no classes."""

    def empty(required: list[str], *optional: str) -> ElementSchema:
        return ElementSchema(None, None, dict.fromkeys([*required, *optional], (None, str)), required)

    provenance = ElementSchema().add("generator", empty(["name"], "version", "vendor"))
    provenance.add("source", empty(["uri"], "type", "digest"), marks=[Sequence])
    provenance.add("signature", empty(["algorithm", "value"], "keyId"))
    metadata, text = ElementSchema(ordered=False), ElementSchema(text=str)
    for name in ("title", "description", "author", "organization", "license", "documentVersion"):
        metadata.add(name, text)
    for name in ("created", "modified"):
        metadata.add(name, ElementSchema(text=datatypes.date_time))
    metadata.add("tags", ElementSchema().add("tag", text, marks=[Sequence, REQUIRED]))
    return metadata.add("provenance", provenance)


OUR_EXTENSION = _schema_of(elements.ExtensionElement, CHORDAL_NAMESPACE)
EXTENSION = msgspec.structs.replace(OUR_EXTENSION, children={})
NODE = _schema_of(elements.NodeElement, HARNESS_NAMESPACE)
HARNESS = _schema_of(elements.DocumentElement, HARNESS_NAMESPACE)
