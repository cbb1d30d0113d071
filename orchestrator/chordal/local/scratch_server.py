"""A Redis that lives only to read a snapshot."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from chordal.local.installation import find_server
from chordal.local.processes import last_lines
from chordal_shared.errors import Refused, Unavailable
from chordal_shared.ledger.connection import Connection
from chordal_shared.ledger.snapshots import SNAPSHOT_FAILED, connect_to_scratch


@contextmanager
def serving(snapshot: BinaryIO, database: int) -> Iterator[Connection]:
    """Loads the RDB file into a private server, and connects to it."""
    program = find_server("a restore")
    with tempfile.TemporaryDirectory(prefix="chordal-") as name:
        folder = Path(name)
        with (folder / "dump.rdb").open("wb") as copy:
            shutil.copyfileobj(snapshot, copy)
        options = ["--port", "0", "--unixsocket", "socket", "--save", "", "--logfile", "log"]
        with subprocess.Popen([program, *options, "--databases", "1024"], cwd=folder) as server:
            try:
                yield _connect(server, folder, database, program)
            finally:
                server.kill()


def _connect(server: subprocess.Popen[bytes], folder: Path, database: int, program: str) -> Connection:
    while server.poll() is None:
        with suppress(Unavailable):
            return connect_to_scratch(str(folder / "socket"), database)
        time.sleep(0.02)
    raise Refused(
        f"{program} cannot load the backup. Either the file is damaged, or a newer Redis wrote it and you "
        f"need that version on PATH. Its log ends:\n{last_lines(folder / 'log')}",
        code=SNAPSHOT_FAILED,
    )
