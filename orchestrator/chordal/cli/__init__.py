"""The `chordal` command. Start at `table.py`, which lists the commands; they are in `commands/`.

To add one, write a function of the same name in a module of `commands/`, and give it a line in the table:

    @fleet_command
    @click.argument("run_id", metavar="ID", type=RUN_ID)
    def outcome(run_id: str) -> None:
        '''Show how a run ended.'''
        summary = open_client().run(run_id).summary()
        show(summary, summary.outcome)

`fleet_command` adds `--json`, `--profile`, `--url`, `--namespace` and `--by`, and `RUN_ID` takes `last`.
`show` prints the value as JSON, or else the text. A command raises `ChordalError` for what the user can put
right, and returns its exit status unless that is 0.

Modules of `commands/` do not import each other: what they share is here, beside the table.
"""

from chordal.cli.program import main

__all__ = ["main"]
