"""Commands about this installation: its version and settings, shell completion and a Python prompt."""

import code
from contextlib import suppress
from importlib import metadata

import click
from click.shell_completion import shell_complete

import chordal
from chordal.cli.options import (
    fleet_command,
    fleet_options,
    offline_command,
    open_client,
    setting_flags,
    wants_json,
)
from chordal.cli.output import echo, print_json, print_table
from chordal.cli.table import BACKENDS, COMMANDS
from chordal_shared.settings import describe_settings


@offline_command
def version() -> None:
    """Show the version, and the stability of each command and backend."""
    number, commands = metadata.version("chordal"), {name: row.stability for name, row in COMMANDS.items()}
    if wants_json():
        print_json({"version": number, "commands": commands, "backends": BACKENDS})
        return
    echo(f"chordal {number}\n")
    print_table(["command", "stability"], commands.items())
    echo()
    print_table(["backend", "stability"], BACKENDS.items())


@fleet_command
def config() -> None:
    """Show each setting and where it came from, with secrets masked."""
    settings = describe_settings(**setting_flags())
    if wants_json():
        print_json({name: {"value": value, "origin": origin} for name, value, origin in settings})
    else:
        rows = ((name, _shown(value), origin) for name, value, origin in settings)
        print_table(["setting", "value", "from"], rows)


def _shown(value: object) -> object:
    if isinstance(value, tuple):
        return ",".join(value) or None
    return str(value).lower() if isinstance(value, bool) else value


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands and options.

    \b
    bash, zsh:  eval "$(chordal completion bash)"
    fish:       chordal completion fish | source
    """
    root = click.get_current_context().find_root().command
    shell_complete(root, {}, "chordal", "_CHORDAL_COMPLETE", f"{shell}_source")


@click.command()
@fleet_options
def shell() -> None:
    """Open a Python prompt with `client` connected."""
    import rlcompleter  # It loads readline, which may write to the terminal.

    client = open_client()
    names = {"client": client, "chordal": chordal, "Workflow": chordal.Workflow}
    with suppress(ImportError):
        import readline

        readline.set_completer(rlcompleter.Completer(names).complete)
        is_libedit = "libedit" in (readline.__doc__ or "")
        readline.parse_and_bind("bind ^I rl_complete" if is_libedit else "tab: complete")
    address = client.engine.ledger.connection.address
    banner = f"`client` is connected to {address}. Try client.runs(), or help(client)."
    code.interact(banner, local=names, exitmsg="")
