"""Finds the document that a command is given: a file, or `FILE:NAME` or `MODULE:NAME` for one in Python."""

import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

from chordal_shared.errors import ChordalError, Refused

if TYPE_CHECKING:
    from chordal.engine.sources import Document

_CANNOT_LOAD = "CH-1153"


def module_of(argument: str) -> str | None:
    """The file or module that an argument takes its workflow from. None if it names a document."""
    module, _, name = argument.rpartition(":")
    if argument.endswith(".py"):
        return argument
    is_module = module.endswith(".py") or all(part.isidentifier() for part in module.split("."))
    return module if is_module and name.isidentifier() and not os.path.exists(argument) else None


def with_own_steps(steps: Sequence[str], argument: str | None) -> list[str]:
    """The modules of `--steps`, and the one that the workflow comes from."""
    module = argument and module_of(argument)
    return list(dict.fromkeys([*steps, module] if module else steps))


def find_document(argument: str) -> "Document":
    """The path of a document, or a workflow that has been built. What its module prints goes to stderr."""
    if (module := module_of(argument)) is None:
        return argument
    from chordal.engine.sources import draft_of
    from chordal_shared.steps.registry import import_module
    from chordal_shared.steps.tracebacks import user_traceback

    with redirect_stdout(sys.stderr):
        found = _named(vars(import_module(module, module)), module, argument[len(module) + 1 :])
        try:
            draft = draft_of(found)
        except ChordalError:
            raise
        except Exception as error:
            raise Refused(
                f"{argument} could not be built:\n{user_traceback(error)}", code=_CANNOT_LOAD
            ) from None
    if draft is None:
        raise Refused(
            f"{argument} is a {type(found).__name__}; decorate a function with @workflow", code=_CANNOT_LOAD
        )
    return draft._replace(name=argument)


def _named(names: dict[str, Any], module: str, name: str) -> Any:
    """With no name, a file's only workflow."""
    from chordal.authoring.builder import Workflow
    from chordal.authoring.typed.flows import Flow
    from chordal_shared.suggestions import did_you_mean

    if name in names:
        return names[name]
    known = [each for each, value in names.items() if isinstance(value, Flow | Workflow)]
    if not name and len(known) == 1:
        return names[known[0]]
    listed = f"its workflows are {', '.join(known)}" if known else "it has no workflow"
    problem = f"{module} has no {name!r}{did_you_mean(name, names)}" if name else f"write {module}:NAME"
    raise Refused(f"{problem}; {listed}", code=_CANNOT_LOAD)
