"""Pushes payments through a moody bank under seeded faults, then checks the bank's own records.

First come long loops of plain payments, and then of async ones, 200 at once in each process. Last come rich
workflows, which an operator steers at random.
The seed fixes the faults and their order. What each one hits depends on the timing of real processes.
"""

import argparse
import itertools
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from chaos import rich_steps
from chaos.families import EXERCISED, Family
from chaos.report import conclude, print_figures
from chaos.saboteur import SLOTS, WORKERS, Saboteur
from chordal import Unavailable
from support.bank import Bank
from support.faults import PayingFleet, payments

STEPS = ("settled", "settled", "fenced", "forward")
PAYMENTS_IN_A_RUN = 500
IN_FLIGHT = 32
IN_A_PROCESS = 200
FAMILIES_AT_ONCE = 10
RICH_PAYMENTS_FOR_A_FAULT = 25
LONGEST_LULL = 90
"""With no fault going on, the seconds without progress after which the soak gives up."""


class MoodyBank(Bank):
    """Past `pace` payments it is slow, so that every fault finds some in flight."""

    settle = rich_steps.SETTLE  # Longer than a probe waits for a slot, so that a request can land after one.

    def __init__(self, seed, moody):
        super().__init__()
        self.pace, self.dawdling = 0, set()
        self.on_start = lambda request: None
        self._dice, self._moody = random.Random(seed), moody

    def start(self, request):
        self.on_start(request)
        self._dawdle()
        return {}

    def pay(self, request):
        mood = self._dice.random() / self._moody
        if mood < 1 / 3:
            return None
        if mood < 2 / 3:
            threading.Timer(self._dice.uniform(0.3, 1) * self.settle, super().pay, [request]).start()
            return None
        answer = super().pay(request)
        self._dawdle()
        return None if mood < 1 else answer

    def _dawdle(self):
        if len(self.payments) >= self.pace:
            self.dawdling.add(threading.get_ident())
            time.sleep(self._dice.uniform(0, 0.4))
            self.dawdling.discard(threading.get_ident())

    def is_busy(self):
        return len(self.payments) >= self.pace and len(self.dawdling) >= 2


def soak(folder, count, faults, seed, say=print, overlapping=False):
    """Returns the figures, and what was wrong."""
    bank = MoodyBank(seed, moody=max(0.015, 20 / count))
    settings = {"store": str(Path(folder) / "store"), "lease": 1.0, "async_slots": IN_A_PROCESS}
    with PayingFleet(folder, bank, **settings) as fleet:
        saboteur = Saboteur(fleet, seed, 1 if overlapping else SLOTS)
        plan = [*saboteur.plan(faults - 1), saboteur.restore_backup]  # Last, as it revives every run.
        return pay_under_faults(fleet, saboteur, count, plan, say, overlapping)


def pay_under_faults(fleet, saboteur, count, plan, say, overlapping=False):
    """Spreads the faults of the plan over that many payments. Returns the figures, and what was wrong."""
    bank, sizes = fleet.bank, submit(fleet, count, overlapping)
    for number, fault in enumerate(plan, 1):
        bank.pace = count * number / (len(plan) + 1) * 0.9
        if not wait_for_progress(fleet, bank.is_busy):
            break
        say(announcement(number, bank, fault))
        saboteur.strike(fault)
    bank.pace = float("inf")
    saboteur.attest()
    wait_for_progress(fleet, lambda: all(run.summary().result for run in sizes))
    time.sleep(bank.settle)
    figures, wrongs = audit(fleet, sizes)
    figures["faults"] = saboteur.struck
    figures["in flight in one process"] = max(payment.get("in_flight", 1) for payment in bank.payments)
    verdicts = saboteur.verdicts_before_restore or saboteur.verdicts()
    return {**figures, **verdicts}, wrongs


def soak_rich_workflows(folder, faults, seed, say=print):
    """Returns the figures, and what was wrong. No backup is restored, as that would forget resumed runs."""
    bank, families, enough = MoodyBank(seed, moody=0.04), [], threading.Event()
    fleet = PayingFleet(folder, bank, store=str(Path(folder) / "store"), lease=1.0)
    fleet.steps = [rich_steps.__file__]
    with ThreadPoolExecutor(1) as threads, fleet:
        saboteur, leaving = Saboteur(fleet, seed), threading.Event()
        operator = threads.submit(operate, fleet, seed, families, enough, leaving)
        try:
            for number, fault in enumerate(saboteur.plan(faults), 1):
                bank.pace = len(bank.payments) + RICH_PAYMENTS_FOR_A_FAULT
                if not wait_for_progress(fleet, lambda: bank.is_busy() or operator.done()) or operator.done():
                    break
                say(announcement(number, bank, fault))
                saboteur.strike(fault)
            bank.pace = float("inf")
            enough.set()
            saboteur.attest()
            wait_for_progress(fleet, operator.done)
        finally:
            leaving.set()
        operator.result()
        time.sleep(bank.settle)
        figures, wrongs = Counter(faults=saboteur.struck), unsettled(fleet)
        for counted, wrong in map(Family.audit, families):
            figures += counted
            wrongs += wrong
        return figures, wrongs


