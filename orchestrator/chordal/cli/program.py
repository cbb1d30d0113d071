"""Finds the command that was asked for, and turns whatever goes wrong into a message and an exit status."""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NoReturn

import click

from chordal.cli.options import fleet_options
from chordal.cli.output import Printed, echo_err, print_json
from chordal.cli.table import COMMANDS, SECTIONS
from chordal_shared.errors import ChordalError
from chordal_shared.garbage import collect_rarely
from chordal_shared.suggestions import did_you_mean

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

TOOL_FAILED = 2
PIPE_CLOSED = 141


class CommandInterrupted(ChordalError):
    """The user stopped the command. The message says what was left going."""

    code = "CH-1030"
    exit_status = 130


def stop_on_signals() -> None:
    """Makes SIGTERM act as Ctrl-C does, and Ctrl-C work in a command that a shell put in the background."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


def plugins() -> dict[str, "EntryPoint"]:
    """Other packages' commands. None can take the place of a built-in one."""
    from importlib.metadata import entry_points

    points = entry_points(group="chordal.commands")
    return {point.name: point for point in points if point.name not in COMMANDS}


class LazyGroup(click.Group):
    """Imports a command only when it is used, and lists the commands from the table."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*COMMANDS, *plugins()]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if row := COMMANDS.get(cmd_name):
            command: click.Command = getattr(import_module(f"chordal.cli.commands.{row.module}"), row.name)
            return command
        return _load_plugin(point) if (point := plugins().get(cmd_name)) else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not ctx.resilient_parsing and args[0] not in COMMANDS and args[0] not in plugins():
            ctx.fail(f"there is no command {args[0]!r}{did_you_mean(args[0], self.list_commands(ctx))}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = {
            title: [(row.name, row.summary) for row in rows if row.stability != "internal"]
            for title, rows in SECTIONS.items()
        }
        sections["Plug-ins"] = [(name, f"From {point.module}.") for name, point in plugins().items()]
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl([(name.ljust(10), summary) for name, summary in rows])

    def invoke(self, ctx: click.Context) -> Any:
        # Click would deal with these itself, and exit 1, which means that a run failed.
        try:
            status = super().invoke(ctx)
            sys.stdout.flush()
            return status
        except KeyboardInterrupt:
            raise CommandInterrupted("interrupted") from None
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return PIPE_CLOSED


def _load_plugin(point: "EntryPoint") -> click.Command:
    try:
        command = point.load()
    except Exception as error:
        raise ChordalError(f"the plug-in {point.value} cannot be loaded: {error!r}", code="CH-1031") from None
    if not isinstance(command, click.Command):
        raise ChordalError(f"the plug-in {point.value} is not a click command", code="CH-1031")
    return command


@click.group(
    cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="chordal", message="chordal %(version)s")
@fleet_options
def chordal() -> None:
    """Run HarnessXML workflows without losing a run or repeating an effect.

    With no --url or CHORDAL_URL, commands work in local mode and need nothing started first.
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    collect_rarely()
    atexit.register(gc.freeze)  # Or Python would look through every module for garbage as it exits.
    _replace_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    sys.exit(_status_of(sys.argv[1:] if arguments is None else arguments))


def _replace_closed_streams() -> None:
    """Or the next socket or lock to be opened would get such a stream's number, and be taken for it."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, stream := open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)


def _status_of(arguments: Sequence[str]) -> int:
    printed = Printed()
    try:
        _require_text(arguments)
        status = chordal.main(arguments, prog_name="chordal", standalone_mode=False, obj=printed)
        return status if isinstance(status, int) else 0
    except click.exceptions.NoArgsIsHelpError as error:
        echo_err(error.format_message())
        return TOOL_FAILED
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        hint = f"\nSee `{context.command_path} --help`." if context else ""
        problem = ChordalError(error.format_message() + hint, code="CH-1032")
    except (KeyboardInterrupt, click.Abort):
        problem = CommandInterrupted("interrupted")
    except ChordalError as error:
        problem = error
    except OSError as error:
        problem = ChordalError(str(error))
    except Exception as error:
        import traceback

        echo_err(traceback.format_exc().rstrip())
        problem = ChordalError(f"this is a fault in Chordal: {error!r}", code="CH-1039")
    wants_json = {"--json", "--format=json"} & {*arguments, *map("=".join, pairwise(arguments))}
    _report(problem, as_json=bool(wants_json) and not printed.json)
    return problem.exit_status


def _require_text(arguments: Sequence[str]) -> None:
    """Refuses an argument that is not UTF-8: it could end up in the ledger or in JSON."""
    for position, argument in enumerate(arguments, 1):
        try:
            argument.encode()
        except UnicodeEncodeError:
            from chordal_shared.settings import mask_url

            shown = mask_url(argument.encode(errors="surrogateescape").decode(errors="backslashreplace"))
            raise click.UsageError(f"argument {position}, '{shown[:200]}', is not UTF-8 text") from None


def _report(problem: ChordalError, *, as_json: bool) -> None:
    if as_json:
        report: dict[str, Any] = {"errors": [{"code": problem.code, "message": problem.message}]}
        if hasattr(problem, "findings"):
            report.update(findings=problem.findings, evidence="rejected")
        print_json(report)
    prefix = "" if isinstance(problem, CommandInterrupted) else f"error {problem.code}: "
    echo_err(prefix + problem.message)
