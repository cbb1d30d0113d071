"""Commands for a person to copy."""

import shlex
from collections.abc import Iterable

from chordal_shared.model.plan import Port


def command(verb: str, *names: str, options: str = "") -> str:
    quoted = shlex.join(names)
    if any(name.startswith("-") for name in names):
        return " ".join(filter(None, ("chordal", verb, options, "--", quoted)))
    return " ".join(filter(None, ("chordal", verb, quoted, options)))


def output_options(ports: Iterable[Port]) -> str:
    needed = (port for port in ports if port.required and port.default is None)
    return " ".join(f"--output {shlex.quote(port.name)}=..." for port in needed)


def follow_or_cancel(run_id: str) -> str:
    return f"Follow it with `{command('wait', run_id)}`, or stop it with `{command('cancel', run_id)}`."
