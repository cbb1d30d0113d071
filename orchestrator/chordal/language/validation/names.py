"""Resolves the names in an expression. Config and declarations are folded in as constants."""

import re
from collections.abc import Collection, Container
from typing import Any

import msgspec

from chordal.language.document.elements import ArtifactElement, NodeElement, ResourceElement, TagIndex
from chordal.language.document.locations import resolve
from chordal.language.expressions.evaluation import Tree
from chordal.language.expressions.parser import FUNCTION_NAMES
from chordal.language.findings import Findings, quote
from chordal.language.validation.declarations import as_mapping
from chordal.language.validation.index import Index

_JSON_SCALAR = re.compile(r"true|false|-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)?")
_LONGEST_NAME = 255 + 1 + 255
_MINUS_HINT = "; to subtract, put spaces round the minus"


def longest_match(name: str, declared: Container[str]) -> tuple[str, list[str]] | None:
    """The longest declared name that `name` starts with, and the map keys that follow it."""
    if name in declared:
        return name, []
    end = _LONGEST_NAME + 1
    while (end := name.rfind(".", 0, end)) > 0:
        if name[:end] in declared:
            return name[:end], name[end + 1 :].split(".")
    return None


def _typed(text: str) -> Any:
    try:
        return msgspec.json.decode(text) if _JSON_SCALAR.fullmatch(text) else text
    except msgspec.DecodeError:
        return text


