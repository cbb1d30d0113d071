"""Options that many commands share, and the settings and client that they lead to."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from chordal.client.client import Client
    from chordal_shared.settings import Settings

F = TypeVar("F", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON on standard output.")
steps_option = click.option(
    "--steps", metavar="MODULE", multiple=True, help="A module or file that defines steps. May be repeated."
)


def fleet_options(command: F) -> F:
    """`--url`, `--namespace` and `--by`. The command gets no argument: `open_client` reads them."""
    for flag, metavar, text in (
        ("--by", "NAME", "The name that actions are recorded under.  [default: user@host]"),
        ("--namespace", "NAME", "Separates fleets that share a Redis."),
        ("--url", "URL", "The fleet's Redis.  [default: local mode]"),
    ):
        command = click.option(flag, metavar=metavar, help=text, expose_value=False, callback=_keep)(command)
    return command


def _keep(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if option.name == "by" and value is not None and not value.strip():
        raise click.BadParameter("a name cannot be empty.")
    if value is not None:
        context.meta[f"chordal.{option.name}"] = value


def setting_flags() -> dict[str, str | None]:
    given = click.get_current_context().meta
    return {name: given.get(f"chordal.{name}") for name in ("url", "namespace")}


def current_settings(**flags: Any) -> "Settings":
    from chordal_shared.settings import load_settings

    return load_settings(**setting_flags(), **flags)


def open_client(settings: "Settings | None" = None) -> "Client":
    """A client that is closed when the command ends. It connects on first use."""
    from chordal.client.client import Client

    context = click.get_current_context()
    client = Client(settings=settings or current_settings(), by=context.meta.get("chordal.by"))
    return context.with_resource(client)
