"""What this installation is and how it is set up."""

import click

from chordal.cli.options import fleet_options, json_option, open_client, setting_flags
from chordal.cli.output import print_json, print_table, say
from chordal.cli.table import BACKENDS, COMMANDS


@click.command()
@json_option
def version(as_json: bool) -> None:
    """Show the version, and the lane of each command and backend."""
    from importlib import metadata

    number, commands = metadata.version("chordal"), {name: entry.lane for name, entry in COMMANDS.items()}
    if as_json:
        print_json({"version": number, "commands": commands, "backends": BACKENDS})
        return
    say(f"chordal {number}\n")
    print_table(["command", "lane"], commands.items())
    say()
    print_table(["backend", "lane"], BACKENDS.items())


@click.command()
@json_option
@fleet_options
def config(as_json: bool) -> None:
    """Show each setting and where it came from, with secrets masked."""
    from chordal_shared.settings import describe_settings

    settings = describe_settings(**setting_flags())
    if as_json:
        print_json({name: {"value": value, "origin": origin} for name, value, origin in settings})
    else:
        print_table(
            ["setting", "value", "from"], ((name, _shown(value), origin) for name, value, origin in settings)
        )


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
    from click.shell_completion import shell_complete

    root = click.get_current_context().find_root().command
    shell_complete(root, {}, "chordal", "_CHORDAL_COMPLETE", f"{shell}_source")


@click.command()
@fleet_options
def shell() -> None:
    """Open a Python prompt with `client` connected."""
    import code
    import rlcompleter
    from contextlib import suppress

    import chordal

    client = open_client()
    names = {"client": client, "chordal": chordal, "Workflow": chordal.Workflow}
    with suppress(ImportError):
        import readline

        readline.set_completer(rlcompleter.Completer(names).complete)
        readline.parse_and_bind(
            "bind ^I rl_complete" if "libedit" in (readline.__doc__ or "") else "tab: complete"
        )
    address = client.engine.ledger.connection.address
    banner = f"`client` is connected to {address}. Try client.runs(), or help(client)."
    code.interact(banner, local=names, exitmsg="")
