"""The order in which offers are taken, on a clock that the test moves."""

import heapq
import itertools
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from chordal.testing.virtual import connect_to_memory
from chordal_shared.ledger import assignments, offers, queues
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.offers import Room
from chordal_shared.model.offers import OVERLAPPING, Chord, Offer, QueueLane
from chordal_shared.model.requests import Request
from chordal_shared.settings import Settings
from support.servers import RedisServer

LANE = QueueLane("default", 1)
CHORD = Chord("c", 2, "join", "judge", "@n", LANE, "label")


class Pool:
    def __init__(self, connection):
        self.now, self.ids = 1e9, itertools.count()
        self.ledger = Ledger(connection, Settings(), lambda: self.now)
        self.call = connection.call

    def apply(self, build, *arguments, **options):
        build(write := self.ledger.write(), *arguments, **options)
        return self.ledger.apply(write)

    def offer(self, run, count=1, steps=1, group=None, pooled=True, **fields):
        tickets = [(f"s{number}", 0) for number in range(steps)]
        fields |= {"group": group or run, "pooled": pooled, "is_sorted": True}
        made = [Offer(f"o{next(self.ids)}", run, LANE, tickets, **fields) for _ in range(count)]
        self.apply(offers.add_all, made)
        return made

    def take(self, slot, message=None, **room):
        self.reply = self.apply(offers.take, slot, Room(**room), [LANE], message, pooled=message is None)
        return offers.taken(self.reply, message)

    def runs_taken(self, slot, **room):
        return [offer.run for _, offer in self.take(slot, **room)]

    def release(self, slot):
        for stored in assignments.read(self.ledger, slot):
            self.apply(assignments.release, slot, stored.name, stored.offer)

    def work(self, slots, seconds, lasts, **room):
        """The slot time that each run gets, where `lasts` says how long each of its steps takes."""
        until, used = self.now + seconds, Counter()
        free = [(self.now, f"w:{number}") for number in range(slots)]
        while free[0][0] < until:
            self.now, slot = heapq.heappop(free)
            self.release(slot)
            run = next(iter(self.runs_taken(slot, **room)), None)
            used[run] += lasts.get(run, 0.1)
            heapq.heappush(free, (self.now + lasts.get(run, 0.1), slot))
        return used

    def leftovers(self):
        names = {key.split(":")[2] for key in self.call("KEYS", "*")}
        return names - {"fleet", "writer", "lines", "wakes", "passed", "spent"}


@pytest.fixture(scope="module")
def connection():
    with RedisServer(appendonly="no") as server:
        yield Ledger.open(Settings(url=server.url, durability="relaxed")).connection


@pytest.fixture
def pool(connection):
    connection.call("FLUSHALL")
    return Pool(connection)


@pytest.mark.parametrize("slots", [1, 2, 3, 8])
def test_slot_time_is_shared_evenly_however_long_the_steps_are(pool, slots):
    pool.offer("slow", 100), pool.offer("quick", 1500)
    used = pool.work(slots, 40 / slots, {"slow": 1.0, "quick": 0.05})
    assert used["slow"] == pytest.approx(used["quick"], rel=0.15)


def test_groups_share_first_and_then_their_runs(pool):
    for run in "abc":
        pool.offer(run, 100, group="three")
    pool.offer("d", 200, group="one")
    used = pool.work(4, 6, {})
    assert [used[run] for run in "abcd"] == pytest.approx([4, 4, 4, 12], abs=0.5)


def test_a_group_alone_uses_every_slot_and_owes_nothing_for_it(pool):
    pool.offer("early", 500)
    assert set(pool.work(4, 600, {"early": 10.0})) == {"early"}
    pool.offer("late", 100)
    used = pool.work(4, 200, {"early": 10.0, "late": 10.0})
    assert used["early"] == pytest.approx(used["late"], rel=0.15)


def test_a_run_that_has_begun_is_not_starved_by_a_flood_of_new_ones(pool):
    pool.offer("begun", 5, group="g")
    served = []
    for number in range(60):
        pool.offer(f"new{number}", group="g"), pool.offer(f"more{number}", group="g")
        served += pool.runs_taken("w:1")
        pool.now += 1
        pool.release("w:1")
    assert served.count("begun") >= 3