class Resolver:
    """Resolves names for the parser, throughout one document. `enter` moves it to the next expression."""

    def __init__(self, index: Index, location: str | None, report: Findings) -> None:
        self._index = index
        self._location = location
        self._report = report
        self._ports: dict[str, tuple[str, str] | None] = {}
        for key in index.outputs:
            name = f"{key[0]}.{key[1]}"
            self._ports[name] = None if name in self._ports else key
        self._loop_of_variable = {
            name: node.id
            for node in index.nodes.values()
            if node.loop
            for name in (node.loop.var, node.loop.index_var)
        }
        self._configs: dict[str, dict[str, str]] = {}
        self._declarations: dict[str, dict[str, dict[str, str | None]]] = {}

    def enter(self, node: NodeElement, variables: Collection[str], at: TagIndex, subject: str) -> None:
        self._node = node
        self._variables = variables
        self._at = at
        self._subject = subject
        self._spellings: dict[int, tuple[Tree, str]] = {}

    def reference(self, name: str) -> Tree:
        if not self._variables and (port := self._ports.get(name)) and not name.startswith("config."):
            return ["out", *port]
        if self._variables and (match := longest_match(name, self._variables)):
            if longest_match(name, self._ports):
                message = (
                    f"{self._subject}: {quote(name)} reads the loop's variable '{match[0]}', and not the "
                    "node of that name; rename one of them"
                )
                self._report.warn("CH-2121", self._at, message, name)
            return self._with_keys(["var", match[0]], match[1], name)
        is_config = name == "config" or name.startswith("config.")
        if is_config and (tree := self._config(name)):
            return tree
        if match := longest_match(name, self._ports):
            if port := self._ports[match[0]]:
                return self._with_keys(["out", *port], match[1], name)
            self._fail("HX-3103", f"{quote(name)} can be read as more than one node and port", name)
        elif is_config:
            self._missing_config(name)
        else:
            self._undeclared(name)
        return ["const", None]

    def declaration(self, kind: str, argument: Tree) -> Tree:
        if kind not in self._declarations:
            elements = self._index.artifacts if kind == "artifact" else self._index.resources
            self._declarations[kind] = {name: self._exposed(elements[name]) for name in elements}
        declared = self._declarations[kind]
        if argument[0] != "const":
            return ["lookup", kind, declared, argument]
        if (name := str(argument[1])) not in declared:
            self._fail("HX-3103", f"there is no {kind} {quote(name)}", name, declared)
        elif "uri" not in declared[name] and kind == "artifact" and self._index.artifacts[name].uri:
            problem = f"the uri of artifact {quote(name)} holds ${{ }}, so only a step knows it"
            self._fail("HX-3103", problem, name)
        return ["const", declared.get(name)]

    def unknown_function(self, name: str) -> None:
        hint = _MINUS_HINT * ("-" in name)
        self._fail("HX-3105", f"there is no function {quote(name)}{hint}", name, FUNCTION_NAMES)

    def needs_brackets(self, operator: str) -> None:
        reading = (
            "'a ?? b > c' means 'a ?? (b > c)'" if operator == "??" else "'not a == b' means '(not a) == b'"
        )
        self._report.warn("CH-2114", self._at, f"{self._subject}: {reading}; add brackets", operator)

    def as_written(self, tree: Tree) -> Tree:
        if id(tree) in self._spellings:
            return ["const", self._spellings[id(tree)][1]]
        if self._spellings and tree[0] == "??":
            return ["??", *map(self.as_written, tree[1:])]
        return tree

    def has_read_config(self, node: NodeElement) -> bool:
        return node.id in self._configs

    def _properties(self) -> dict[str, str]:
        if self._node.id not in self._configs:
            self._configs[self._node.id] = as_mapping(self._node.config)
        return self._configs[self._node.id]

    def _config(self, name: str) -> Tree | None:
        properties = self._properties()
        if name == "config":
            return ["const", {key: _typed(text) for key, text in properties.items()}]
        if (text := properties.get(name.removeprefix("config."))) is None:
            return None
        tree = ["const", _typed(text)]
        self._spellings[id(tree)] = (tree, text)
        return tree

    def _missing_config(self, name: str) -> None:
        key, properties = name.removeprefix("config."), self._properties()
        if "-" in key and key.partition("-")[0] in properties:
            self._fail("HX-3103", f"there is no config property {quote(key)}{_MINUS_HINT}", name)
        else:
            message = f"{self._subject}: '{self._node.id}' has no config property {quote(key)}, so it is null"
            self._report.warn("CH-2115", self._at, message, key, properties)

    def _with_keys(self, tree: Tree, keys: list[str], name: str) -> Tree:
        if not keys:
            return tree
        if "" in keys:
            self._fail("HX-3101", f"{quote(name)} needs a name after each '.'", name)
        elif self._is_subtraction(".".join(keys)):
            self._fail("HX-3103", f"{quote(name)} is read as one name{_MINUS_HINT}", name)
        return ["key", tree, *keys]

    def _is_subtraction(self, path: str) -> bool:
        """`headers.content-type` is a key, but `row.count-1` and `row.count-index` are surely not."""
        _, minus, rest = path.partition("-")
        if not minus:
            return False
        return (
            not rest.replace(".", "").strip("0123456789")
            or rest.startswith("config.")
            or any(longest_match(rest, names) for names in (self._variables, self._ports))
        )

    def _undeclared(self, name: str) -> None:
        hint = _MINUS_HINT * ("-" in name)
        node = longest_match(name, self._index.nodes)
        if not node and (variable := longest_match(name, self._loop_of_variable)):
            loop = self._loop_of_variable[variable[0]]
            self._fail("HX-3102", f"'{variable[0]}' exists only inside the body of the loop '{loop}'", name)
        elif node:
            outputs = [f"{node[0]}.{port.name}" for port in self._index.nodes[node[0]].outputs[:1000]]
            problem = f"has no output {quote('.'.join(node[1]))}" if node[1] else "is a node; name an output"
            self._fail("HX-3103", f"'{node[0]}' {problem}{hint}", name, outputs)
        else:
            problem = f"{quote(name)} names no node's output and no variable{hint}"
            self._fail("HX-3103", problem, name, self._ports if "." in name else self._variables)

    def _exposed(self, element: ArtifactElement | ResourceElement) -> dict[str, str | None]:
        attributes = {"id": element.id, "type": element.type, "name": element.name, "uri": element.uri}
        if isinstance(element, ResourceElement):
            attributes["provider"] = element.provider
        else:
            uri = element.uri
            attributes["uri"] = uri and (None if "${" in uri else resolve(uri, self._location))
            attributes |= {"mediaType": element.media_type, "digest": element.digest}
            attributes["classification"] = element.classification
        given = {name: value for name, value in attributes.items() if value is not None}
        return {**as_mapping(element.properties), **given}

    def _fail(self, code: str, problem: str, value: str, choices: Collection[str] = ()) -> None:
        self._report.error(code, self._at, f"{self._subject}: {problem}", value, choices)
