"""An operator who steers a family of runs at random, and the check of all they said against the bank."""

import random
from collections import Counter
from contextlib import suppress

from chaos.rich_steps import CALM, flatten
from chaos.rich_workflows import ITEMS, RichWorkflow, unpaid
from chordal import NotFound, Refused

ENDED = ("succeeded", "failed", "compensated", "cancelled")
STEERING = (
    *([],) * 3,
    ["pause", "resume"],
    ["cancel"],
    ["compensate"],
    ["compensate"],
    ["pause", "cancel"],
    ["pause", "compensate"],
)
EXERCISED = (
    *("payments", "refunds", "pause", "cancel", "compensate", "resume", "fork"),
    *("said succeeded", "said compensated", "said complete", "said safe to run again"),
)
"""The figures without which the checks would prove nothing."""
MOST_RUNS = 16
CONFLICT, NOTHING_TO_RERUN = "CH-1042", "CH-1043"
OWN_FAULTS = ("CH-4165", "CH-4166")
"""The codes by which Chordal says that it could not read its data, or that one of its rules raised."""


class Family:
    """A few runs meet declines and are steered. Then it is carried on until everything has been paid.

    `tend` may be called again after `Unavailable`.
    """

    def __init__(self, client, bank, seed, folder):
        self.name, self.is_done, self.wrongs, self.figures = f"family{seed}", False, [], Counter()
        self.workflow = RichWorkflow(seed, folder / self.name)
        self.endings = []
        """The status of each run that has ended."""
        self._client, self._bank, self._dice = client, bank, random.Random(self.name)
        self._stormy_runs = self._dice.randint(1, 4)
        self._run, self._next = None, self._plan_next()

    def tend(self):
        if self._run is None:
            self._start(*self._next)
        elif self._run.summary().outcome in ENDED:
            self._take_note()
        else:
            self._steer()
            self._settle_held_effects()

    def _plan_next(self):
        """Chooses how the next run is steered, and returns the arguments of `_start`."""
        dice, number = self._dice, len(self.endings)
        self.is_calm = is_calm = number >= self._stormy_runs
        run_id, items = (
            f"{self.name}.{number}" + CALM * is_calm,
            ITEMS[: 3 if is_calm else dice.randint(1, 3)],
        )
        self._rerun = [node for node in self.workflow.rerunnable if not is_calm and dice.random() < 0.1]
        self._steering = [] if is_calm else list(dice.choice(STEERING))
        self._steer_after = dice.choice([0, 1, dice.randint(2, 3 * len(self.workflow.accounts(items)) + 2)])
        if not number:
            return "submit", None, run_id, items
        last = self.endings[-1]
        may_resume = last["outcome"] != "succeeded" and (last["items"] == items or not is_calm)
        if may_resume and dice.random() < 0.6:
            return "resume", last["run"], run_id, last["items"]
        return "fork", dice.choice(self.endings)["run"], run_id, items

    def _start(self, how, earlier, run_id, items):
        client, inputs = self._client, {"account": self.name, "items": list(items)}
        try:
            if how == "submit":
                self._run = client.submit(self.workflow.path, inputs, run_id)
            elif how == "resume":
                self._run = client.run(earlier).resume(run_id=run_id, rerun=self._rerun)
            else:
                self._run = client.run(earlier).fork(None, inputs, run_id=run_id, rerun=self._rerun)
        except Refused as refusal:
            if refusal.code == NOTHING_TO_RERUN and self._rerun:
                self._rerun = []
            elif refusal.code == CONFLICT and how == "fork" and items != ITEMS:
                self._next = how, earlier, run_id, ITEMS  # It would have dropped an item that was paid.
            else:
                raise
        else:
            self._items = items
            self.figures[how] += 1

    def _steer(self):
        """Goes by the bank's requests and not by the clock, so that it meets a run at any stage."""
        run = self._run
        if not self._steering or len(self._bank.requests[run.id]) < self._steer_after:
            return
        if self._dice.random() < 0.5:
            return
        with suppress(Refused):  # It has ended, or is being undone.
            match action := self._steering[0]:
                case "pause":
                    run.pause()
                case "resume":
                    self._unpause()
                case _:
                    run.cancel(compensate=action == "compensate")
            self.figures[action.replace("resume", "unpause")] += 1
        del self._steering[0]

    def _unpause(self):
        """`run.resume()` would start a new run if this one had just ended."""
        self._client.select(self._run.id).resume()

    def _settle_held_effects(self):
        if not self._steering and self._run.summary().outcome == "paused":
            self._unpause()
        if not self._run.summary().progress.held:
            return
        for effect in self._client.effects(self._run.id):
            if effect.held and not effect.senders and effect.status != "conflict":
                receipt = self._look_up(effect.key)
                answer = ("committed", {"receipts": [receipt]}) if receipt else ("absent", None)
                with suppress(Refused, NotFound):  # Its probe has got there first.
                    self._run.resolve(effect.operation, *answer, reason="the books", attempt=effect.attempt)
                    self.figures["resolve"] += 1

    def _look_up(self, key):
        """The receipt, unless it has been refunded. It bars what is on its way, so that this stays true."""
        runs = [*(status["run"] for status in self.endings), self._run.id]
        sent = [request for run in runs for request in self._bank.requests[run] if request["key"] == key]
        fence = max((request["fence"] for request in sent), default=0)
        receipt = self._bank.find({"run": self._run.id, "key": key, "fence": fence, "bar": True}).get(
            "receipt"
        )
        return None if any(receipt in entry.get("refunds", ()) for entry in self._bank.payments) else receipt

    def _take_note(self):
        if self._dice.random() < 0.5:
            self._run.verify()  # Seals it, so that the next run inherits from a bundle.
        status = {**self._run.status().to_json(), "items": self._items}
        self.endings.append(status)
        self._run = None
        receipts = flatten(status["outputs"].get("receipts"))
        paid = [account_of(entry) for entry in self._bank.payments if entry["receipt"] in receipts]
        is_whole = not unpaid(self.workflow.accounts(ITEMS), paid)
        if status["run"].endswith(CALM) and status["outcome"] == "succeeded" and is_whole:
            self.is_done = True
        elif len(self.endings) == MOST_RUNS:
            self.is_done = True
            self.wrongs.append(f"{status['run']} still has not paid everything: {status['errors'][:2]}")
        else:
            self._next = self._plan_next()

    def audit(self):
        """Call it once no request can still land. Returns the figures, and what was wrong."""
        if not self.is_done:
            self.wrongs.append(f"{self.name} is stuck: {self._run and self._run.status()}")
        books = Books(self.workflow.accounts(ITEMS))
        for status in self.endings:
            run_id = status["run"]
            for entry in self._bank.payments:
                if entry["run"] == run_id:
                    books.enter(entry)
            books.check(status, self.workflow.accounts(status["items"]))
            books.wrongs += [
                f"{run_id} does not verify: {p}" for p in self._client.run(run_id).verify().problems
            ]
        return self.figures + books.figures, self.wrongs + books.wrongs


