"""Reads a scenario, as text or as a mapping, and finds the script for each attempt."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from chordal.rules.graph_index import OperationRef, Program
from chordal.testing.simulation.answers import Answer, BadScenario, Fail, Ok, Script, Timeout, as_answer
from chordal_shared.model.operation_id import stable_id
from chordal_shared.suggestions import did_you_mean
from chordal_shared.values import MAX_DEPTH

ScenarioSource = str | bytes | os.PathLike[str] | Mapping[Any, Any] | None

_LITERALS = {"true": True, "false": False, "null": None}
_INTEGER = re.compile(r"[+-]?[0-9]{1,300}")
_NUMBER = re.compile(r"[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity|nan)", re.IGNORECASE)
_ATTEMPT = re.compile(r"0*[1-9][0-9]{0,8}")
_LINE_END = re.compile(r"\r\n?|\n")


class Scenario:
    """A target is a node or an operation, with `@N` for one attempt."""

    def __init__(self, source: ScenarioSource, program: Program, *, is_typed: bool = False) -> None:
        self._program, self._is_typed = program, is_typed
        self._scripts: dict[tuple[str, int | None], Script] = {}
        self.scripted: set[tuple[int, str]] = set()
        """Each node that has a script, with the number of its graph."""
        if isinstance(source, Mapping):
            for target, script in source.items():
                self._add_python(target, script)
        elif source is not None:
            self._add_text(*_text_of(source))

    def script_for(self, ref: OperationRef, attempt: int) -> Script | None:
        """A plain name means the top workflow's node, and a subworkflow's only if there is none.

        In a typed workflow it also means a subworkflow's node of that name that calls the same step.
        """
        names = [stable_id(ref.id)]
        top = self._program.root.nodes.get(ref.node.id)
        if ref.scope.home.owner is None or top is None or (self._is_typed and top.impl == ref.node.impl):
            names.append(ref.node.id)
        keys = ((name, number) for name in names for number in (attempt, None))
        return next((self._scripts[key] for key in keys if key in self._scripts), None)

    def _add_python(self, target: str, given: Script | Sequence[Script]) -> None:
        who = f"the scenario for {target!r}"
        is_series = isinstance(given, list | tuple)
        series = given if isinstance(given, list | tuple) else [given]
        scripts = [script if callable(script) else as_answer(script, who) for script in series]
        if not scripts or (is_series and "@" in target):
            raise BadScenario(f"{who}: a list has a script for each attempt, so it needs one and takes no @")
        for attempt, script in enumerate(scripts[:-1], 1):
            self._add(f"{target}@{attempt}", script, who)
        self._add(target, scripts[-1], who)

    def _add_text(self, text: str, name: str) -> None:
        for number, line in enumerate(_LINE_END.split(text), 1):
            if words := line.partition("#")[0].split():
                who = f"{name}:{number}"
                self._add(words[0], _directive(words[1:], who), who)

    def _add(self, target: str, script: Script, who: str) -> None:
        name, at, attempt = target.partition("@")
        if at and not _ATTEMPT.fullmatch(attempt):
            raise BadScenario(f"{who}: the attempt in {target!r:.80} must be a number, counted from 1")
        self.scripted.update(self._nodes_named(name, who))
        self._scripts[name, int(attempt) if at else None] = script

    def _nodes_named(self, name: str, who: str) -> list[tuple[int, str]]:
        program = self._program
        try:
            ref = program.locate(name)
            return [(program.graph_indexes.index(ref.scope.graph_index), ref.node.id)]
        except (LookupError, ValueError, RecursionError):
            graphs = program.plan.graphs
            if found := [(number, name) for number, graph in enumerate(graphs) if name in graph.nodes]:
                return found
            hint = did_you_mean(name, {node for graph in graphs for node in graph.nodes})
            raise BadScenario(f"{who}: there is no node {name!r:.80}{hint}") from None


def _text_of(source: str | bytes | os.PathLike[str]) -> tuple[str, str]:
    if isinstance(source, str) and os.path.isfile(source):
        raise BadScenario(f"a str is a scenario's text; give the file {source!r} as a pathlib.Path")
    name = os.fspath(source) if isinstance(source, os.PathLike) else "scenario"
    try:
        given = Path(source).read_bytes() if isinstance(source, os.PathLike) else source
        return (given if isinstance(given, str) else given.decode("utf-8-sig")), name
    except OSError as error:
        raise BadScenario(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise BadScenario(
            f"{name} is not UTF-8 text (byte {error.start}). Save it with the UTF-8 encoding."
        ) from None


def _directive(words: list[str], who: str) -> Answer:
    match words:
        case ["ok", *fields]:
            return Ok(dict(_binding(field, who) for field in fields), any_port=True)
        case ["fail", error_class, *message] if message:
            return Fail(error_class, " ".join(message))
        case ["fail", *error_class]:
            return Fail(*error_class)
        case ["timeout", *_]:
            return Timeout()
    found = f"{words[0]!r:.80}" if words else "nothing"
    raise BadScenario(f"{who}: a node must be followed by ok, fail or timeout, and here has {found}")


def _binding(field: str, who: str) -> tuple[str, Any]:
    port, equals, text = field.partition("=")
    if not (port and equals):
        raise BadScenario(f"{who}: {field!r:.80} must be PORT=VALUE")
    return port, _value(text, who)


def _value(text: str, who: str, depth: int = 0) -> Any:
    if text.startswith("[") and text.endswith("]"):
        if depth >= MAX_DEPTH:
            raise BadScenario(f"{who}: an array is nested more than {MAX_DEPTH} deep")
        return [_value(piece, who, depth + 1) for piece in text[1:-1].split(",") if text != "[]"]
    if text in _LITERALS:
        return _LITERALS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _NUMBER.fullmatch(text):
        if not math.isfinite(number := float(text)):
            raise BadScenario(f"{who}: {text!r:.80} is not a number that JSON can hold")
        return number
    return text
