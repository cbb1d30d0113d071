"""`chordal.shell`: a command in a process of its own. It is no sandbox."""

import os
from pathlib import Path
from typing import Any

from chordal_shared.steps.scratch import scratch_folder
from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.options import builtin_step
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.backends import processes
from chordal_workers.backends.commands import Command, CommandOptions

_INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR")


class ShellOptions(CommandOptions, kw_only=True):
    cwd: str | None = None

    def words(self) -> list[str]:
        if not (words := super().words()):
            raise bad_input("config 'command' is missing or empty")
        return words


@builtin_step("chordal.shell", ShellOptions)
def shell(ctx: AttemptContext, **inputs: Any) -> dict[str, Any]:
    options = ShellOptions.read(ctx.config)
    with scratch_folder() as folder:
        command = Command(ctx, options, Path(folder), seen_at=Path(folder))
        argv = command.arguments()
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
