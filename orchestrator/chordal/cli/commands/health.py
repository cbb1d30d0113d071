"""The command for a container's health checks. While all is well, it only reads a few files."""

import click

from chordal.cli.options import offline_command
from chordal.cli.output import show
from chordal.maintenance.heartbeat import read_heartbeats
from chordal_shared.errors import Unavailable
from chordal_shared.settings import Settings, load_settings

_JOBS = {"worker": "consuming", "reconciler": "sweeping"}


@offline_command
@click.option("--namespace", metavar="NAME", help="Separates fleets that share a Redis.")
@click.option(
    "--liveness", is_flag=True, help="Also exit 0 while Redis is away, which no restart would cure."
)
def health(namespace: str | None, liveness: bool) -> int:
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
    outage = _outage(settings) if liveness and not healthy else None
    text = "\n".join(lines) or absent
    report = {"healthy": healthy, "processes": processes}
    show({**report, "outage": outage} if outage else report, f"{text}, since {outage}" if outage else text)
    return int(not (healthy or outage))


def _outage(settings: Settings) -> str | None:
    """Why Redis takes no writes just now, if it takes none."""
    from chordal_shared.ledger.fleet import try_a_write
    from chordal_shared.ledger.ledger import Ledger

    try:
        if settings.url:
            try_a_write(ledger := Ledger.open(settings, patience=0))
            return ledger.connection.shortage(look=True)
    except Unavailable as error:
        return error.message
    return None
