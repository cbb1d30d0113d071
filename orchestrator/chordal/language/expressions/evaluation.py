"""Gives a compiled expression its value. Pure: all that varies comes through `Bindings`.

A tree is a JSON array that starts with its kind:

    ["const", value]              ["out", node, port]          ["var", name]
    ["key", tree, key...]         ["list", tree...]            ["text", tree...]
    ["and" | "or" | "??", tree...]                             ["not" | "neg", tree]
    ["chain", tree, operator, tree, operator, tree...]         ["call", function, tree...]
    ["lookup", "artifact" | "resource", declarations, tree]
"""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from chordal.language.expressions.operations import (
    FUNCTIONS,
    OPERATORS,
    BadOperand,
    as_boolean,
    as_number,
    as_string,
    as_text,
    describe,
)
from chordal_shared.errors import Fault
from chordal_shared.model.plan import Expression

Tree = list[Any]


class Bindings(Protocol):
    """Where an expression gets its values from."""

    def output(self, node: str, port: str) -> Any:
        """The port's value, or None when there is none."""

    def variable(self, name: str) -> Any:
        """The value of a loop's variable."""


def evaluate(expression: Expression, values: Bindings) -> Any:
    """The expression's value. It may be a constant of the plan, so the caller must not change it."""
    tree = expression.tree
    kind = tree[0]
    if kind == "const":
        return tree[1]
    if kind == "out":
        return values.output(tree[1], tree[2])
    if kind == "var":
        return values.variable(tree[1])
    try:
        return _KINDS[kind](tree, values)
    except BadOperand as problem:
        raise Fault("HX-4106", f"{expression.source:.200}: {problem}") from None
    except OverflowError:
        raise Fault("HX-4106", f"{expression.source:.200}: a number is too large") from None
    except RecursionError:
        raise Fault("HX-4106", f"{expression.source:.200}: a value is nested too deeply") from None


def holds(expression: Expression, values: Bindings) -> bool:
    """Whether a condition is true."""
    value = evaluate(expression, values)
    if isinstance(value, bool):
        return value
    raise Fault("HX-4107", f"{expression.source:.200} must be true or false, but is {describe(value)}")


def subtrees(tree: Tree) -> list[Tree]:
    """The trees that a tree is directly made of."""
    if tree[0] == "const":
        return []
    return [part for part in tree[1:] if isinstance(part, list)]


def walk(tree: Tree) -> Iterator[Tree]:
    """The tree and every tree inside it, from left to right."""
    pending = [tree]
    while pending:
        yield (tree := pending.pop())
        pending += reversed(subtrees(tree))


def outputs_read(tree: Tree) -> list[tuple[str, str]]:
    """The node and port of each output that an expression reads, from left to right."""
    if tree[0] == "out":
        return [(tree[1], tree[2])]
    return [(part[1], part[2]) for part in walk(tree) if part[0] == "out"]


def _value(tree: Tree, values: Bindings) -> Any:
    return _KINDS[tree[0]](tree, values)


def _key(tree: Tree, values: Bindings) -> Any:
    value = _value(tree[1], values)
    for key in tree[2:]:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _logic(tree: Tree, values: Bindings) -> bool:
    decisive: bool = tree[0] == "or"
    for operand in tree[1:]:
        if as_boolean(_KINDS[operand[0]](operand, values), tree[0]) is decisive:
            return decisive
    return not decisive


def _coalesce(tree: Tree, values: Bindings) -> Any:
    for operand in tree[1:]:
        if (value := _KINDS[operand[0]](operand, values)) is not None:
            return value
    return None


def _chain(tree: Tree, values: Bindings) -> Any:
    value = _KINDS[tree[1][0]](tree[1], values)
    for index in range(2, len(tree), 2):
        operand = tree[index + 1]
        value = OPERATORS[tree[index]](value, _KINDS[operand[0]](operand, values))
    return value


def _lookup(tree: Tree, values: Bindings) -> Any:
    _, kind, declarations, argument = tree
    name = as_string(_value(argument, values), f"{kind}()")
    if name not in declarations:
        raise BadOperand(f"no {kind} is declared under the id that {kind}() was given")
    return declarations[name]


_KINDS: dict[str, Callable[[Tree, Bindings], Any]] = {
    "const": lambda tree, values: tree[1],
    "out": lambda tree, values: values.output(tree[1], tree[2]),
    "var": lambda tree, values: values.variable(tree[1]),
    "key": _key,
    "list": lambda tree, values: [_value(item, values) for item in tree[1:]],
    "text": lambda tree, values: "".join([as_text(_value(part, values)) for part in tree[1:]]),
    "and": _logic,
    "or": _logic,
    "??": _coalesce,
    "not": lambda tree, values: not as_boolean(_value(tree[1], values), "not"),
    "neg": lambda tree, values: -as_number(_value(tree[1], values), "-"),
    "chain": _chain,
    "call": lambda tree, values: FUNCTIONS[tree[1]][1](*[_value(item, values) for item in tree[2:]]),
    "lookup": _lookup,
}
