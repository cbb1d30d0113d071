"""Which local workers are still there."""

import os
import re
import socket
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chordal_shared.ledger.ledger import Ledger
    from chordal_shared.ledger.workers import WorkerInfo


def surviving_workers(ledger: "Ledger") -> list["WorkerInfo"]:
    """The live workers. In local mode, one of this host that has ended is withdrawn at once."""
    from chordal_shared.ledger.workers import live_workers, withdraw

    workers = live_workers(ledger)
    here = [
        worker for worker in workers if ledger.settings.local and worker.name.startswith(host_name() + ":")
    ]
    ended = [worker.name for worker in here if session_of(worker) is None]
    withdraw(ledger, *ended)
    return [worker for worker in workers if worker.name not in ended]


def host_name() -> str:
    """As it begins a worker's name."""
    return re.sub(r"[^\w.-]", "-", socket.gethostname())[:100]


def session_of(worker: "WorkerInfo") -> int | None:
    with suppress(OSError):
        return os.getsid(int(worker.name.partition(":")[2].partition("-")[0]))
    return None