def test_a_message_brings_its_own_offer_unless_it_had_to_wait_and_it_is_another_s_turn(pool):
    first, second, third = pool.offer("a", 3, pooled=False, chord=CHORD)
    (other,) = pool.offer("b", pooled=False, chord=CHORD)
    assert [pool.take(slot, own.id)[0][1] for slot, own in (("w:1", first), ("w:2", second))] == [
        first,
        second,
    ]
    pool.now += 1
    assert pool.take("w:3", third.id)[0][1] == replace(other, chord=None)
    assert len(pool.reply.wakes) == 1
    assert [(pool.take("w:4", other.id), pool.reply.is_first_copy) for _ in "12"] == [([], True), ([], False)]
    assert pool.take("w:4")[0][1].id == third.id


@pytest.mark.parametrize("kind", [OVERLAPPING, "b"])
def test_the_message_of_an_overlapping_member_that_has_gone_brings_other_work_once(pool, kind):
    gone, *waiting = pool.offer("a", 3, pooled=False, chord=CHORD, kind=kind)
    pool.now += 1
    assert pool.take("w:1", overlapping=1, busy=True)[0][1].id == gone.id
    taken = [offer for _, offer in pool.take("w:2", gone.id, overlapping=1)]
    assert pool.reply.is_first_copy
    assert taken == ([replace(waiting[0], chord=None)] if kind == OVERLAPPING else [])
    assert (pool.take("w:3", gone.id, overlapping=1), pool.reply.is_first_copy) == ([], False)


def test_a_slot_that_asks_the_pool_leaves_a_chord_s_members_to_their_messages(pool):
    pool.offer("a", 2, pooled=False, chord=CHORD)
    pool.now += 1
    assert pool.take("w:1") == []


def test_quick_batches_of_small_runs_are_taken_together_and_half_are_left(pool):
    for number in range(21):
        pool.offer(f"r{number}", group="g", cost=100)
    assert pool.runs_taken("w:1", batches=64) == [f"r{number}" for number in range(11)]
    assert queues.measure(pool.ledger, [LANE], pool.now)[3:] == (1, 10)


def test_overlapping_steps_are_split_to_fit_and_go_first_to_idle_slots(pool):
    def loads():
        return [pool.call("SCARD", f"chordal:default:{name}:default") for name in ("load", "overlapping")]

    pool.offer("a", 2, steps=60, kind=OVERLAPPING), pool.offer("b")
    assert pool.take("w:1", blocking=False, overlapping=100, busy=True) == []
    taken = pool.take("w:2", overlapping=100)
    assert ([len(offer.tickets) for _, offer in taken], loads()) == ([60, 40], [121, 120])
    pool.now += 1
    ((name, rest),) = pool.take("w:1", blocking=False, overlapping=100, busy=True)
    assert rest.tickets == [(f"s{number}", 0) for number in range(40, 60)]
    pool.apply(assignments.hold, "w:1", name, replace(rest, tickets=rest.tickets[:5]))
    pool.release("w:2")
    assert loads() == [6, 5]


def test_heavy_steps_are_fitted_into_their_worker(pool):
    pool.offer("a", 9, kind=Request(1000, 6).kind)
    pool.offer("too large", kind=Request(5000, 0).kind)
    pool.now += 1
    small, large = Request(4000, 15), Request(3000, 100)
    assert [len(pool.take(f"small:{slot}", resources=small)) for slot in range(3)] == [1, 1, 0]
    assert [len(pool.take(f"large:{slot}", resources=large)) for slot in range(4)] == [1, 1, 1, 0]
    pool.offer("plain")
    assert pool.runs_taken("small:2", resources=small) == ["plain"]
    pool.release("small:0")
    assert pool.runs_taken("small:0", resources=small) == ["a"]


def test_small_requests_do_not_starve_a_large_one_nor_it_them(pool):
    pool.offer("small", 200, kind=Request(1000, 0).kind)
    room = {"resources": Request(4000, 0)}
    pool.work(3, 2, {"small": 0.7}, **room)
    pool.offer("large", 20, kind=Request(4000, 0).kind)
    used = pool.work(6, 15, {"small": 0.7, "large": 1.0}, **room)
    assert used["large"] >= 3 and used["small"] >= 10


def test_what_chordal_0_1_0_left_in_a_pool_is_served_beside_a_backlog(pool):
    pool.call(
        "HSET", pool.ledger.keys.offers, "old", '{"id":"old","run":"r","line":["default",1],"tickets":[]}'
    )
    pool.call("ZADD", pool.ledger.keys.pool(LANE), pool.now * 1000 - 5000, "old")
    pool.offer("new", 5)
    assert offers.taken(pool.apply(offers.take, "w:1", Room(), [LANE], "wake-1"))[0][1].id == "old"


