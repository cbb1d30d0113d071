"""The type of a run's id on the command line, where `last` stands for the user's own latest run."""

import os

import click

from chordal.cli.options import new_client
from chordal.cli.output import echo_err, local_time, one_line
from chordal_shared.errors import NotFound

LAST = "last"


class _RunId(click.types.StringParamType):
    def __init__(self, *, may_be_folder: bool) -> None:
        self._may_be_folder = may_be_folder

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value != LAST or ctx is None or ctx.resilient_parsing:
            return value
        return value if self._may_be_folder and os.path.isdir(value) else _latest_run(ctx)


RUN_ID, RUN_ID_OR_FOLDER = _RunId(may_be_folder=False), _RunId(may_be_folder=True)


def _latest_run(context: click.Context) -> str:
    """Never a colleague's or a schedule's, since the command may be about to cancel it."""
    from chordal.history.listing import list_runs

    # The root outlives the command, so local mode's Redis is started only once.
    client = context.find_root().with_resource(new_client())
    try:
        return client.run(LAST).id
    except NotFound:
        latest = next((run for run in list_runs(client.engine.ledger) if run.by == client.by), None)
    if latest is None:
        raise NotFound(
            f"`last` is the latest run that you started, and {client.by} has started none here. "
            "`chordal runs` lists everyone's.",
            code="CH-1172",
        )
    started = f"{latest.workflow}, started by {latest.by} at {local_time(latest.submitted)}"
    echo_err(one_line(f"last is run {latest.run}: {started}"))
    return latest.run
