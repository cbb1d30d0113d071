"""A Redis that lives only to read a snapshot."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from chordal.local.installation import find_servers
from chordal.local.processes import last_lines
from chordal_shared.errors import Refused, Unavailable
from chordal_shared.ledger.connection import Connection
from chordal_shared.ledger.snapshots import SNAPSHOT_FAILED, connect_to_scratch


@contextmanager
def serving(snapshot: BinaryIO, database: int) -> Iterator[Connection]:
    """Loads the RDB file into a private server, and connects to it.

    It tries each program that it finds, since Redis and Valkey cannot read each other's latest files.
    """
    programs = find_servers("a restore")
    with tempfile.TemporaryDirectory(prefix="chordal-") as name:
        folder = Path(name)
        with (folder / "dump.rdb").open("wb") as copy:
            shutil.copyfileobj(snapshot, copy)
        options = ["--port", "0", "--unixsocket", "socket", "--save", "", "--logfile", "log"]
        for program in programs:
            command = [program, *options, "--databases", "1024"]
            with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:
                try:
                    if connection := _connect(server, folder, database):
                        yield connection
                        return
                finally:
                    server.kill()
        raise Refused(
            f"{' or '.join(programs)} cannot load the backup. Either the file is damaged, or a newer server "
            f"wrote it and you need that one on PATH. The log ends:\n{last_lines(folder / 'log')}",
            code=SNAPSHOT_FAILED,
        )


def _connect(server: subprocess.Popen[bytes], folder: Path, database: int) -> Connection | None:
    while server.poll() is None:
        with suppress(Unavailable):
            return connect_to_scratch(str(folder / "socket"), database)
        time.sleep(0.02)
    return None
