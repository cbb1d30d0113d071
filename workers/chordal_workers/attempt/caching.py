"""Takes an attempt's result from the cache, or keeps it there."""

from collections.abc import Callable
from functools import partial

import msgspec
from msgspec import Raw

from chordal_shared.cache.cache import Cache, CacheEntry, StateBefore
from chordal_shared.cache.keys import code_key, key_of
from chordal_shared.model.attempt import Report
from chordal_shared.steps.registry import Registry
from chordal_shared.store.store import Store
from chordal_workers.attempt.context import AttemptContext


def through_cache(context: AttemptContext, steps: Registry, run: Callable[[], Report]) -> Report:
    """Returns the cached result, or else calls `run` and keeps its result. The facts say which."""
    invocation, url, facts = context.invocation, context.settings.store, context.own_facts
    cache = Cache(Store(url) if url else None)
    code = partial(code_key, steps, invocation.node.impl or "")
    # The step may change the values that it is given.
    inputs = msgspec.json.decode(msgspec.json.encode(invocation.inputs))
    asked = msgspec.structs.replace(invocation, inputs=inputs)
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
            after = key_of(asked, code())
            if context.made_calls:
                refusal: str | None = "the step made a call through an adapter"
            elif context.cancelled:
                refusal = "the attempt was told to stop, so its result may be incomplete"
            else:
                entry = _entry_for(context, report)
                refusal = cache.keep(asked, before, after, entry, by_position=context.knows_position)
        except Exception as error:
            refusal = str(error)
        if refusal:
            facts.update(cache_not_kept=refusal)
    return report


def _entry_for(context: AttemptContext, report: Report) -> CacheEntry:
    facts = {name: fact for name, fact in context.all_facts().items() if not name.startswith("cache")}
    outputs = {name: Raw(text) for name, text in (report.outputs or {}).items()}
    return CacheEntry(context.invocation.run_id, context.invocation.operation, outputs, facts=facts)