def operate(fleet, seed, families, enough, leaving):
    """Adds families until there are `enough`, and tends them until all are done."""
    going = []
    while not leaving.wait(0.05) and (going or not enough.is_set()):
        going = [family for family in going if not family.is_done]
        while len(going) < FAMILIES_AT_ONCE and not enough.is_set():
            going.append(Family(fleet.client, fleet.bank, seed * 100_000 + len(families), fleet.folder))
            families.append(going[-1])
        for family in going:
            with suppress(Unavailable):
                family.tend()


def announcement(number, bank, fault):
    return f"{number:4}  {len(bank.payments):6,} paid  {fault.__name__.replace('_', ' ')}"


def unsettled(fleet):
    return [f"{e.run} {e.operation} is {e.status}: {e.held}" for e in fleet.client.effects()]


def submit(fleet, count, overlapping):
    size = min(PAYMENTS_IN_A_RUN, -(-count // len(STEPS)))
    sizes = [min(size, count - start) for start in range(0, count, size)]
    in_flight, kind = (2 * WORKERS * IN_A_PROCESS, "async ") if overlapping else (IN_FLIGHT, "")
    flows = {step: payments(kind + step, max(in_flight // len(sizes), 2), impatient=True) for step in STEPS}
    return {
        fleet.client.submit(flows[step], {"items": [0] * size}, f"{step}-{number}"): size
        for number, (step, size) in enumerate(zip(itertools.cycle(STEPS), sizes))
    }


def wait_for_progress(fleet, condition):
    paid, since = -1, 0.0
    while not condition():
        if len(fleet.bank.payments) != paid:
            paid, since = len(fleet.bank.payments), time.monotonic()
        if time.monotonic() > since + LONGEST_LULL:
            return False
        time.sleep(0.02)
    return True


def audit(fleet, sizes):
    booked = {}
    for payment in fleet.bank.payments:
        booked.setdefault((payment["run"], payment["operation"].partition(":")[0]), []).append(
            payment["receipt"]
        )
    figures = Counter(dict.fromkeys(("paid once", "reported as not paid", "paid twice"), 0))
    wrongs = [f"{run} {name} was paid twice" for (run, name), receipts in booked.items() if len(receipts) > 1]
    figures["paid twice"] = len(wrongs)
    wrongs += unsettled(fleet)
    for run, size in sizes.items():
        status = run.status()
        if status.outcome != "succeeded":
            wrongs.append(f"{run.id} is {status.outcome}: {status.progress}")
            continue
        failed, reported = set(status.outputs["failed"]), set(status.outputs["receipts"])
        for index in range(size):
            receipts = booked.get((run.id, f"each[{index}]/pay"), [])
            if index in failed and receipts:
                wrongs.append(f"{run.id} each[{index}]/pay was paid, and reported as not paid")
            elif index not in failed and not reported.intersection(receipts):
                wrongs.append(
                    f"{run.id} each[{index}]/pay was reported as paid, with no receipt of the bank's"
                )
            elif len(receipts) < 2:
                figures["paid once" if receipts else "reported as not paid"] += 1
    return figures, wrongs


def too_few(figures, wanted):
    return [f"there were fewer than {n} {what}" for what, n in wanted.items() if figures[what] < n]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--payments", type=int, default=20_000, help="plain ones; 0 leaves them out")
    parser.add_argument("--faults", type=int, default=200, help="during the plain payments")
    parser.add_argument("--async-payments", type=int, default=20_000, help="0 leaves them out")
    parser.add_argument("--async-faults", type=int, default=38, help="during the async payments")
    parser.add_argument(
        "--rich-faults", type=int, default=100, help="during the rich workflows; 0 leaves them out"
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", metavar="FOLDER", help="a new folder in which to keep the logs and data")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the fleet is stopped too.
    wrongs = []
    with tempfile.TemporaryDirectory(prefix="chordal-soak-") as temporary:
        folder = Path(options.keep or temporary).resolve()
        if options.payments:
            figures, wrong = soak(folder / "plain", options.payments, options.faults, options.seed)
            verdicts = dict.fromkeys(("Committed verdicts", "final Absent verdicts"), options.payments // 400)
            wrongs += wrong + too_few(figures, {"faults": options.faults, **verdicts})
            print_figures(figures)
        if options.async_payments:
            size = options.async_payments, options.async_faults
            figures, wrong = soak(folder / "async", *size, options.seed, overlapping=True)
            wanted = {"faults": options.async_faults, "in flight in one process": IN_A_PROCESS}
            wrongs += wrong + too_few(figures, wanted)
            print_figures(figures)
        if options.rich_faults:
            figures, wrong = soak_rich_workflows(folder / "rich", options.rich_faults, options.seed)
            met = dict.fromkeys(EXERCISED, options.rich_faults // 50)
            wrongs += wrong + too_few(figures, {"faults": options.rich_faults, **met})
            print_figures(figures)
    return conclude(wrongs)


if __name__ == "__main__":
    sys.exit(main())
