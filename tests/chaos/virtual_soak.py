"""The rich workflows and checks of the soak, on a virtual fleet. A seed always gives the same story.

While a step waits for the bank, other slots work, the operator acts, and the step's own slot may freeze.
"""

import argparse
import itertools
import logging
import random
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import redis

from chaos import rich_steps
from chaos.families import Family
from chaos.report import conclude, print_figures
from chordal.testing.virtual import VirtualFleet
from chordal.testing.virtual_slot import VirtualSlot
from chordal_shared.ledger.connection import Connection
from chordal_shared.settings import Settings
from chordal_shared.steps.definition import Step
from chordal_shared.steps.registry import Registry
from support.bank import Bank
from support.servers import RedisServer

REGISTRY = Registry([value for value in vars(rich_steps).values() if isinstance(value, Step)])
MOST_MOVES = 6000
MOST_SLOTS = 4


class Story:
    def __init__(self, link, seed, folder):
        link.call("FLUSHDB")
        random.seed(seed)  # For the model's answers, and the jitter of retries.
        places = {name: str(folder / f"{name}{seed}") for name in ("store", "witness")}
        self.fleet = VirtualFleet(Settings(url="redis://virtual", lease=2.0, **places), link)
        self.bank = Bank()
        self.bank.server_close()  # Its books are all that is used.
        self.family = Family(self.fleet.client, self.bank, seed, folder)
        self.faults = Counter()
        self._dice, self._serial = random.Random(seed), itertools.count()
        self._on_the_way, self._at_work, self._is_doomed = [], 0, False
        self._storminess, self._error = self._dice.choice([0.5, 1, 2, 4]), None

    def play(self):
        with patch.object(rich_steps, "send", self._send):
            for _ in range(MOST_MOVES):
                if not self.family.is_done:
                    self._move()
                if self._error:
                    raise self._error
        self._pass(rich_steps.SETTLE)
        figures, wrongs = self.family.audit()
        wrongs += [f"{e.run} {e.operation} is {e.status}" for e in self.fleet.client.effects()]
        return figures + self.faults, wrongs

    def _move(self, longest_idle=1.0):
        fleet = self.fleet
        self._pass(0.01)
        if not self.family.is_done and (not fleet.messages or self._dice.random() < 0.5):
            self.family.tend()
        if fleet.messages and self._at_work < MOST_SLOTS:
            self._work()
        elif wait := fleet.sweeper.fire_timers():
            self._pass(min(wait + 0.001, longest_idle))

    def _pass(self, seconds):
        self.fleet.now += seconds
        for due, request in list(self._on_the_way):
            if due <= self.fleet.now:
                self._on_the_way.remove((due, request))
                self.bank.pay(request)

    def _work(self):
        fleet, dice = self.fleet, self._dice
        slot = VirtualSlot(fleet.engine(f"virtual:{next(self._serial)}"), REGISTRY)
        fleet.messages.rotate(-dice.randrange(len(fleet.messages)))
        slot.executor.message_received(fleet.messages.popleft())
        self._at_work += 1
        if self._befalls("kills", 0.06):
            self._kill(slot)
        else:
            slot.work()
        self._at_work -= 1

    def _kill(self, slot):
        """At a random line of its step, or just before the commit."""
        lines, self._is_doomed = itertools.count(), True
        last = self._dice.randint(0, self._dice.choice([25, 120]))
        if slot.claim():
            slot.perform(dies_when=lambda: next(lines) >= last)
        self._is_doomed = False
        self.fleet.bury(slot.name)

    def _befalls(self, fault, chance):
        befalls = self._dice.random() < chance * (0.3 if self.family.is_calm else self._storminess)
        self.faults[fault] += befalls
        return befalls

    def _send(self, request):
        self._let_others_move()
        request = {**request, "patient": True, "sent": 0}
        self.bank.requests[request["run"]].append(request)
        is_payment = request["what"] == "pay"
        if is_payment and self._befalls("lost requests", 0.015):
            return None
        if is_payment and self._befalls("late requests", 0.03):
            self._on_the_way.append((self.fleet.now + self._dice.uniform(0, rich_steps.SETTLE), request))
            return None
        answer = getattr(self.bank, request["what"])(request)
        self._let_others_move()
        return None if is_payment and self._befalls("lost replies", 0.02) else answer

    def _let_others_move(self):
        if self._is_doomed:
            return
        try:
            if self._befalls("freezes", 0.01):
                self._pass(self.fleet.settings.lease + 1)
                self.fleet.sweeper.recover_leases(trust_silence=True)
                for _ in range(self._dice.randint(1, 15)):
                    self._move()
            elif self._dice.random() < 0.3:
                self._move(longest_idle=0.05)
        except Exception as error:
            self._error = error  # The step that it passed through would take it for its own.


def explore(seeds, folder):
    """Returns the figures, and what was wrong."""
    figures, wrongs = Counter(), []
    with RedisServer(appendonly="no") as server:
        link = Connection(
            redis.ConnectionPool.from_url(server.url, protocol=2, decode_responses=True), "", patience=5
        )
        for seed in seeds:
            try:
                counted, wrong = Story(link, seed, Path(folder)).play()
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise
            figures += counted
            wrongs += wrong
        link.close()
    return figures, wrongs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed; family7 has the seed 7")
    parser.add_argument(
        "--keep", metavar="FOLDER", help="a new folder in which to keep documents and bundles"
    )
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that Redis is stopped too.
    with tempfile.TemporaryDirectory(prefix="chordal-soak-") as folder:
        figures, wrongs = explore(range(options.first, options.first + options.count), options.keep or folder)
    print_figures(figures)
    return conclude(wrongs)


if __name__ == "__main__":
    sys.exit(main())
