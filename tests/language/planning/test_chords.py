"""`plan` shows only chords that the engine forms."""

import random

import pytest

from chordal.engine.durations import StepDurations
from chordal.language.planning.chords import planned_chords
from chordal.language.planning.planner import plan_document
from chordal.testing.simulation import Ok
from chordal_shared.ledger import offers as stored_offers
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.settings import Settings
from support.documents import document, edge, node, tag
from support.interleaving import Crowd
from support.servers import RedisServer
from support.simulated import flat, repeat


def steps(names):
    return [node(name, impl="slow") for name in names.split()]


def into(target, sources):
    return [edge(source, target, "control") for source in sources.split()]


@pytest.fixture
def chords(monkeypatch):
    """The plan's chords and the engine's, as the body and the size of the header."""
    offers, offer = [], stored_offers.add
    monkeypatch.setattr(StepDurations, "seconds", lambda *_: 1.0)
    monkeypatch.setattr(stored_offers, "add", lambda write, made: offers.append(made) or offer(write, made))

    def both(*parts):
        source = document(*flat(parts))
        offers.clear()
        crowd = Crowd(0, connection, Settings(url="redis://unused"), lambda *_: Ok({}), slots=1)
        crowd.play(crowd.client.submit(source))
        shown = planned_chords(plan_document(source).plan.graphs[0])
        formed = {(each.chord.join, each.chord.size) for each in offers if each.chord}
        return {(chord.body, len(chord.header)) for chord in shown}, formed

    with RedisServer(appendonly="no") as server:
        connection = Ledger.open(Settings(url=server.url, durability="relaxed")).connection
        yield both


def test_a_fan_is_a_chord_unless_its_join_waits_for_a_longer_branch(chords):
    fan = [steps("a b join"), into("join", "a b")]
    assert chords(fan) == ({("join", 2)}, {("join", 2)})
    assert chords(fan, steps("c d"), into("d", "c"), into("join", "d")) == (set(), set())
    assert chords(fan, steps("z"), [into(name, "z") for name in ("a", "b", "join")])[0] == {("join", 2)}


def test_the_branches_of_a_decision_are_no_chord(chords):
    cases = tag("cases", tag("case", when="${true}", to="a"), tag("otherwise", to="b"))
    assert chords(node("pick", cases, type="decision"), steps("a b join"), into("join", "a b")) == (
        set(),
        set(),
    )


@pytest.mark.parametrize(("count", "is_chord"), [(1, False), (3, True), (4, False)])
def test_a_loop_is_a_chord_only_if_all_its_items_start_at_once(chords, count, is_chord):
    shown, formed = chords(steps("body"), repeat("loop", "body", kind="times", count=count, maxConcurrency=3))
    assert (bool(shown), ("loop", count) in formed) == (is_chord, is_chord)


def test_every_chord_shown_for_a_random_graph_is_formed(chords):
    total = 0
    for seed in range(80):
        rng, parts, names = random.Random(seed), [], []
        for layer in range(3):
            earlier, usual = list(names), names[-rng.randint(1, 3) :]
            for position in range(rng.randint(2, 4)):
                names.append(name := f"n{layer}{position}")
                sources = usual if rng.random() < 0.7 else [each for each in earlier if rng.random() < 0.4]
                kind = {"type": "parallel"} if rng.random() < 0.15 else {"impl": "slow"}
                parts += [node(name, **kind), into(name, " ".join(sources))]
        shown, formed = chords(parts)
        assert shown <= formed, seed
        total += len(shown)
    assert total > 40
