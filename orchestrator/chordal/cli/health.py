"""The check for a container's probes. It reads a few files, and talks to no server."""

import click

from chordal.cli.options import json_option
from chordal.cli.output import print_json, say

_JOBS = {"worker": "consuming", "reconciler": "sweeping"}


@click.command()
@click.option("--namespace", metavar="NAME", help="Separates fleets that share a Redis.")
@json_option
def health(namespace: str | None, as_json: bool) -> int:
    """Exit 0 only if this host has a worker or a reconciler, and each is at work.

    A worker must be asking the broker for messages, or have all its slots busy. A reconciler must be
    completing its passes.
    """
    from chordal.maintenance.heartbeat import signs_of_life
    from chordal_shared.settings import load_settings

    settings = load_settings(namespace=namespace)
    signs = signs_of_life(settings)
    healthy = bool(signs) and all(sign.healthy for sign in signs)
    if as_json:
        print_json({"healthy": healthy, "processes": [sign._asdict() for sign in signs]})
        return int(not healthy)
    for sign in signs:
        say(f"{sign.role} {sign.pid} is {'' if sign.healthy else 'not '}{_JOBS[sign.role]}")
    if not signs:
        say(f"no worker or reconciler of namespace {settings.namespace!r} runs on this host")
    return int(not healthy)
