"""Options that many commands share, and the settings and client that they lead to."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from chordal.client.client import Client
    from chordal_shared.settings import Settings
    from chordal_shared.steps.registry import Registry

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(readable=False)
"""A file that the command opens itself, so that it can say what is wrong with it."""
CONCURRENCY = click.IntRange(1, 1024)


def combined(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Returns a decorator that adds all the options, in order, to a function or to a finished command."""

    def add(command: F) -> F:
        for option in options if isinstance(command, click.Command) else reversed(options):
            command = option(command)
        return command

    return add


def _remember(context: click.Context, option: click.Parameter, value: Any) -> Any:
    if option.name == "by" and value is not None and not value.strip():
        raise click.BadParameter("a name cannot be empty.")
    if value is not None:
        context.meta[f"chordal.{option.name}"] = value
    if value and option.name == "profile":
        from chordal.history.commands import profile_flag

        profile_flag[:] = "--profile", value
        context.find_root().call_on_close(profile_flag.clear)
    return value


def _remembered(name: str) -> Any:
    return click.get_current_context().meta.get(f"chordal.{name}")


# The command gets no argument for these: `open_client` and `show` look them up. They are read first,
# since what `last` stands for depends on them.
_implicit = partial(click.option, expose_value=False, callback=_remember, is_eager=True)
_json = partial(_implicit, "--json", "as_json", is_flag=True, help="Print only JSON on standard output.")
fleet_options = combined(
    _implicit("--profile", metavar="NAME", help="A named set of settings, such as a fleet's."),
    _implicit("--url", metavar="URL", help="The fleet's Redis.  [default: local mode]"),
    _implicit("--namespace", metavar="NAME", help="Separates fleets that share a Redis."),
    _implicit("--by", metavar="NAME", help="The name that actions are recorded under.  [default: user@host]"),
)
common_options = combined(_json(), fleet_options)
json_option = _json(expose_value=True)
"""`--json` for a plug-in's command, which gets it as `as_json`."""

group_option = click.option(
    "--group", metavar="NAME", help="Whose share of the fleet to use.  [default: the workflow's id]"
)
steps_option = click.option(
    "--steps", metavar="MODULE", multiple=True, help="A module or file that defines steps. May be repeated."
)
workflow_option = click.option("--workflow", metavar="ID", help="Only runs of this workflow.")
search_option = click.option(
    "--search", metavar="WORDS", default="", help="Only those that have all these words, in either case."
)
reason_option = click.option("--reason", metavar="TEXT", help="Why, for the record.")
required_reason_option = click.option(
    "--reason", metavar="TEXT", required=True, help="How you know, for the record."
)
key_id_option = click.option(
    "--key-id", metavar="ID", help="[default: the key file's name, without its suffix]"
)
iteration_option = click.option(
    "--iteration", metavar="N|KEY", multiple=True,
    help="Which iteration, from 0, or its item's key. Repeat it for nested loops, outermost first.",
)  # fmt: skip


def outcome_option(command: F) -> F:
    from chordal.history.listing import OUTCOMES

    text = "Only runs with this outcome. May be repeated."
    return click.option("--outcome", type=click.Choice(OUTCOMES), multiple=True, help=text)(command)


def offline_command(function: Callable[..., Any]) -> click.Command:
    """Makes a command that needs no server. It takes `--json`."""
    return _json()(click.command()(function))


def fleet_command(function: Callable[..., Any]) -> click.Command:
    """Makes a command that uses `open_client`. It takes `--json` and the `fleet_options`."""
    return common_options(click.command()(function))


def wants_json() -> bool:
    return bool(_remembered("as_json"))


def setting_flags() -> dict[str, str | None]:
    return {name: _remembered(name) for name in ("profile", "url", "namespace")}


def current_settings(**flags: Any) -> "Settings":
    from chordal_shared.settings import load_settings

    return load_settings(**setting_flags(), **flags)


def new_client(settings: "Settings | None" = None) -> "Client":
    from chordal.client.client import Client

    return Client(settings=settings or current_settings(), by=_remembered("by"))


def open_client(settings: "Settings | None" = None) -> "Client":
    """Returns a client that connects on first use, and is closed when the command ends."""
    return click.get_current_context().with_resource(new_client(settings))


def import_steps(modules: Sequence[str]) -> "Registry":
    """Loads the modules of `--steps` and every built-in step. What they print goes to standard error."""
    from chordal_shared.settings import Settings
    from chordal_shared.steps.registry import load_steps

    with redirect_stdout(sys.stderr):
        return load_steps(modules, Settings())


def sort_option(keys: str, default: str = "") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    help_text = f"Sort by {keys}. A leading '-' reverses the order."
    return click.option("--sort", metavar="KEY", default=default, help=help_text)
