"""Runs that build on earlier ones: resume, fork and replay, and the dry run that forecasts them.

A resume or a fork is a new run, and the earlier one stays as it ended. They form a *family*, whose members
share idempotency keys and so run one at a time. A new member is made in three steps (`continuation`):

1. `prior_results` reads the latest member, and adds what it did to what it had inherited. That gives one
   `PriorResult` for each operation of the whole family, so no older member is ever read. `content` and
   `files` drop those whose files have changed.
2. `forecast` applies the real rules to those in memory, and a conflict that shows already is refused.
3. `staging` creates the run with the prior results in its hash.

It then starts from the top like any run. As each operation becomes ready, `rules.reuse.inheritance` looks at
its prior result. An effect must never be made twice, and anything else is taken only if it is still true:

    an effect that was committed        is taken over; if its request has changed, the run is in conflict
    an effect that may exist            is held, until a probe or a person settles it
    an effect proven absent, or undone  runs again under a new key
    a result with no effect             is taken over, unless its node, inputs or files have changed, or
                                        something before it has run again (`rules.operations.invalidation`)
    a decision or a signal              is taken over if it answers the same question
    a failure                           runs again, unless a handler's effect took its place

Keys follow ids, so an effect that moves to another id would get a new key. `rules.reuse.duplicates` makes
that a conflict too.

A `replay` joins no family. It runs its source's steps again, takes effects, waits and decisions from the
record, and is then compared with the source. The step cache, `chordal_shared.cache`, works across families.
"""
