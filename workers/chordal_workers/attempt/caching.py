"""Takes an attempt's result from the cache, or keeps it there."""

from functools import partial

import msgspec
from msgspec import Raw

from chordal_shared.cache.cache import Cache, CacheEntry, StateBefore
from chordal_shared.cache.keys import code_key, key_of
from chordal_shared.model.attempt import Report
from chordal_shared.steps.registry import Registry
from chordal_shared.store.store import Store
from chordal_workers.attempt.context import AttemptContext


class CachedAttempt:
    """Each method reads or writes the store. The attempt's facts say what came of it."""

    def __init__(self, context: AttemptContext, steps: Registry) -> None:
        invocation, url = context.invocation, context.settings.store
        self._context, self._cache = context, Cache(Store(url) if url else None)
        self._code = partial(code_key, steps, invocation.node.impl or "")
        # The step may change the values that it is given.
        inputs = msgspec.json.decode(msgspec.json.encode(invocation.inputs))
        self._asked = msgspec.structs.replace(invocation, inputs=inputs)
        self._before: StateBefore | None = None

    def look_up(self) -> Report | None:
        found, facts = self._cache.look_up(self._asked, self._code), self._context.own_facts
        if found.key is not None:
            facts.update(cache_key=found.key.digest, cache_parts=found.key.parts)
        if (entry := found.entry) is not None:
            facts.update(entry.facts, cache="hit")
            outputs = {name: bytes(text) for name, text in entry.outputs.items()}
            return Report("returned", outputs, cached_by=entry.run)
        facts.update(cache="miss" if found.key else "off", cache_reason=found.why)
        self._before = StateBefore(found.key) if found.key else None
        return None

    def keep(self, report: Report) -> None:
        context, asked, before = self._context, self._asked, self._before
        if before is None or report.ending != "returned":
            return
        try:
            after = key_of(asked, self._code())
            if context.made_calls:
                refusal: str | None = "the step made a call through an adapter"
            elif context.cancelled:
                refusal = "the attempt was told to stop, so its result may be incomplete"
            else:
                entry = _entry_for(context, report)
                by_place = context.has_files and context.files.was_asked_for_a_place
                refusal = self._cache.keep(
                    asked, before, after, entry, by_position=context.knows_position, by_place=by_place
                )
        except Exception as error:
            refusal = str(error)
        if refusal:
            context.own_facts.update(cache_not_kept=refusal)


def _entry_for(context: AttemptContext, report: Report) -> CacheEntry:
    facts = {name: fact for name, fact in context.all_facts().items() if not name.startswith("cache")}
    outputs = {name: Raw(text) for name, text in (report.outputs or {}).items()}
    return CacheEntry(context.invocation.run_id, context.invocation.operation, outputs, facts=facts)
