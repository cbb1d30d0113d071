"""The command for a container's health checks. It reads a few files, and talks to no server."""

import click

from chordal.cli.options import offline_command
from chordal.cli.output import show
from chordal.maintenance.heartbeat import read_heartbeats
from chordal_shared.settings import load_settings

_JOBS = {"worker": "consuming", "reconciler": "sweeping"}


@offline_command
@click.option("--namespace", metavar="NAME", help="Separates fleets that share a Redis.")
def health(namespace: str | None) -> int:
    """Exit 0 only if this host has a worker or a reconciler, and each is at work.

    A worker must be asking the broker for messages, or have all its slots busy. A reconciler must be
    completing its passes.
    """
    settings = load_settings(namespace=namespace)
    heartbeats = read_heartbeats(settings)
    healthy = bool(heartbeats) and all(beat.healthy for beat in heartbeats)
    lines = [f"{b.role} {b.pid} is {'' if b.healthy else 'not '}{_JOBS[b.role]}" for b in heartbeats]
    absent = f"no worker or reconciler of namespace {settings.namespace!r} runs on this host"
    processes = [beat._asdict() for beat in heartbeats]
    show({"healthy": healthy, "processes": processes}, "\n".join(lines) or absent)
    return int(not healthy)
