"""Gives a compiled expression its value. Pure: all that varies comes through the scope.

A tree is a JSON array that starts with its kind:

    ["const", value]              ["out", node, port]          ["var", name]
    ["key", tree, key...]         ["list", tree...]            ["text", tree...]
    ["and" | "or" | "??", tree...]                             ["not" | "neg", tree]
    ["chain", tree, operator, tree, operator, tree...]         ["call", function, tree...]
    ["lookup", "artifact" | "resource", declarations, tree]
"""

from collections.abc import Callable
from typing import Any, Protocol

from chordal.language.expressions.operations import (
    FUNCTIONS,
    OPERATORS,
    Misuse,
    as_boolean,
    as_number,
    as_string,
    as_text,
    describe,
)
from chordal_shared.errors import Fault
from chordal_shared.model.plan import Expression

Tree = list[Any]


class Scope(Protocol):
    def output(self, node: str, port: str) -> Any:
        """The port's value, or None when there is none."""

    def variable(self, name: str) -> Any:
        """The value of a loop's variable."""


def evaluate(expression: Expression, scope: Scope) -> Any:
    """Constants are shared with the plan, so the caller must not change the result in place."""
    tree = expression.tree
    kind = tree[0]
    if kind == "const":
        return tree[1]
    if kind == "out":
        return scope.output(tree[1], tree[2])
    try:
        return _KINDS[kind](tree, scope)
    except Misuse as misuse:
        raise Fault("HX-4106", f"{expression.source:.200}: {misuse}") from None
    except OverflowError:
        raise Fault("HX-4106", f"{expression.source:.200}: a number is too large") from None
    except RecursionError:
        raise Fault("HX-4106", f"{expression.source:.200}: a value is nested too deeply") from None


def holds(expression: Expression, scope: Scope) -> bool:
    value = evaluate(expression, scope)
    if isinstance(value, bool):
        return value
    raise Fault("HX-4107", f"{expression.source:.200} must be true or false, but is {describe(value)}")


def subtrees(tree: Tree) -> list[Tree]:
    """The trees that a tree is directly made of."""
    if tree[0] == "const":
        return []
    return [part for part in tree[1:] if isinstance(part, list)]


def outputs_read(tree: Tree) -> list[tuple[str, str]]:
    """The node and port of each output that an expression reads, from left to right."""
    if tree[0] == "out":
        return [(tree[1], tree[2])]
    return [output for part in subtrees(tree) for output in outputs_read(part)]


def _value(tree: Tree, scope: Scope) -> Any:
    return _KINDS[tree[0]](tree, scope)


def _key(tree: Tree, scope: Scope) -> Any:
    value = _value(tree[1], scope)
    for key in tree[2:]:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _logic(tree: Tree, scope: Scope) -> bool:
    decisive: bool = tree[0] == "or"
    for operand in tree[1:]:
        if as_boolean(_KINDS[operand[0]](operand, scope), tree[0]) is decisive:
            return decisive
    return not decisive


def _coalesce(tree: Tree, scope: Scope) -> Any:
    for operand in tree[1:]:
        if (value := _KINDS[operand[0]](operand, scope)) is not None:
            return value
    return None


def _chain(tree: Tree, scope: Scope) -> Any:
    value = _KINDS[tree[1][0]](tree[1], scope)
    for index in range(2, len(tree), 2):
        operand = tree[index + 1]
        value = OPERATORS[tree[index]](value, _KINDS[operand[0]](operand, scope))
    return value


def _lookup(tree: Tree, scope: Scope) -> Any:
    _, kind, declarations, argument = tree
    name = as_string(_value(argument, scope), f"{kind}()")
    if name not in declarations:
        raise Misuse(f"no {kind} is declared under the id that {kind}() was given")
    return declarations[name]


_KINDS: dict[str, Callable[[Tree, Scope], Any]] = {
    "const": lambda tree, scope: tree[1],
    "out": lambda tree, scope: scope.output(tree[1], tree[2]),
    "var": lambda tree, scope: scope.variable(tree[1]),
    "key": _key,
    "list": lambda tree, scope: [_value(item, scope) for item in tree[1:]],
    "text": lambda tree, scope: "".join([as_text(_value(part, scope)) for part in tree[1:]]),
    "and": _logic,
    "or": _logic,
    "??": _coalesce,
    "not": lambda tree, scope: not as_boolean(_value(tree[1], scope), "not"),
    "neg": lambda tree, scope: -as_number(_value(tree[1], scope), "-"),
    "chain": _chain,
    "call": lambda tree, scope: FUNCTIONS[tree[1]][1](*[_value(item, scope) for item in tree[2:]]),
    "lookup": _lookup,
}
