"""One attempt of a step: its arguments, credentials and files, its log, and how it ended.

Start at `runner`, which calls the step. `context` is the record of one attempt, and what the step sees of it.
"""
