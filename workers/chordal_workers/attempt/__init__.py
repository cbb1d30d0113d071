"""One attempt of a step: its arguments, credentials and files, its log, its processes, and how it ended.

Start at `runner`, which calls the step in one of the ways in `calling`. `context` is the record of one
attempt, and what the step sees of it. A process holds many attempts at once, and `current` tells them apart.
What they write passes from `capture` through `output` into a `log_table`.
"""