def account_of(entry):
    """Without its first part, which names the family."""
    return entry["account"].partition("/")[2]


class Books:
    """One family's payments and refunds. They are entered run by run, each with all that it ever sent."""

    def __init__(self, covered):
        self.wrongs, self.figures = [], Counter()
        self._covered = covered
        self._standing, self._keys = {}, set()

    def enter(self, entry):
        who = f"{entry['run']} {entry['operation']}"
        if entry["key"] in self._keys:
            self.wrongs.append(f"{who} was booked under a key that had been used")
        self._keys.add(entry["key"])
        if "account" in entry:
            account = account_of(entry)
            if account in self._standing.values():
                self.wrongs.append(f"{who} paid {account} twice")
            self._standing[entry["receipt"]] = account
            self.figures["payments"] += 1
        for receipt in entry.get("refunds", ()):
            if self._standing.pop(receipt, None) is None:
                self.wrongs.append(f"{who} refunded {receipt} twice")
            self.figures["refunds"] += 1

    def check(self, status, accounts):
        """Checks what a run said at its end. `accounts` are those that it was to pay."""
        standing = sorted(self._standing.values())
        covered = [account for account in standing if self._covered[account]]
        cancellation = status.get("cancellation") or {"cleanup": {"outcome": None}, "safe_to_rerun": False}
        claims = {
            "compensated": (status["outcome"] == "compensated", covered),
            "complete": (cancellation["cleanup"]["outcome"] == "complete", covered),
            "safe to run again": (cancellation["safe_to_rerun"], standing),
        }
        for claim, (is_made, against) in claims.items():
            self.figures[f"said {claim}"] += is_made
            if is_made and against:
                self.wrongs.append(f"{status['run']} said {claim}, but {', '.join(against)} stayed paid")
        if status["outcome"] == "succeeded":
            self._check_success(status, accounts)
        elif not status["errors"] and not status.get("cancellation"):
            self.wrongs.append(f"{status['run']} is {status['outcome']}, and does not say why")
        self.wrongs += [
            f"{status['run']}: {e['message']}" for e in status["errors"] if e["code"] in OWN_FAULTS
        ]

    def _check_success(self, status, accounts):
        self.figures["said succeeded"] += 1
        receipts = flatten(status["outputs"]["receipts"])
        if void := [receipt for receipt in receipts if receipt not in self._standing]:
            self.wrongs.append(f"{status['run']} succeeded with refunded or unknown receipts: {void}")
        elif not status["errors"] and (left := unpaid(accounts, [self._standing[r] for r in receipts])):
            self.wrongs.append(f"{status['run']} succeeded with no error, and no receipt for {left}")
