"""Applies the rules to the ledger: reads what they need, commits what they decide, and sends what follows.

Start with `engine`. A run begins in `documents`, `admission` and `submission`. A rule reads a `snapshot`,
`commit` turns what it wants into a write, and `dispatch` carries the offers to the workers.
"""
