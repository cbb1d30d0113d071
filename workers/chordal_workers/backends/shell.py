"""`chordal.shell`: a command in a process of its own. It is no sandbox."""

import os
from typing import Any

from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.options import builtin_step
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.backends import processes
from chordal_workers.backends.command_line import Pipelines, stages_of
from chordal_workers.backends.command_options import CommandOptions
from chordal_workers.backends.commands import Command

_INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR")


class ShellOptions(CommandOptions, kw_only=True):
    cwd: str | None = None

    def pipelines(self) -> Pipelines:
        if not (pipelines := super().pipelines())[0][0].argv:
            raise bad_input("config 'command' is missing or empty")
        return pipelines


@builtin_step("chordal.shell", ShellOptions)
def shell(ctx: AttemptContext, **inputs: Any) -> Any:
    options = ShellOptions.read(ctx.config)
    command = Command(ctx, options)
    pipelines = command.pipelines()
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    finished = processes.run(
        ctx,
        pipelines,
        inherited | command.variables() | command.credentials(),
        stdin=command.stdin(inputs),
        cwd=options.cwd,
        keep_stdout=command.wants_stdout,
        ok=options.ok,
    )
    return command.conclude(stages_of(pipelines)[finished.stage].argv[0], finished)
