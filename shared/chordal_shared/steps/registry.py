"""Finding the steps that a worker serves."""

import functools
import importlib
import importlib.util
import inspect
import os
import sys
import time
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from chordal_shared.errors import Refused, StepError
from chordal_shared.model.plan import Node
from chordal_shared.settings import Settings
from chordal_shared.steps import definition
from chordal_shared.steps.annotations import unwrapped
from chordal_shared.steps.builtin import BUILTIN_PREFIX
from chordal_shared.steps.builtin_calls import BuiltinCall
from chordal_shared.steps.celery_tasks import as_task
from chordal_shared.steps.definition import BadStep, Step
from chordal_shared.steps.retries import check_retry
from chordal_shared.steps.tracebacks import user_traceback
from chordal_shared.suggestions import did_you_mean

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

AnyStep = Step[..., Any]
_made: dict[ModuleType, list[AnyStep]] = {}
"""The steps that were made while each module was imported."""


class Registry:
    """The given steps, and installed ones, which are imported when first asked for.

    `allow` holds names or patterns of the built-in steps to serve.
    """

    def __init__(self, steps: Iterable[AnyStep] = (), *, allow: Iterable[str] = ()) -> None:
        self._steps: dict[str, AnyStep] = {}
        self._allow = tuple(allow)
        self.loaded_at = time.time()
        for step in steps:
            self.add(step)

    def add(self, step: AnyStep) -> None:
        first = self._steps.setdefault(step.name, step)
        if first is not step:
            raise BadStep(f"two steps are named {step.name!r}: {_origin(first)} and {_origin(step)}")

    def get(self, name: str) -> AnyStep | None:
        """The step of this name, if it is served. Raises `BadStep` if an installed one cannot be imported."""
        step = self._steps.get(name)
        if step is None and self._allows(name) and name in _installed():
            step = self._steps[name] = load_installed(name)
        return step

    def source_files(self, name: str) -> list[Path]:
        """The file of a loaded step's function, and of any other module that made a step of it."""
        step = self._steps[name]
        modules = [home := sys.modules.get(unwrapped(step.function).__module__)]
        if home is None or not any(value is step for value in vars(home).values()):
            modules += [module for module in _made if step in _steps_in(module)]
        return [Path(file) for module in modules if (file := getattr(module, "__file__", None))]

    def names(self) -> list[str]:
        return sorted({*self._steps, *filter(self._allows, _installed())})

    def allowed_by_name(self) -> list[str]:
        """The built-in steps that `allow` names, and does not merely match."""
        named = (BUILTIN_PREFIX + each.removeprefix(BUILTIN_PREFIX) for each in self._allow)
        return [name for name in named if name in _installed()]

    def loaded(self) -> list[AnyStep]:
        """The given steps, and the installed ones that have been asked for."""
        return list(self._steps.values())

    def non_idempotent(self) -> list[str]:
        """The steps that say so whatever their config."""
        return [name for name, step in self._steps.items() if step.is_never_idempotent]

    def why_missing(self, name: str) -> str:
        if name in _installed():
            return f"this worker does not allow the built-in step {name!r}; add it to CHORDAL_ALLOW"
        return f"no step is named {name!r}{did_you_mean(name, self.names())}"

    def _allows(self, name: str) -> bool:
        if not name.startswith(BUILTIN_PREFIX):
            return True
        return any(fnmatchcase(name, p) or fnmatchcase(name, BUILTIN_PREFIX + p) for p in self._allow)


def load_steps(specs: Sequence[str], settings: Settings) -> Registry:
    """Serve every step and Celery task that the given modules or files define or import."""
    registry = Registry(allow=("*",) if settings.local or settings.url is None else settings.allow)
    modules = [import_module(spec, f"--steps {spec}") for spec in specs]
    for module in modules:
        for step in _steps_in(module):
            if isinstance(step, BuiltinCall):
                continue
            if not step.name.startswith(BUILTIN_PREFIX):
                registry.add(step)
                step.code_digest  # noqa: B018  Taken now, while the file is the one that was imported.
            elif not step.function.__module__.startswith("chordal_workers."):
                raise BadStep(f"{_origin(step)}: step names that begin {BUILTIN_PREFIX!r} are reserved")
    # A step that was made of a task on purpose comes first, and so does any other of the task's name.
    for task in filter(None, (as_task(value) for module in modules for value in list(vars(module).values()))):
        if not (task.name.startswith(BUILTIN_PREFIX) or task.name in registry.names()):
            registry.add(step := definition.step(task))
            step.code_digest  # noqa: B018
    return registry


def is_builtin(impl: str) -> bool:
    return impl.startswith(BUILTIN_PREFIX) and impl in _installed()


def check_builtin(node: Node) -> None:
    """Refuses a node that its built-in step could never carry out, whatever its inputs' values."""
    if node.impl is None or not is_builtin(node.impl):
        return
    step = load_installed(node.impl)
    try:
        if step.check:
            step.check(node)
    except StepError as error:
        raise Refused(f"node {node.id!r} ({node.impl}): {error.message}", code=error.code) from None
    check_retry(node, step_is_idempotent=step.contract_for(node.config).idempotent)


def _steps_in(module: ModuleType) -> list[AnyStep]:
    """Steps bound to a name in the module, and steps made while it was imported, named or not."""
    return [*(value for value in vars(module).values() if isinstance(value, Step)), *_made.get(module, ())]


def import_module(spec: str, given_as: str) -> ModuleType:
    """Imports a file, or a module from the current folder. `given_as` is how a message names it."""
    is_file = spec.endswith(".py") or os.sep in spec
    if is_file and not Path(spec).is_file():
        raise BadStep(f"{given_as}: there is no such file")
    if not is_file and (not spec or spec.startswith(".")):
        raise BadStep(f"{spec!r}: give a module name or a .py file")
    before = len(Step.defined)
    try:
        _search_first(Path(spec).resolve().parent if is_file else Path.cwd())
        module = _import_file(Path(spec).resolve()) if is_file else importlib.import_module(spec)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{spec}.".startswith(f"{error.name}.") and not is_file:
            raise BadStep(f"{given_as}: there is no such module in {Path.cwd()} or installed") from None
        raise BadStep(f"{given_as} could not be imported:\n{user_traceback(error)}") from None
    _made.setdefault(module, Step.defined[before:])
    return module


def _import_file(path: Path) -> ModuleType:
    from importlib.machinery import SourceFileLoader

    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == str(path):
            return module
    # Under its own name if that leads here, so that a neighbour that imports it gets the same steps.
    name = path.stem
    found = importlib.util.find_spec(name) if name.isidentifier() and name not in sys.modules else None
    if found is None or found.origin != str(path):
        name = f"_steps_{len(sys.modules)}_{path.stem.replace('.', '_')}"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


@functools.cache
def _installed() -> dict[str, list["EntryPoint"]]:
    from importlib.metadata import entry_points

    found: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group="chordal.steps"):
        found.setdefault(entry.name, []).append(entry)
    return found


def load_installed(name: str) -> AnyStep:
    entry, *others = _installed()[name]
    if others:
        raise BadStep(f"two installed steps are named {name!r}: {entry.value} and {others[0].value}")
    try:
        step = entry.load()
    except Exception as error:
        raise BadStep(f"step {name!r} could not be imported:\n{user_traceback(error)}") from None
    if not isinstance(step, Step) or step.name != name:
        raise BadStep(f"the entry point {name!r} leads to {step!r}, not to a step of that name")
    return step


def _origin(step: AnyStep) -> str:
    code = getattr(inspect.unwrap(step.function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(step.function)
