"""Builds `chordal` command lines for a person to copy."""

import shlex
from collections.abc import Iterable

from chordal_shared.model.plan import Port

profile_flag: list[str] = []
"""The running command's `--profile NAME`, if any, which the commands that it suggests need too."""


def command(verb: str, *names: str, options: str = "") -> str:
    """Quotes the names for a shell, and keeps one that begins with a dash from being read as an option."""
    quoted = shlex.join(names)
    options = f"{options} {shlex.join(profile_flag)}".strip()
    if any(name.startswith("-") for name in names):
        return " ".join(filter(None, ("chordal", verb, options, "--", quoted)))
    return " ".join(filter(None, ("chordal", verb, quoted, options)))


def output_options(ports: Iterable[Port]) -> str:
    """An `--output` option for each port that must be given."""
    needed = (port for port in ports if port.required and port.default is None)
    return " ".join(f"--output {shlex.quote(port.name)}=..." for port in needed)


def follow_or_cancel(run_id: str) -> str:
    return f"Follow it with `{command('wait', run_id)}`, or stop it with `{command('cancel', run_id)}`."
