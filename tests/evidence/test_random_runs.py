"""Whatever the rules do must verify. RANDOM_STORIES=1000 makes it a long run."""

import os
from functools import partial

import pytest
import redis
from msgspec.structs import replace

from chaos.interleavings import RacingLink, Story
from chordal.history.live import LiveView
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.lifecycle import ENDED
from chordal_shared.settings import Settings
from support.interleaving import Crowd
from support.random_graphs import answer, draw, everything
from support.servers import RedisServer

COUNT = int(os.environ.get("RANDOM_STORIES", 30))
SETTINGS = Settings(url="redis://unused", lease=2.0, durability="relaxed")


@pytest.fixture(scope="module")
def url():
    with RedisServer(appendonly="no") as server:
        yield server.url


@pytest.fixture(scope="module")
def link(url):
    return Ledger.open(replace(SETTINGS, url=url)).connection


@pytest.mark.long
def test_any_story_of_lost_workers_probes_and_resolutions_verifies(url):
    link = RacingLink(redis.ConnectionPool.from_url(url, protocol=2, decode_responses=True), url, patience=5)
    for seed in range(5 * COUNT):
        (story := Story(link, seed)).play()
        problems = [one for one in story.run.verify().problems if "acknowledged" not in one.message]
        assert problems == [], (seed, story.kind, story.shape)


@pytest.mark.parametrize("seed", range(COUNT))
def test_any_run_verifies_explains_itself_and_survives_erasure(seed, link, tmp_path):
    link.call("FLUSHALL")
    drawn = draw(seed, tmp_path, hasty=seed % 2 == 0, races=True)
    crowd = Crowd(seed, link, replace(SETTINGS, store=str(tmp_path / "store")), partial(answer, seed, 0.15))
    client = crowd.client
    client.engine.store.join()
    run = client.submit(drawn.path, {"v": 1} if b'type="source"' in drawn.path.read_bytes() else {})
    crowd.extras = [crowd.lose_a_slot] + [partial(run.cancel, compensate=seed % 2 == 0)] * (seed % 3 == 0)
    if any(b'event="go"' in each.path.read_bytes() for each in everything(drawn)):
        crowd.extras.append(partial(run.signal, "go"))
    crowd.play(run)
    if run.summary().outcome not in ENDED:
        pytest.skip("it is held")
    names = [name for name, _ in LiveView(client.engine, run.id).operations()][:12]
    trace, live = run.trace(), [run.explain(name) for name in names]

    assert run.verify().problems == []
    assert run.trace() == trace
    assert [run.explain(name) for name in names] == live
    run.export(tmp_path / "before")
    run.erase()
    assert run.verify().problems == []
    assert client.diff(tmp_path / "before", run.id).same
    assert all(run.explain(name).why for name in names)
