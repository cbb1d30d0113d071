"""Refuses, from a workflow's source, what would go wrong in silence and no stand-in can notice.

The body has run by then, so the checks know which lines made nodes and which names hold stand-ins. Code
whose source cannot be found is not checked.
"""

import ast
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from chordal.authoring.typed.refusals import BAD_CONTROL, NO_VALUE_YET, BadWorkflow
from chordal.authoring.typed.stand_ins import StandIn

_CHANGING = ("now", "utcnow", "today", "uuid1", "uuid4")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
Problem = tuple[ast.stmt | ast.expr, str, str]


@dataclass
class _Function:
    """What one of the user's functions did while the workflow was built."""

    frame: FrameType | None = None
    lines: set[int] = field(default_factory=set)
    """Those that made a node."""
    branches: dict[int, set[str]] = field(default_factory=dict)
    """For the line of each `when` or `otherwise`, the names that held none of its own values as it ended."""


class SourceChecks:
    """Follows the body and the functions that it calls, and checks their source afterwards."""

    def __init__(self, body: CodeType) -> None:
        self._body = body
        self._functions = {body: _Function()}

    @property
    def last_line(self) -> int:
        """Where the body has got to."""
        frame = self._functions[self._body].frame
        return frame.f_lineno if frame else self._body.co_firstlineno

    def note_use(self, *, makes_node: bool = True) -> None:
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            code = frame.f_code
            if code.co_filename == self._body.co_filename:
                function = self._functions.get(code) or self._functions.setdefault(code, _Function())
                function.frame = frame
                if makes_node:
                    function.lines.add(frame.f_lineno)
            frame = None if code is self._body else frame.f_back

    def note_branch(self, frame: FrameType, line: int) -> None:
        """Call it when the block has been closed."""
        names = {
            name
            for name, value in frame.f_locals.items()
            if not (isinstance(value, StandIn) and value._term.block and not value._term.block.is_open)
        }
        self._functions.setdefault(frame.f_code, _Function(frame)).branches.setdefault(line, set()).update(
            names
        )

    def check(self, parameters: Mapping[str, Any]) -> None:
        """Raises `BadWorkflow` for the first problem."""
        for code, function in self._functions.items():
            names = {
                **(parameters if code is self._body else {}),
                **(function.frame.f_locals if function.frame else {}),
            }
            stand_ins = {name for name, value in names.items() if isinstance(value, StandIn)}
            for tree in _source_of(code):
                for place, problem, error_code in _problems(tree, function, stand_ins):
                    raise BadWorkflow(code.co_filename, place.lineno, problem, error_code)


def _source_of(code: CodeType) -> list[ast.FunctionDef]:
    try:
        lines, first = inspect.getsourcelines(code)
        is_indented = lines[0][:1].isspace()
        tree: Any = ast.parse("\n" * (first - 1 - is_indented) + "if 1:\n" * is_indented + "".join(lines))
    except (OSError, SyntaxError):
        return []
    found = (tree.body[0].body if is_indented else tree.body)[0]
    return [found] if isinstance(found, ast.FunctionDef) and found.name == code.co_name else []


def _own_parts(statements: Iterable[ast.AST], stop_at: tuple[type, ...] = _SCOPES) -> Iterator[ast.AST]:
    """Each part of the statements, in the order in which Python reaches it, but for nested functions."""
    for part in statements:
        yield part
        if isinstance(part, ast.Assign | ast.AnnAssign | ast.NamedExpr | ast.For | ast.comprehension):
            given = getattr(part, "value", None) or getattr(part, "iter", None)
            children = sorted(ast.iter_child_nodes(part), key=lambda child: child is not given)
        elif isinstance(part, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
            children = sorted(
                ast.iter_child_nodes(part), key=lambda child: not isinstance(child, ast.comprehension)
            )
        else:
            children = [] if isinstance(part, stop_at) else list(ast.iter_child_nodes(part))
        yield from _own_parts(children, stop_at)


def _problems(tree: ast.FunctionDef, function: _Function, stand_ins: set[str]) -> Iterator[Problem]:
    for part in _own_parts(tree.body):
        match part:
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]) if stand_ins & {
                _root(left),
                _root(right),
            }:
                yield (
                    part,
                    "`is` looks at the stand-in and not at its value; write == or != instead",
                    NO_VALUE_YET,
                )
            case ast.Call(ast.Name("isinstance" | "type"), [first, *_]) | ast.Match(first) if (
                _root(first) in stand_ins
            ):
                advice = "compare one of its fields in `with when(...):`, or do that in a step"
                yield part, f"this looks at the stand-in and not at its value; {advice}", NO_VALUE_YET
            case ast.Call(ast.Attribute(attr=name) | ast.Name(name), [] | [_]) if name in _CHANGING:
                if not _is_a_step(part.func, function):
                    advice = "call it in a step, or take the value as an input"
                    yield (
                        part,
                        f"the body runs once, so every run would get the same {name}(); {advice}",
                        BAD_CONTROL,
                    )
            case ast.Try(body) if any(
                body[0].lineno <= line <= (body[-1].end_lineno or 0) for line in function.lines
            ):
                advice = (
                    "write step.options(on_error=handler)(...), or put several calls in a workflow for that"
                )
                yield (
                    part,
                    f"`try` cannot see a step fail, as no step runs while this does; {advice}",
                    BAD_CONTROL,
                )
            case ast.With() if part.lineno in function.branches:
                yield from _problems_of_branch(tree, part, function.branches[part.lineno])


def _is_a_step(called: ast.expr, function: _Function) -> bool:
    frame = function.frame
    names = {**frame.f_globals, **frame.f_locals} if frame else {}
    return isinstance(called, ast.Name) and hasattr(names.get(called.id), "call_options")


def _problems_of_branch(tree: ast.FunctionDef, block: ast.With, unconditional: set[str]) -> Iterator[Problem]:
    always = "Python runs a `when` block whatever its condition is"
    leaving = [part for part in _own_parts(block.body) if isinstance(part, ast.Return)]
    outside_loops = _own_parts(block.body, (*_SCOPES, ast.For, ast.While))
    for part in (*leaving, *(each for each in outside_loops if isinstance(each, ast.Break | ast.Continue))):
        advice = "put the rest in `with otherwise():`, and return either(a, b) after both"
        yield (
            part,
            f"{always}, so this {type(part).__name__.lower()} would always happen; {advice}",
            BAD_CONTROL,
        )
    assigned = {
        p.id for p in _own_parts(block.body) if isinstance(p, ast.Name) and isinstance(p.ctx, ast.Store)
    }
    assigned &= unconditional
    for name in _own_parts(tree.body) if assigned else ():
        if isinstance(name, ast.Name) and name.id in assigned and name.lineno > (block.end_lineno or 0):
            assigned.remove(name.id)
            if isinstance(name.ctx, ast.Load):
                advice = "write choose(condition, a, b), or either(a, b) for the results of steps"
                yield (
                    name,
                    f"{always}, so {name.id!r} would always have the value it got there; {advice}",
                    BAD_CONTROL,
                )


def _root(part: ast.expr) -> str:
    while isinstance(part, ast.Attribute | ast.Subscript):
        part = part.value
    return part.id if isinstance(part, ast.Name) else ""