@pytest.mark.parametrize(("count", "cost"), [(1, 500), (5, 0)])
def test_what_a_worker_of_0_1_0_has_taken_stops_counting_as_waiting(pool, count, cost):
    def waiting():
        queues.forget_taken(pool.ledger, LANE)
        return queues.measure(pool.ledger, [LANE], pool.now).waiting

    pool.offer("run", count, cost=cost)
    assert waiting() == count
    pool.call("DEL", pool.ledger.keys.offers, pool.ledger.keys.pool(LANE))
    assert (waiting(), queues.in_use(pool.ledger)) == (0, {})


@pytest.mark.parametrize("seed", range(6))
def test_every_step_is_taken_once_and_nothing_is_left(pool, seed):
    pool, dice = Pool(connect_to_memory()) if seed == 0 else pool, random.Random(seed)
    kinds = ["b", "u", "o", Request(1000, 0).kind, Request(2000, 0).kind]
    made, taken, messages = Counter(), Counter(), []

    def take(slot, message=None, **room):
        for _, offer in pool.take(slot, message, resources=Request(2000, 0), **room):
            taken[offer.id] += len(offer.tickets)

    for _ in range(150):
        pool.now += dice.choice([0, 0.01, 1])
        slot, action = f"w{dice.randrange(2)}:{dice.randrange(3)}", dice.random()
        if action < 0.35:
            kind, run = dice.choice(kinds), dice.randrange(6)
            fields = {"kind": kind, "pooled": dice.random() < 0.6, "cost": 100 * (kind == "b")}
            (offer,) = pool.offer(f"r{run}", steps=dice.randint(1, 9), group=f"g{run % 3}", **fields)
            made[offer.id] = len(offer.tickets)
            messages += [] if offer.pooled else [offer.id] * dice.randint(1, 2)
        elif action < 0.5 and messages:
            take(slot, messages.pop(dice.randrange(len(messages))), overlapping=dice.randint(1, 9))
        elif action < 0.7:
            flags = {name: dice.random() < 0.5 for name in ("blocking", "busy")}
            take(slot, overlapping=dice.randrange(12), batches=4, **flags)
        else:
            pool.release(slot)
        assert queues.measure(pool.ledger, [LANE], pool.now).waiting == made.total() - taken.total()
    for slot in itertools.product("01", "012"):
        pool.release("w{}:{}".format(*slot))
    for _ in range(len(messages) + len(made)):
        pool.now += 1
        take("w0:0", messages.pop() if messages else None, overlapping=100)
        pool.release("w0:0")
    assert taken == made
    assert pool.leftovers() <= {"reserved"}


def test_a_lone_batch_is_counted_and_gets_its_share_when_other_work_comes(pool):
    def usage():
        return queues.measure(pool.ledger, [LANE], pool.now)[3:]

    pool.offer("a", steps=3, cost=100)
    assert usage() == (0, 3)
    assert (pool.runs_taken("w:1"), usage()) == (["a"], (1, 0))
    pool.offer("a"), pool.offer("b")
    assert (pool.runs_taken("w:2"), usage()) == (["b"], (2, 1))
    pool.release("w:1"), pool.release("w:2"), pool.take("w:1"), pool.release("w:1")
    assert pool.leftovers() == set()


def test_a_run_s_begun_items_go_on_before_its_new_ones_start(pool):
    new = pool.offer("run", 2)
    pool.now += 1
    (begun,) = pool.offer("run", steps=3, kind=OVERLAPPING, is_begun=True)
    pool.now += 1
    taken = [offer for slot in "abcd" for _, offer in pool.take(f"w:{slot}", overlapping=2)]
    assert [(offer.id, len(offer.tickets)) for offer in taken] == [
        (begun.id, 2),
        (begun.id, 1),
        *((offer.id, 1) for offer in new),
    ]


def test_a_message_that_had_to_wait_brings_a_begun_item_and_loses_nothing(pool):
    (new,) = pool.offer("run", pooled=False)
    (begun,) = pool.offer("run", pooled=False, is_begun=True)
    pool.now += 1
    assert [offer.id for _, offer in pool.take("w:1", new.id)] == [begun.id]
    assert pool.take("w:2", begun.id) == []
    assert [offer.id for _, offer in pool.take("w:2")] == [new.id]
