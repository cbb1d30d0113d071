"""Workflows written as typed Python functions. Start at `flows`, which has `@workflow`.

A workflow's body runs once, with `stand_ins` for its values. Each stand-in holds a term, which `terms` builds
for Python's operators. `tracing` adds a node to a `Workflow` for each call, `ordering` decides what the node
waits for, and `ports` how its values reach it. `constructs` has `when`, `approval` and the like.

`assignability` refuses values of the wrong type, `source_checks` refuses what no stand-in can notice, and
`refusals` says where in the user's code a mistake is.
"""
