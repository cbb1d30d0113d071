"""The data that crosses process boundaries. Each stored format has one module here.

`plan` is what a run follows. `fields` maps its hash in Redis, `records` and `effect` are what that holds, and
`events` is its log. `offers` and `deferred` are the work still to do, and `attempt` is what a worker is told
and reports. Start with `records.Operation`, whose states are in `lifecycle` and whose id in `operation_id`.
"""
