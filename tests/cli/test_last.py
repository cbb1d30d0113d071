import importlib

import click

from chordal import Client, Workflow
from chordal.cli.run_ids import RUN_ID, RUN_ID_OR_FOLDER
from chordal.cli.table import COMMANDS
from support.cli import chordal
from support.fleet import Fleet


def test_last_is_the_users_own_latest_run_in_the_fleet_of_the_profile(tmp_path):
    flow = Workflow("waiting")
    flow.wait("forever", event="never")
    with Fleet(tmp_path) as fleet:
        for run_id, by in (("old", "ana"), ("mine", "ana"), ("theirs", "bo")):
            with Client(settings=fleet.settings, by=by) as client:
                client.submit(flow, run_id=run_id)
        profile = f'url = "{fleet.settings.url}"\nnamespace = "{fleet.settings.namespace}"'
        (tmp_path / "chordal.toml").write_text(f'[profiles.prod]\ndurability = "relaxed"\n{profile}')

        done = chordal("cancel", "last", "--by", "ana", "--profile", "prod", cwd=tmp_path, expect=0)
        assert "last is run mine: waiting, started by ana" in done.err
        assert [run.run for run in fleet.client.runs(outcome="running")] == ["theirs", "old"]

        refused = chordal("--profile", "prod", "cancel", "last", "--by", "cy", cwd=tmp_path, expect=2)
        assert "CH-1172" in refused.err


def test_every_command_that_takes_a_run_takes_last():
    for row in COMMANDS.values():
        command = getattr(importlib.import_module(f"chordal.cli.commands.{row.module}"), row.name)
        for argument in command.params if row.stability != "internal" else ():
            if isinstance(argument, click.Argument) and "ID" in (argument.metavar or ""):
                assert argument.type in (RUN_ID, RUN_ID_OR_FOLDER), row.name
