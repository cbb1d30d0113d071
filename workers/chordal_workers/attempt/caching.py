"""Takes an attempt's result from the cache, or keeps it there."""

from collections.abc import Callable
from functools import partial

import msgspec
from msgspec import Raw

from chordal_shared.cache.cache import Cache, CacheEntry, StateBefore
from chordal_shared.cache.keys import CacheKey, code_key, key_of
from chordal_shared.model.attempt import Invocation, Report
from chordal_shared.steps.registry import Registry
from chordal_shared.store.store import Store
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.attempt.facts import facts_of


def through_cache(
    invocation: Invocation, context: AttemptContext, steps: Registry, run: Callable[[], Report]
) -> Report:
    """Returns the cached result, or else calls `run` and keeps its result. The facts say which."""
    url, facts = context.settings.store, context.own_facts
    cache = Cache(Store(url) if url else None)
    code = partial(code_key, steps, invocation.node.impl or "")
    # The step may change the values that it is given.
    asked = msgspec.structs.replace(
        invocation, inputs=msgspec.json.decode(msgspec.json.encode(invocation.inputs))
    )
    found = cache.look_up(asked, code)
    if found.key is not None:
        facts.update(cache_key=found.key.digest, cache_parts=found.key.parts)
    if (entry := found.entry) is not None:
        facts.update(entry.facts, cache="hit")
        outputs = {name: bytes(text) for name, text in entry.outputs.items()}
        return Report("returned", outputs, cached_by=entry.run)
    facts.update(cache="miss" if found.key else "off", cache_reason=found.why)
    before = StateBefore(found.key) if found.key else None
    report = run()
    if before is not None and report.ending == "returned":
        try:
            refusal = _keep(cache, asked, context, before, key_of(asked, code()), report)
        except Exception as error:
            refusal = str(error)
        if refusal:
            facts.update(cache_not_kept=refusal)
    return report


def _keep(
    cache: Cache,
    invocation: Invocation,
    context: AttemptContext,
    before: StateBefore,
    after: CacheKey,
    report: Report,
) -> str | None:
    if context.made_calls:
        return "the step made a call through an adapter"
    if context.cancelled:
        return "the attempt was told to stop, so its result may be incomplete"
    facts = {name: fact for name, fact in facts_of(context).items() if not name.startswith("cache")}
    outputs = {name: Raw(text) for name, text in (report.outputs or {}).items()}
    entry = CacheEntry(invocation.run_id, invocation.operation, outputs, facts=facts)
    return cache.keep(invocation, before, after, entry, by_position=context.knows_position)
