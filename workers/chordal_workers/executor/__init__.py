"""A slot: one process of a worker's pool, which drives a `chordal.engine.executor.Executor`.

Start at `slot`, which has the threads and the signals. `driver` performs the attempts that the executor
starts, and `supervisor` stops those that are overdue. `slot_table` shows the slot to its keeper.
"""
