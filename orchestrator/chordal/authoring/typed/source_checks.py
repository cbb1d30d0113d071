"""Refuses, from a workflow's source, what would go wrong in silence and no stand-in can notice.

The body has run by then, so the checks know which lines made nodes and which names hold stand-ins. Code
whose source cannot be found is not checked.
"""

import ast
import inspect
import linecache
import random
import secrets
import sys
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from tokenize import TokenError
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from chordal.authoring.typed.refusals import BAD_CONTROL, NO_VALUE_YET, BadWorkflow, is_the_users
from chordal.authoring.typed.stand_ins import StandIn
from chordal_shared.steps.composition import Callee

_CHANGING = ("now", "utcnow", "today", "uuid1", "uuid4")
_OTHER_CHANGING = (
    *(time.time, time.time_ns, time.monotonic, secrets.token_hex, secrets.token_urlsafe),
    *(random.random, random.randint, random.randrange, random.uniform),
)
_ALWAYS = "Python runs a `when` block whatever its condition is"
_MUTATING = ("append", "extend", "insert", "add", "update", "remove", "discard", "pop", "clear")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SCOPES = (*_DEFINITIONS, ast.Lambda)
Problem = tuple[ast.stmt | ast.expr, str, str]


@dataclass
class _Function:
    """What one of the user's functions did while the workflow was built."""

    frame: FrameType | None = None
    known: dict[str, Any] = field(default_factory=dict)
    """What its names hold, as far as no frame tells."""
    lines: set[int] = field(default_factory=set)
    """Those that made a node."""
    branches: dict[int, set[str]] = field(default_factory=dict)
    """For the line of each `when` or `otherwise`, the names that held none of its own values as it ended."""

    @cached_property
    def names(self) -> dict[str, Any]:
        """What each name held at the end."""
        return {**self.frame.f_globals, **self.known, **self.frame.f_locals} if self.frame else self.known

    def value_of(self, part: ast.expr) -> Any:
        """What a name, or a name in a module, refers to. None for any other expression."""
        if isinstance(part, ast.Attribute):
            module = self.value_of(part.value)
            return vars(module).get(part.attr) if isinstance(module, ModuleType) else None
        return self.names.get(part.id) if isinstance(part, ast.Name) else None

    def is_stand_in(self, part: ast.expr, others: set[str]) -> bool:
        """Whether the expression surely gives a stand-in. The names in `others` hold one too."""
        match part:
            case ast.Name(name):
                return name in others or isinstance(self.names.get(name), StandIn)
            case ast.Call(ast.Call(ast.Attribute(called, "options")) | called):
                callee = self.value_of(called)
                return isinstance(callee, Callee) and not callee.interface.returns_nothing
            case ast.Subscript(whole) if self.has_only_stand_ins(whole):
                return not isinstance(part.slice, ast.Slice)
            case ast.Attribute(whole) | ast.Subscript(whole):
                return self.is_stand_in(whole, others)
        return False

    def has_only_stand_ins(self, part: ast.expr) -> bool:
        """Whether the expression names a list of stand-ins."""
        value = self.value_of(part)
        return isinstance(value, list | tuple) and {type(each) for each in value} == {StandIn}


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
            if code.co_filename == self._body.co_filename or is_the_users(code.co_filename):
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

    def check_raised(self, error: Exception) -> None:
        """Raises `BadWorkflow` if the error comes from a `raise` that stands in a `when` block."""
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        branches = self._functions.get(frame.f_code, _Function()).branches
        for tree in _source_of(frame.f_code) if branches else ():
            blocks = (p for p in _own_parts(tree.body) if isinstance(p, ast.With) and p.lineno in branches)
            if any(isinstance(p, ast.Raise) and p.lineno == line for block in blocks for p in block.body):
                problem = f"{_ALWAYS}, so this would always be raised; call a step that raises it"
                raise BadWorkflow(frame.f_code.co_filename, line, problem, BAD_CONTROL) from None

    def check(self, shared: Mapping[str, Any], parameters: Mapping[str, Any]) -> None:
        """Raises `BadWorkflow` for the first problem. `shared` are the body's global names."""
        self._functions[self._body].known = {**shared, **parameters}
        for code, function in self._functions.items():
            _check(code, function, set(), {code})


