"""Turns a function's annotations into types, also where they are written as strings."""

import ast
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any


def unwrapped(function: Callable[..., Any]) -> Any:
    """The function that its author wrote, under any decorators and partials."""
    function = inspect.unwrap(function)
    while isinstance(function, functools.partial):
        function = inspect.unwrap(function.func)
    return function


def globals_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The global names of the module in which the function's annotations were written."""
    function = unwrapped(function)
    found = getattr(function, "__globals__", None)
    return found or vars(sys.modules[getattr(function, "__module__", None) or "builtins"])


def resolve(annotation: Any, globalns: Mapping[str, Any]) -> Any:
    """The type that an annotation names. Raises whatever evaluating it raises."""
    return hints_of(SimpleNamespace(__annotations__={"hint": annotation}), globalns)["hint"]


def hints_of(holder: Any, globalns: Mapping[str, Any]) -> dict[str, Any]:
    """As `typing.get_type_hints`, but it also makes the imports that were left to type checkers."""
    names = dict(globalns)
    while True:
        try:
            return typing.get_type_hints(holder, names, include_extras=True)
        except NameError as error:
            statement = dict(_imports_in(globalns)).get(error.name or "")
            if statement is None or error.name in names:
                raise
            exec(statement, names)


def _imports_in(globalns: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each name that the module imports under an `if`, with a statement that imports it alone."""
    try:
        module = ast.parse(inspect.getsource(sys.modules[globalns["__name__"]]))
    except (KeyError, OSError, TypeError):
        return
    for statement in (each for block in module.body if isinstance(block, ast.If) for each in block.body):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                statement.names = [alias]
                yield alias.asname or alias.name.partition(".")[0], ast.unparse(statement)
