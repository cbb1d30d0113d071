"""Which attributes and children each element may have, and the model that it becomes."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

from chordal.language.document import datatypes, model
from chordal.language.document.datatypes import (
    Reader,
    boolean,
    duration,
    identifier,
    one_of,
    positive,
    trimmed,
)
from chordal.language.document.model import CHORDAL_NAMESPACE, HARNESS_NAMESPACE, Formula, Remark
from chordal_shared.model.plan import NodeType


class Child(NamedTuple):
    """`field` is None for a child that is checked and then thrown away."""

    shape: "ElementSchema"
    field: str | None
    rank: int
    repeats: bool


class ElementSchema:
    """One kind of element.

    A name in `attributes` or `children` may end in `!` (required), `*` (any number) or `+` (at least one).
    It fills the model's field of that name in snake case, unless it starts with `field=` or with `-` (none).
    """

    def __init__(
        self,
        build: Callable[..., Any] | None = None,
        attributes: dict[str, Reader] | None = None,
        children: dict[str, "ElementSchema"] | None = None,
        *,
        text: Reader | None = None,
        ordered: bool = True,
        namespace: str = HARNESS_NAMESPACE,
    ) -> None:
        self.build = build
        self.text = text
        self.attributes: dict[str, tuple[str | None, Reader]] = {}
        self.children: dict[str, Child] = {}
        self.needed_attributes: list[str] = []
        self.needed_children: list[str] = []
        for entry, reader in (attributes or {}).items():
            name, field, mark = _read_entry(entry)
            self.attributes[name] = (field, reader)
            self.needed_attributes += [name] * (mark == "!")
        for rank, (entry, shape) in enumerate((children or {}).items()):
            name, field, mark = _read_entry(entry)
            tag = f"{{{namespace}}}{name}"
            self.children[tag] = Child(shape, field, rank if ordered else 0, mark in ("*", "+"))
            self.needed_children += [tag] * (mark in ("!", "+"))


def _read_entry(entry: str) -> tuple[str, str | None, str]:
    bare = entry.rstrip("!*+")
    field, _, name = bare.lstrip("-").rpartition("=")
    field = field or re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), name)
    return name, None if bare[0] == "-" else field, entry[len(bare) :]


def _list_of(entry: str, shape: ElementSchema) -> ElementSchema:
    return ElementSchema(lambda at, items=(): items, children={f"items={entry}": shape})


def _ours(
    build: Callable[..., Any], attributes: dict[str, Reader], children: dict[str, ElementSchema]
) -> ElementSchema:
    return ElementSchema(build, attributes, children, ordered=False, namespace=CHORDAL_NAMESPACE)


CLASSIFICATIONS = ("public", "internal", "confidential", "restricted")

_TEXT = ElementSchema(text=str)
_MOMENT = ElementSchema(text=datatypes.date_time)
_PROPERTY = ElementSchema(model.Property, {"name!": identifier, "value!": str})
_EXTENSION_ATTRIBUTES: dict[str, Reader] = {"namespace!": trimmed, "required": boolean}

EXTENSION = ElementSchema(model.Extension, _EXTENSION_ATTRIBUTES)
OUR_EXTENSION = _ours(
    model.Extension,
    _EXTENSION_ATTRIBUTES,
    {
        "queue": ElementSchema(model.Named, {"name!": datatypes.queue_name}),
        "priority": ElementSchema(model.Priority, {"level!": one_of("high", "normal", "low")}),
        "limits=limit*": ElementSchema(
            model.Limit,
            {
                "name!": datatypes.queue_name,
                "key": Formula,
                "concurrency": positive,
                "rate": positive,
                "per": duration,
            },
        ),
        "cache": ElementSchema(model.Switch, {"enabled": boolean}),
        "effects": _ours(
            model.Effects,
            {},
            {
                "network": ElementSchema(model.Element),
                "files": ElementSchema(model.Element),
                "services=service*": ElementSchema(model.Named, {"name!": datatypes.queue_name}),
            },
        ),
        "environment": _ours(
            model.Environment,
            {"image": datatypes.not_empty},
            {
                "variables=variable*": ElementSchema(model.Named, {"name!": datatypes.variable_name}),
                "packages=package*": ElementSchema(model.Named, {"name!": datatypes.queue_name}),
            },
        ),
    },
)

_PROVENANCE = ElementSchema(
    children={
        "-generator": ElementSchema(None, {"-name!": str, "-version": str, "-vendor": str}),
        "-source*": ElementSchema(None, {"-uri!": str, "-type": str, "-digest": str}),
        "-signature": ElementSchema(None, {"-algorithm!": str, "-value!": str, "-keyId": str}),
    }
)
_METADATA = ElementSchema(
    children={
        **dict.fromkeys(("-title", "-description", "-author", "-organization"), _TEXT),
        **dict.fromkeys(("-created", "-modified"), _MOMENT),
        **dict.fromkeys(("-license", "-documentVersion"), _TEXT),
        "-tags": ElementSchema(children={"-tag+": _TEXT}),
        "-provenance": _PROVENANCE,
    },
    ordered=False,
)
_SECURITY = ElementSchema(
    model.Security,
    {"principal": str, "classification": one_of(*CLASSIFICATIONS), "isolation": str},
    {"permissions=permission*": ElementSchema(model.Permission, {"action!": str, "resource!": str})},
)
_RESOURCE = ElementSchema(
    model.Resource,
    {
        "id!": identifier,
        "type!": one_of("model", "compute", "datastore", "queue", "device", "service", "secretstore"),
        "name": str,
        "provider": str,
        "uri": trimmed,
    },
    {
        "-description": _TEXT,
        "properties=property*": _PROPERTY,
        "credential": ElementSchema(model.Credential, {"ref!": str, "store": str}),
        "extensions=extension*": EXTENSION,
    },
)
_ARTIFACT = ElementSchema(
    model.Artifact,
    {
        "id!": identifier,
        "type!": one_of("dataset", "model", "document", "image", "binary", "config", "log", "report"),
        "name": str,
        "uri": trimmed,
        "mediaType": str,
        "digest": str,
        "classification": one_of(*CLASSIFICATIONS),
    },
    {"-description": _TEXT, "properties=property*": _PROPERTY, "extensions=extension*": EXTENSION},
)
_PORT = ElementSchema(
    model.Port,
    {
        "name!": identifier,
        "type": datatypes.type_name,
        "required": boolean,
        "default": Formula,
        "value": Formula,
    },
    {"description": ElementSchema(text=Remark)},
)
_RETRY = ElementSchema(
    model.Retry,
    {
        "maxAttempts!": datatypes.attempts,
        "backoff": one_of("none", "fixed", "linear", "exponential"),
        "initialDelay": duration,
        "maxDelay": duration,
        "multiplier": datatypes.decimal,
        "jitter": boolean,
        "retryOn": datatypes.words,
    },
)
_CASES = ElementSchema(
    model.Cases,
    children={
        "cases=case+": ElementSchema(model.Case, {"when!": Formula, "to!": identifier}),
        "otherwise": ElementSchema(model.Case, {"to!": identifier}),
    },
)
_LOOP = ElementSchema(
    model.Loop,
    {
        "kind!": one_of(*get_args(model.LoopKind)),
        "over": Formula,
        "condition=while": Formula,
        "count": positive,
        "var": identifier,
        "indexVar": identifier,
        "maxIterations!": positive,
        "maxConcurrency": positive,
        "onItemFailure": one_of("fail", "continue", "break"),
    },
    {"body!": ElementSchema(model.Body, {"ref!": identifier})},
)
NODE = ElementSchema(
    model.Node,
    {
        "id!": identifier,
        "type!": one_of(*get_args(NodeType)),
        "-name": str,
        "impl": str,
        "idempotent": boolean,
        "joinPolicy": one_of("all", "any", "quorum"),
        "quorum": positive,
        "compensates": identifier,
    },
    {
        "-description": _TEXT,
        "inputs": _list_of("input+", _PORT),
        "outputs": _list_of("output+", _PORT),
        "config": _list_of("property+", _PROPERTY),
        "resource_refs=resourceRef*": ElementSchema(model.ResourceRef, {"ref!": identifier, "role": str}),
        "artifact_refs=artifactRef*": ElementSchema(
            model.ArtifactRef, {"ref!": identifier, "direction": one_of("in", "out", "inout")}
        ),
        "guard": ElementSchema(model.Guard, {"when!": Formula}),
        "retry": _RETRY,
        "timeout": ElementSchema(
            model.Timeout, {"duration!": duration, "onTimeout": one_of("fail", "skip", "retry")}
        ),
        "cases": _CASES,
        "loop": _LOOP,
        "subworkflow": ElementSchema(
            model.Subworkflow, {"href!": trimmed, "digest": str, "specVersion": datatypes.child_version}
        ),
        "wait": ElementSchema(model.Wait, {"duration": duration, "until": Formula, "event": str}),
        "security": _SECURITY,
        "extensions=extension*": EXTENSION,
    },
)
_EDGE = ElementSchema(
    model.Edge,
    {
        "id": identifier,
        "source=from!": identifier,
        "target=to!": identifier,
        "type": one_of(*get_args(model.EdgeType)),
        "fromPort": identifier,
        "toPort": identifier,
        "condition": Formula,
    },
    {"-description": _TEXT, "extensions=extension*": EXTENSION},
)
HARNESS = ElementSchema(
    model.Document,
    {"id!": identifier, "specVersion!": datatypes.spec_version, "-name": str, "entry": identifier},
    {
        "-metadata": _METADATA,
        "security": _SECURITY,
        "resources": _list_of("resource+", _RESOURCE),
        "artifacts": _list_of("artifact+", _ARTIFACT),
        "nodes!": _list_of("node+", NODE),
        "edges": _list_of("edge*", _EDGE),
        "extensions=extension*": EXTENSION,
    },
)
