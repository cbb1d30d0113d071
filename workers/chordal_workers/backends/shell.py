"""`chordal.shell`: a command in a process of its own. It is no sandbox."""

import os
import tempfile
from pathlib import Path
from typing import Any

from chordal_shared.model.plan import Node
from chordal_shared.steps.definition import step
from chordal_workers.adapters.outcomes import bad_input
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.backends import processes
from chordal_workers.backends.commands import Command, CommandOptions, check_command

_INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR")


class ShellOptions(CommandOptions, kw_only=True):
    cwd: str | None = None


@step("chordal.shell")
def shell(ctx: AttemptContext, **inputs: Any) -> dict[str, Any]:
    options = ShellOptions.read(ctx.config)
    with tempfile.TemporaryDirectory(prefix="chordal-", ignore_cleanup_errors=True) as folder:
        command = Command(ctx, options, Path(folder), seen_at=Path(folder))
        argv = _not_empty(command.arguments())
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        finished = processes.run(
            ctx,
            argv,
            inherited | command.variables() | command.credentials(),
            stdin=command.stdin(inputs),
            cwd=options.cwd,
            keep_stdout=command.wants_stdout,
        )
        return command.conclude(argv[0], finished)


@shell.check
def _check(node: Node) -> None:
    _not_empty(check_command(node, ShellOptions.read(node.config)))


def _not_empty(words: list[str]) -> list[str]:
    if not words:
        raise bad_input("config 'command' is missing or empty")
    return words