def _check(code: CodeType, function: _Function, stand_ins: set[str], callers: set[CodeType]) -> None:
    """Checks the function, and the user's plain functions to which it gives a stand-in."""
    for tree in _source_of(code):
        parts = list(_own_parts(tree.body, _DEFINITIONS))
        others = stand_ins | set(_bound_to_stand_ins(parts, function))
        for place, problem, error_code in _problems(tree, parts, function, others):
            raise BadWorkflow(code.co_filename, place.lineno, problem, error_code)
        for helper, given in _helpers(parts, function, others):
            if (inner := helper.__code__) not in callers:
                shared = {
                    name: each for name, each in helper.__globals__.items() if name not in inner.co_varnames
                }
                _check(inner, _Function(known=shared), given, callers | {inner})


def _bound_to_stand_ins(parts: list[ast.AST], function: _Function) -> Iterator[str]:
    """The variables of lambdas and comprehensions that hold stand-ins, which no frame shows afterwards."""
    for part in parts:
        match part:
            case ast.keyword("until", ast.Lambda(arguments)):
                yield from (each.arg for each in arguments.args)
            case ast.comprehension(ast.Name(name), over) if function.has_only_stand_ins(over):
                yield name


def _helpers(
    parts: list[ast.AST], function: _Function, others: set[str]
) -> Iterator[tuple[FunctionType, set[str]]]:
    """Each plain function that is given stand-ins, with the parameters that get them."""
    for part in parts:
        match part:
            case ast.keyword("until", called):
                places, names = [0], set[str]()
            case ast.Call(called, args, keywords):
                places = [at for at, each in enumerate(args) if function.is_stand_in(each, others)]
                names = {each.arg or "" for each in keywords if function.is_stand_in(each.value, others)}
            case _:
                continue
        helper = function.value_of(called)
        if (
            (places or names)
            and isinstance(helper, FunctionType)
            and is_the_users(helper.__code__.co_filename)
        ):
            positional = helper.__code__.co_varnames[: helper.__code__.co_argcount]
            yield helper, names | {name for at, name in enumerate(positional) if at in places}


def _source_of(code: CodeType) -> list[ast.FunctionDef]:
    if code.co_name.startswith("<"):
        return []
    linecache.checkcache(file := code.co_filename)
    try:
        # `inspect` would first resolve the path of every module that has been imported.
        whole, first = linecache.getlines(file) or inspect.findsource(code)[0], code.co_firstlineno
        lines = inspect.getblock(whole[first - 1 :])
        is_indented = lines[0][:1].isspace()
        tree: Any = ast.parse("\n" * (first - 1 - is_indented) + "if 1:\n" * is_indented + "".join(lines))
    except (OSError, SyntaxError, IndexError, TokenError):
        return []
    found = (tree.body[0].body if is_indented else tree.body)[:1]
    return [each for each in found if isinstance(each, ast.FunctionDef) and each.name == code.co_name]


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


def _problems(
    tree: ast.FunctionDef, parts: list[ast.AST], function: _Function, others: set[str]
) -> Iterator[Problem]:
    for part in parts:
        match part:
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]) if any(
                function.is_stand_in(each, others) for each in (left, right)
            ):
                yield (
                    part,
                    "`is` looks at the stand-in and not at its value; write == or != instead",
                    NO_VALUE_YET,
                )
            case ast.Call(ast.Name("isinstance" | "type"), [first, *_]) | ast.Match(first) if (
                function.is_stand_in(first, others)
            ):
                advice = "compare one of its fields in `with when(...):`, or do that in a step"
                yield part, f"this looks at the stand-in and not at its value; {advice}", NO_VALUE_YET
            case ast.Call(called) if function.value_of(called) is time.sleep:
                advice = "write chordal's sleep(seconds)"
                yield part, f"the body runs once, so no run would wait here; {advice}", BAD_CONTROL
            case ast.Call() if changing := _changing_value(part, function):
                advice = "work it out in a step, or take the value as an input"
                problem = f"the body runs once, so every run would get the same {changing}; {advice}"
                yield part, problem, BAD_CONTROL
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


