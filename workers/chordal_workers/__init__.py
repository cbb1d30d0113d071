"""What runs on a worker.

`runtime` starts its processes, `executor` is what each slot does, and `attempt` calls one step. `adapters`
and `backends` are the built-in steps.
"""
