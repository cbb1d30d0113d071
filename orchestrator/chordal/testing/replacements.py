"""Calls a test's function in place of a typed step."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from chordal_shared.steps.context import Context
from chordal_shared.steps.interface import Interface
from chordal_shared.steps.signature import Mismatch


def call_in_place(function: Callable[..., Any], context: Context, arguments: Mapping[str, Any]) -> Any:
    """It gets the arguments that it names, or else the first ones in order, and `ctx` if it asks."""
    function = getattr(function, "function", function)
    interface = Interface(function)
    names = [name for name, each in interface.parameters.items() if each.kind is not each.VAR_KEYWORD]
    required = [name for name in names if name not in interface.defaults]
    own = {interface.context: context} if interface.context else {}
    if arguments.keys() >= set(required):
        return function(**own, **{k: v for k, v in arguments.items() if interface.rest or k in names})
    if any(each.kind is each.VAR_POSITIONAL for each in interface.parameters.values()):
        return function(*own.values(), *arguments.values())
    if len(required) > len(arguments):
        raise Mismatch(
            f"it needs {', '.join(required)}, and the step is given {', '.join(arguments) or 'nothing'}"
        )
    if any(each.kind is inspect.Parameter.POSITIONAL_ONLY for each in interface.parameters.values()):
        return function(*own.values(), *list(arguments.values())[: len(required)])
    return function(**own, **dict(zip(required, arguments.values(), strict=False)))
