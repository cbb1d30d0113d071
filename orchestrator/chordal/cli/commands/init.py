"""The command that starts a project, from the files in `cli/starter/`."""

import os
import shlex
from importlib import resources
from pathlib import Path

import click

from chordal.cli.options import offline_command
from chordal.cli.output import show
from chordal_shared.errors import Refused

_NEEDED = ("flows.py", "test_flows.py")
_RUN = "chordal run flows.py:greetings --input name=Ada"


@offline_command
@click.argument("folder", default=".", type=click.Path(file_okay=False, path_type=Path))
def init(folder: Path) -> None:
    """Write a small working project into FOLDER. No file is overwritten."""
    if taken := [name for name in _NEEDED if os.path.lexists(folder / name)]:
        raise Refused(f"{folder / taken[0]} exists, so nothing was written; name an empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    names = [name for name in (*_NEEDED, "chordal.toml") if not os.path.lexists(folder / name)]
    starter = resources.files("chordal.cli") / "starter"
    for name in names:
        (folder / name).write_bytes((starter / f"{name}.txt").read_bytes())
    enter = "" if folder == Path() else f"  cd {shlex.quote(str(folder))}\n"
    text = f"Wrote {', '.join(names)}. Next:\n\n{enter}  {_RUN}"
    show({"folder": str(folder), "files": names, "run": _RUN}, text)
