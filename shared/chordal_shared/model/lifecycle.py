"""The states of an operation and the moves between them."""

from typing import Final

PENDING: Final = "PENDING"
READY: Final = "READY"
RUNNING: Final = "RUNNING"
RETRYING: Final = "RETRYING"
SUCCEEDED: Final = "SUCCEEDED"
SKIPPED: Final = "SKIPPED"
FAILED: Final = "FAILED"
CANCELLED: Final = "CANCELLED"
COMPENSATED: Final = "COMPENSATED"
UNREACHED: Final = "UNREACHED"
"""PENDING for good: no path can reach it any more. Users see it as PENDING."""

SUCCESSFUL = frozenset({SUCCEEDED, SKIPPED, COMPENSATED})
SETTLED = SUCCESSFUL | {FAILED, CANCELLED, UNREACHED}

LEGAL_MOVES = {
    PENDING: (READY, CANCELLED),
    READY: (RUNNING, SKIPPED, CANCELLED),
    # RUNNING to SKIPPED is only for onTimeout="skip".
    RUNNING: (SUCCEEDED, FAILED, RETRYING, CANCELLED, SKIPPED),
    RETRYING: (READY, FAILED, CANCELLED),
    SUCCEEDED: (COMPENSATED,),
}
MOVE_NAMES = {(old, new): f"{old}>{new}" for old, moves in LEGAL_MOVES.items() for new in moves}

ENDED = frozenset({"succeeded", "failed", "compensated", "cancelled"})
