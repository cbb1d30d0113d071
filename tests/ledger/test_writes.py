"""The ledger's one script, on a real server and on the stand-in that simulations use."""

import fakeredis
import pytest
import redis

from chordal_shared.errors import Unavailable
from chordal_shared.ledger import offers, runs, timers
from chordal_shared.ledger.connection import Connection
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import DeferredTaskGone, Restored, Stale
from chordal_shared.model.deferred import DeferredEntry, EvaluateJoin
from chordal_shared.model.offers import Offer, QueueLane
from chordal_shared.settings import Settings
from support.servers import RedisServer

LINE = QueueLane("default", 1)
JOIN = EvaluateJoin("join").text("r")


@pytest.fixture(params=["real", "fake"])
def ledger(request):
    if request.param == "fake":
        pool = fakeredis.FakeRedis(
            server=fakeredis.FakeServer(), decode_responses=True, protocol=2
        ).connection_pool
        yield Ledger(Connection(pool, "fake", 0), Settings())
    else:
        with RedisServer() as server:
            yield Ledger.open(Settings(url=server.url))


def apply(ledger, build):
    build(write := ledger.write())
    return ledger.apply(write)


def test_nothing_is_written_when_something_read_has_changed(ledger):
    ledger.connection.call("HSET", "h", "seen", "new")
    write = ledger.write()
    write.set_fields("h", {"other": "1"})
    write.require_same("h", {"absent": "", "seen": "old"})
    with pytest.raises(Stale):
        ledger.apply(write)
    assert ledger.connection.call("HGET", "h", "other") is None


def test_a_write_repeated_after_a_lost_reply_takes_effect_once_and_gets_the_same_answer(ledger, monkeypatch):
    once = ledger.connection.run
    monkeypatch.setattr(ledger.connection, "run", lambda *args, after: (once(*args), once(*args))[1])
    reply = apply(ledger, lambda write: runs.count_arrivals(write, "r", "@n", 1, 1, JOIN, None))
    assert reply.counts == [("@n", 1)]
    assert reply.follow_ups == ledger.connection.call("ZRANGE", ledger.keys.timers, 0, -1)


def test_writes_that_share_a_call_stand_or_fall_by_themselves_and_are_not_repeated(ledger, monkeypatch):
    once, calls = ledger.connection.run, []
    ledger.connection.call("SET", "damaged", "text")
    writes = [ledger.write() for _ in range(6)]
    writes[1].require_same("h", {"f": "never so"})
    writes[2].require_same("damaged", {"f": ""})
    writes[3].epoch = 7
    writes[4].command("HSET", "h", "f", "\ud800")
    for write in writes:
        runs.count_arrivals(write, "r", "@n", 1, 0, "", None)
    apply(ledger, lambda write: None)
    monkeypatch.setattr(ledger.connection, "run", lambda *a, after: (calls.append(once(*a)), once(*a))[1])
    first, *refused, last = ledger.apply_many(writes)
    assert [type(error) for error in refused] == [Stale, redis.ResponseError, Restored, UnicodeEncodeError]
    assert (first.counts, last.counts, len(calls)) == ([("@n", 1)], [("@n", 2)], 1)
    assert int(ledger.connection.call("HGET", ledger.keys.fleet, "writes")) == last.writes == first.writes + 1


def test_very_many_writes_are_applied_in_order(ledger):
    writes = [ledger.write() for _ in range(600)]
    for write in writes:
        runs.count_arrivals(write, "r", "@n", 1, 0, "", None)
    assert [reply.counts[0][1] for reply in ledger.apply_many(writes)] == list(range(1, 601))


def test_a_full_redis_takes_only_the_exempt_among_writes_that_share_a_call():
    with RedisServer() as server:
        ledger = Ledger.open(Settings(url=server.url), patience=0)
        writes = [ledger.write() for _ in range(3)]
        for number, write in enumerate(writes):
            write.set_fields("h", {str(number): "1"})
        writes[1].allow_when_full()
        ledger.connection.call("CONFIG", "SET", "maxmemory", 1)
        assert [isinstance(each, Unavailable) for each in ledger.apply_many(writes)] == [True, False, True]
        assert ledger.connection.call("HKEYS", "h") == ["1"]


def test_only_the_arrival_that_reaches_the_threshold_gets_the_follow_up(ledger):
    replies = [
        apply(ledger, lambda write: runs.count_arrivals(write, "r", "@n", 1, 3, JOIN, None)) for _ in range(3)
    ]
    assert [len(reply.follow_ups) for reply in replies] == [0, 0, 1]
    follow_up = DeferredEntry.parse(replies[2].follow_ups[0])
    assert (follow_up.run, follow_up.task.stored()) == ("r", ("judge", ("join",)))
    apply(ledger, lambda write: timers.finish(write, follow_up, "r"))
    with pytest.raises(DeferredTaskGone):
        apply(ledger, lambda write: timers.finish(write, follow_up, "r"))


def test_an_offer_goes_to_one_slot(ledger):
    apply(ledger, lambda write: offers.add(write, Offer("o", "r", LINE, [("a", 0)])))
    takes = [lambda write, s=slot: offers.take(write, s, offers.Room(), [LINE], "o", False) for slot in "ab"]
    taken = [apply(ledger, take).taken for take in takes]
    assert [bool(offer) for offer in taken] == [True, False]
    assert list(ledger.connection.call("SMEMBERS", ledger.keys.load("default"))) == ["o"]


def test_many_pooled_offers_need_only_a_few_messages(ledger):
    def offer(write, number):
        offers.add(write, Offer(f"o{number}", "r", LINE, [("a", 0)], pooled=True))
        offers.wake(write, LINE)

    assert sum(len(apply(ledger, lambda write, n=n: offer(write, n)).wakes) for n in range(50)) == 4


def test_text_and_large_numbers_pass_through_unchanged(ledger):
    fields = {f"f{i}": '{"n":123456789012345678901234567890,"t":"\\u0000 ✓ 𝄞 \\"/"}' for i in range(9000)}
    apply(ledger, lambda write: write.set_fields("h", fields))
    apply(ledger, lambda write: write.require_same("h", fields))
    assert ledger.fields("h", list(fields)) == list(fields.values())


def test_a_ledger_that_has_gone_back_in_time_is_noticed(ledger):
    for _ in range(3):
        apply(ledger, lambda write: write.set_fields("h", {"f": "1"}))
    ledger.connection.call("HSET", ledger.keys.fleet, "writes", 1)
    with pytest.raises(Restored):
        apply(ledger, lambda write: write.set_fields("h", {"f": "2"}))
    assert (ledger.epoch, ledger.connection.call("HGET", "h", "f")) == (1, "1")


def test_an_unknown_format_is_refused(ledger):
    ledger.connection.call("HSET", ledger.keys.fleet, "format", "99")
    with pytest.raises(Unavailable, match="ledger format 99"):
        Ledger(ledger.connection, ledger.settings)
