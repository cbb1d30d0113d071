"""The periodic task that seals finished runs. A few may wait for a busy fleet, but a pack's worth never do.

As a program, it seals the one run named on its standard input, with the niceness given as its argument.
"""

import logging
import os
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress

from chordal.engine.dispatch.publisher import CeleryPublisher
from chordal.engine.engine import Engine
from chordal.evidence.packing import FEWEST_IN_A_PACK, LARGE_PLAN_BYTES, MOST_IN_A_PACK, pack_runs
from chordal.evidence.sealing import seal
from chordal.history.unreadable import passing_over
from chordal_shared.errors import ChordalError, Unavailable
from chordal_shared.ledger import ended, fleet
from chordal_shared.ledger.durability import read_info
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import RunGone
from chordal_shared.settings import load_settings

log = logging.getLogger("chordal.sealer")

_LOOK_EVERY = 1.0
_MOST_FAILURES = 20
_BUSY_WRITES_A_SECOND = 20
_USUAL_AGE, _AGE_UNDER_LOAD = 3.0, 0.5
_HEAVY_LOAD_RUNS = 500
_LONG_LAG = 60.0
_SHORT_OF_MEMORY = 0.5
_LARGE_RUN_FIELDS = 2000
_NICENESS = 10


def try_to_seal(engine: Engine, run_id: str) -> bool:
    """Seals the run if it can. Trouble is left for a later pass, and is not the run's failure."""
    with suppress(Unavailable), passing_over(run_id):
        return seal(engine, run_id)
    return False


class Sealer:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._ledger = engine, engine.ledger
        self._settings = engine.ledger.settings
        self._writes, self._counted_at = 0, time.monotonic()
        self._loaded_until = 0.0

    def seal_due(self) -> float:
        """Makes one pass, and returns the seconds until the next."""
        busy, waiting = self._fleet_is_busy(), ended.backlog(self._ledger)
        if not waiting.runs or self._engine.store.open() is None:
            return _LOOK_EVERY
        short = self._memory_is_short()
        is_urgent = short or waiting.seconds >= _LONG_LAG
        if busy and not is_urgent and waiting.runs < FEWEST_IN_A_PACK:
            return _LOOK_EVERY
        taken = ended.take(self._ledger, 0.0 if short else self._age(waiting.runs), MOST_IN_A_PACK)
        try:
            rest = deque(pack_runs(self._engine, taken))
        except Unavailable as error:
            log.warning("%s runs stay in Redis until they can be sealed: %s", len(taken), error)
            return _LOOK_EVERY
        has_failed = not self._seal_singly(rest, is_urgent)
        if rest:
            ended.put_back(self._ledger, rest)
        return 0.0 if (rest or len(taken) == MOST_IN_A_PACK) and not has_failed else _LOOK_EVERY

    def _age(self, waiting: int) -> float:
        """How long a run stays once it has ended. Under a heavy load, each second of that is megabytes."""
        if self._settings.seal_after is not None:
            return self._settings.seal_after
        now = time.monotonic()
        if waiting >= _HEAVY_LOAD_RUNS:
            self._loaded_until = now + _USUAL_AGE
        return _AGE_UNDER_LOAD if now < self._loaded_until else _USUAL_AGE

    def _seal_singly(self, waiting: deque[str], is_urgent: bool) -> bool:
        """Takes runs from `waiting` for a part of the lease that they are held for. False if one failed."""
        deadline, failures = time.monotonic() + self._settings.lease / 3, 0
        while waiting and time.monotonic() < deadline and failures < _MOST_FAILURES:
            run_id = waiting.popleft()
            try:
                with passing_over(run_id, lambda problem: log.error("%s; it stays in Redis", problem)):
                    if self._is_large(run_id):
                        self._seal_apart(run_id, is_urgent)
                    else:
                        seal(self._engine, run_id)
            except Unavailable as error:
                if not failures:
                    log.warning("run %r stays in Redis until it can be sealed: %s", run_id, error)
                failures += 1
        return not failures

    def _fleet_is_busy(self) -> bool:
        """Whether it has made many writes since the last pass. Sealing does not count as one."""
        before, since = self._writes, self._counted_at
        self._writes = fleet.writes(self._ledger)
        self._counted_at = time.monotonic()
        return self._writes - before > _BUSY_WRITES_A_SECOND * max(self._counted_at - since, 0.2)

    def _memory_is_short(self) -> bool:
        info = read_info(self._ledger.connection, "memory")
        return 0 < _SHORT_OF_MEMORY * int(info.get("maxmemory", 0)) < int(info.get("used_memory", 0))

    def _is_large(self, run_id: str) -> bool:
        try:
            fields, size = ended.sizes(self._ledger, run_id, self._engine.new_snapshot(run_id).head.plan)
        except RunGone:
            return False
        return fields > _LARGE_RUN_FIELDS or size > LARGE_PLAN_BYTES

    def _seal_apart(self, run_id: str, is_urgent: bool) -> None:
        """Seals in a process of its own, which holds up no lease, and yields to steps unless urgent."""
        command = [sys.executable, "-P", "-m", __name__, str(0 if is_urgent else _NICENESS)]
        environment = self._settings.to_environment()
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | environment) as child:
            assert child.stdin is not None
            child.stdin.write(run_id.encode() + b"\n")
            child.stdin.flush()
            while child.poll() is None:
                ended.renew(self._ledger, run_id)
                with suppress(subprocess.TimeoutExpired):
                    child.wait(self._settings.lease / 3)
        if child.returncode:
            raise Unavailable(f"its sealer exited with status {child.returncode}", code="CH-5003")


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    run_id = sys.stdin.buffer.readline().decode().removesuffix("\n")
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.nice(int(sys.argv[1]))
    settings = load_settings()
    try:
        seal(Engine(Ledger.open(settings), CeleryPublisher(settings), "sealer"), run_id)
    except ChordalError as error:
        sys.exit(f"run {run_id!r} could not be sealed: {error}")


if __name__ == "__main__":
    main()
