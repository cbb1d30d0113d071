"""The life of one attempt, as the ledger sees it.

`claims` starts an attempt, `calls` answers its `ctx.call`s, and `reports` ends it. `late_reports` is for a
slot that reports after it was given up. Start with `claims.claim` and `reports.conclude`.
"""
