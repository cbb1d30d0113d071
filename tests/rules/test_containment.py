"""Random workflows in which one deferred task or claim raises, while slots interleave their writes."""

import os
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest

from chordal import Refused
from chordal.rules import runner
from chordal.rules.attempts import claims
from chordal.rules.operations.halts import own_halt
from chordal.testing.virtual import connect_to_memory
from chordal_shared.settings import Settings
from support.interleaving import Crowd
from support.random_graphs import answer, draw, everything


class PatientCrowd(Crowd):
    def _skip_to_next_timer(self):
        """A run that could not unwind may leave timers, which must then change nothing."""
        first = self.link.call("ZRANGE", self.sweeper.ledger.keys.timers, 0, 0, "WITHSCORES")
        if first:
            self.now = max(self.now, float(first[1]) / 1000 + 0.001)
        return bool(first)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_GRAPHS", 24))))
def test_the_run_ends_once_and_no_effect_is_repeated_or_left_open(seed, tmp_path, monkeypatch):
    drawn, parts = draw(seed, tmp_path, hasty=True, races=True), []

    def breakable(name, rule, tx, *args):
        part = name, args[:1]
        if part not in parts:
            parts.append(part)
        if parts.index(part) == seed % 11 + 1 and (seed % 2 or not own_halt(tx, "")):
            raise RuntimeError("broken")
        return rule(tx, *args)

    for name in runner.RULES.keys() - {"abandon"}:
        monkeypatch.setitem(runner.RULES, name, partial(breakable, name, runner.RULES[name]))
    monkeypatch.setattr(claims, "claim", partial(breakable, "claim", claims.claim))
    crowd = PatientCrowd(
        seed, connect_to_memory(), Settings(url="redis://unused", lease=2.0), partial(answer, seed, 0.1)
    )
    run = crowd.client.submit(drawn.path, {"v": 1} if b'type="source"' in drawn.path.read_bytes() else {})
    if any(b'event="go"' in each.path.read_bytes() for each in everything(drawn)):
        with suppress(Refused):
            run.signal("go")
    crowd.play(run)
    summary = run.summary()
    assert [event.get("event") for event in run.trace()].count("ended") == 1
    assert (summary.progress.running, summary.progress.held, crowd.client.inbox()) == (0, 0, [])
    assert set(Counter(call.operation for call in crowd.calls if not call.node.idempotent).values()) <= {1}
