"""A built-in step's config, which is text, as typed options; and the checks that come before its effect."""

import importlib
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, ParamSpec, Self, TypeVar
from urllib.parse import SplitResult, urlsplit

import msgspec

from chordal_shared.errors import StepError
from chordal_shared.model.attempt import Contract
from chordal_shared.model.plan import Node
from chordal_shared.steps.context import Context
from chordal_shared.steps.definition import Step
from chordal_shared.steps.resources import ResolvedResource
from chordal_workers.adapters.errors import bad_input

P = ParamSpec("P")
T = TypeVar("T")


class StepOptions(msgspec.Struct, rename="camel", kw_only=True):
    """A node's config. A field that is a dict gathers the names that start with its own and a dot."""

    resource: str | None = None
    """The resource's role. It may be left out if the node has one resource."""

    def __post_init__(self) -> None:
        for name, key in zip(self.__struct_fields__, self.__struct_encode_fields__, strict=True):
            value = getattr(self, name)
            if isinstance(value, timedelta) and value <= timedelta():
                raise bad_input(f"config {key!r} must be longer than zero, not {value.total_seconds():g} s")

    @property
    def contract(self) -> Contract:
        """What the step promises about its effect under these options."""
        return Contract()

    def check(self, node: Node) -> None:
        """Refuses a node that could never work, before its run starts. It does no I/O."""

    @classmethod
    def for_attempt(cls, ctx: Context, outputs: tuple[str, ...]) -> Self:
        """Reads the config, and refuses an output port that could not be filled after the effect."""
        options = cls.read(ctx.config)
        for port in ctx.outputs:
            if port not in outputs:
                raise bad_input(f"this adapter has no output {port!r}; it has {', '.join(outputs)}")
        return options

    @classmethod
    def contract_for(cls, config: Mapping[str, str]) -> Contract:
        try:
            return cls.read(config).contract
        except StepError:
            return Contract()  # The step will refuse this config, and so do nothing.

    def resource_in(self, ctx: Context) -> ResolvedResource:
        if self.resource is not None:
            try:
                return ctx.resource(self.resource)
            except LookupError as error:
                raise bad_input(str(error)) from None
        if len(ctx.resources) != 1:
            roles = ", ".join(map(repr, ctx.resources)) or "none"
            problem = f"the node needs one <resourceRef>, or a role in config 'resource' (it has {roles})"
            raise bad_input(problem)
        return next(iter(ctx.resources.values()))

    @classmethod
    def read(cls, config: Mapping[str, str]) -> Self:
        fields: dict[str, Any] = {}
        for name, text in config.items():
            group, dot, member = name.partition(".")
            if group not in cls.__struct_encode_fields__:
                known = ", ".join(sorted(cls.__struct_encode_fields__))
                raise bad_input(f"config {name!r} means nothing to this adapter, which takes {known}")
            earlier = fields.get(group)
            if earlier is not None and not (dot and isinstance(earlier, dict)):
                raise bad_input(f"config has both {group!r} and names that start with '{group}.'")
            fields[group] = {**(earlier or {}), member: text} if dot else text
        try:
            return msgspec.convert(fields, cls, strict=False)
        except msgspec.ValidationError as error:
            problem, _, place = str(error).partition(" - at `$.")
            name = place.rstrip("`")
            where = f"config {name!r} is {fields.get(name)!r:.200}" if name else "config"
            raise bad_input(f"{where}: {problem}") from None


def builtin_step(
    name: str, options: type[StepOptions], *, threaded: bool = False
) -> Callable[[Callable[P, T]], Step[P, T]]:
    """As `@step`, for a step whose options give its contract and check its nodes."""

    def define(function: Callable[P, T]) -> Step[P, T]:
        made = Step[P, T](function, name, Contract(), options.contract_for, threaded=threaded)
        made.check = lambda node: options.read(node.config).check(node)
        return made

    return define


def seconds(duration: timedelta | None) -> float | None:
    return None if duration is None else duration.total_seconds()


def refuse_unused(inputs: Iterable[str], used: Iterable[str]) -> None:
    if unused := sorted(set(inputs) - set(used)):
        raise bad_input(f"this adapter, as it is configured, has no use for the input {unused[0]!r}")


def wants(ctx: Context, output: str) -> bool:
    """Whether the output is worth making. A call from inside a step declares no ports, and gets them all."""
    return output in ctx.outputs or not ctx.outputs


def require_extra(module: str, extra: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        advice = f"install Chordal with its '{extra}' extra"
        raise bad_input(f"this worker lacks {module} ({error}); {advice}") from None


def split_uri(uri: str | None, *schemes: str, one_host: bool = True) -> SplitResult:
    try:
        parts = urlsplit(uri or "")
        _ = one_host and parts.port
    except ValueError:
        raise bad_input("the resource's uri has a malformed host or port") from None
    if parts.password is not None:
        raise bad_input("the resource's uri holds a password; refer to it with <credential> instead")
    if parts.scheme not in schemes or (one_host and not parts.hostname):
        wanted = " or ".join(f"{scheme}://…" for scheme in schemes)
        raise bad_input(f"the resource's uri must be {wanted}, not {uri!r:.200}")
    return parts
