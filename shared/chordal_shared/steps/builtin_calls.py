"""`@command` and `list_files`, by which a typed workflow calls built-in steps."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, Unpack

import msgspec

from chordal_shared.errors import Refused
from chordal_shared.files.value import File
from chordal_shared.model.attempt import Contract
from chordal_shared.steps.builtin import LIST_FILES
from chordal_shared.steps.composition import CallOptions
from chordal_shared.steps.definition import BadStep, Step, step
from chordal_shared.steps.interface import Interface

P = ParamSpec("P")
T = TypeVar("T")


class BuiltinCall(Step[P, T]):
    """A signature and a config for a built-in step. Workers serve that step, and never call the function."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        config: Mapping[str, str],
        options: Mapping[str, Any],
        *,
        idempotent: bool = True,
    ) -> None:
        super().__init__(function, name, Contract(idempotent=idempotent), None, options=options)
        self.config = config

    @functools.cached_property
    def interface(self) -> Interface:
        return _WithDefaults(self.function)


class _WithDefaults(Interface):
    """The built-in step knows nothing of the signature, so a default is passed as any argument is."""

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = self.defaults | super().bind(args, kwargs)
        return {name: given[name] for name in self.parameters if name in given} | given


def command(
    line: str | Sequence[str],
    *,
    out: str | Mapping[str, str] | None = None,
    image: str | None = None,
    env: Mapping[str, str] | None = None,
    ok: Sequence[int] = (),
    idempotent: bool = True,
    **options: Unpack[CallOptions],
) -> Callable[[Callable[P, T]], Step[P, T]]:
    """Make a step that runs a command. The function gives its name and types, and has `...` for a body.

    In `line`, `{name}` stands for a parameter, and `{out}` for the file or folder to return. `out` is what
    that is called, as in `"{reads.stem}.bam"`. With an `image`, it runs in a container. `ok` has the exit
    statuses besides 0 that are no failure. The other options are those of `@step`.
    """
    if not isinstance(line, Sequence) or not line:
        raise BadStep(
            f'@command takes a command, as in @command("sort {{text}} > {{out}}"), not {line!r:.80}'
        )
    names = (
        {"out": out} if isinstance(out, str) else {f"out.{key}": name for key, name in (out or {}).items()}
    )
    config = {
        "command": line if isinstance(line, str) else _as_array(line),
        **({} if image is None else {"image": image}),
        **{f"name.{placeholder}": name for placeholder, name in names.items()},
        **{f"env.{name}": value for name, value in (env or {}).items()},
        **{f"exit.{status}": "ok" for status in ok},
    }

    def define(function: Callable[P, T]) -> Step[P, T]:
        code = getattr(function, "__code__", None)
        if code is None or set(code.co_names) - {"NotImplementedError"}:
            raise BadStep(f"command {function.__name__!r} would never run its body; write ... in its place")

        @functools.wraps(function)
        def refuse(*_: Any, **__: Any) -> Any:
            raise Refused(f"{function.__name__} is a command, which only a run of a workflow can carry out")

        checked = step(**options)(refuse)
        Step.defined.remove(checked)
        if checked.interface.context:
            raise BadStep(f"command {function.__name__!r} takes a context, which no program can be given")
        impl = "chordal.shell" if image is None else "chordal.container"
        return BuiltinCall(refuse, impl, config, checked.call_options, idempotent=idempotent)

    return define


def _as_array(words: Sequence[str]) -> str:
    return msgspec.json.encode(list(words)).decode()


def _list_files(pattern: str, under: str = "") -> list[File]:
    """The files that match a pattern such as `reads/**/*.fq` or `s3://acme/*.csv`, sorted by path.

    `under` is a folder in which to look, whose name is no pattern. The list is never taken from the cache.
    """
    from chordal_shared.files.listing import find_files

    return [File(ref.place or "") for ref in find_files(pattern, under)]


_list_files.__name__ = "list_files"
list_files: "Step[..., list[File]]" = BuiltinCall(_list_files, LIST_FILES, {}, {})
