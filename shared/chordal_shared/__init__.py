"""What the orchestrator and the workers both use.

`model` has the records, `ledger` keeps them in Redis, and `store` keeps large values and finished runs.
`steps` is the API for steps' authors. Start at `model`.
"""