def _changing_value(call: ast.Call, function: _Function) -> str | None:
    """What the call gets from the clock or by chance, if anything. That may be a field's default."""
    called = function.value_of(call.func)
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
    if isinstance(called, Callee | StandIn):
        return None
    if (name in _CHANGING and len(call.args) < 2) or any(called is each for each in _OTHER_CHANGING):
        return f"{name}()"
    given = {each.arg for each in call.keywords}
    if not isinstance(called, type) or None in given or any(isinstance(a, ast.Starred) for a in call.args):
        return None
    fields = getattr(called, "__pydantic_fields__", None) or getattr(called, "__dataclass_fields__", {})
    for field_name, each in list(fields.items())[len(call.args) :]:
        factory = each.default_factory
        uses = {
            getattr(factory, "__name__", ""),
            *getattr(getattr(factory, "__code__", None), "co_names", ()),
        }
        if given.isdisjoint({field_name, getattr(each, "alias", "") or ""}) and not uses.isdisjoint(
            _CHANGING
        ):
            return f"default for {name}.{field_name}"
    return None


def _problems_of_branch(tree: ast.FunctionDef, block: ast.With, unconditional: set[str]) -> Iterator[Problem]:
    leaving = [part for part in _own_parts(block.body) if isinstance(part, ast.Return)]
    outside_loops = _own_parts(block.body, (*_SCOPES, ast.For, ast.While))
    for part in (*leaving, *(each for each in outside_loops if isinstance(each, ast.Break | ast.Continue))):
        advice = "put the rest in `with otherwise():`, and return either(a, b) after both"
        yield (
            part,
            f"{_ALWAYS}, so this {type(part).__name__.lower()} would always happen; {advice}",
            BAD_CONTROL,
        )
    assigned = {
        p.id for p in _own_parts(block.body) if isinstance(p, ast.Name) and isinstance(p.ctx, ast.Store)
    }
    assigned = (assigned | set(_changed_in_place(block, unconditional))) & unconditional
    for name in _own_parts(tree.body) if assigned else ():
        if isinstance(name, ast.Name) and name.id in assigned and name.lineno > (block.end_lineno or 0):
            assigned.remove(name.id)
            if isinstance(name.ctx, ast.Load):
                advice = "write choose(condition, a, b), or either(a, b) for the results of steps"
                yield (
                    name,
                    f"{_ALWAYS}, so {name.id!r} would always have the value it got there; {advice}",
                    BAD_CONTROL,
                )


def _changed_in_place(block: ast.With, unconditional: set[str]) -> Iterator[str]:
    """The lists, dicts and objects that the block changes by what is not one of its own values."""
    for part in block.body:
        match part:
            case ast.Expr(ast.Call(ast.Attribute(whole, method), args, keywords)) if method in _MUTATING:
                given: list[ast.AST] = [*args, *keywords]
            case ast.Assign([ast.Subscript(whole) | ast.Attribute(whole)], value) | ast.AugAssign(
                ast.Subscript(whole) | ast.Attribute(whole), _, value
            ):
                given = [value]
            case _:
                continue
        if not any(
            isinstance(each, ast.Call | ast.Subscript)
            or (isinstance(each, ast.Name) and each.id not in unconditional)
            for each in _own_parts(given)
        ):
            yield _root(whole)


def _root(part: ast.expr) -> str:
    while isinstance(part, ast.Attribute | ast.Subscript):
        part = part.value
    return part.id if isinstance(part, ast.Name) else ""
