"""Tracebacks that show the user's code and what it called, without Chordal's own frames."""

import os
import traceback

_PACKAGES = (
    "chordal_shared",
    "chordal_workers",
    *(f"chordal{os.sep}{part}" for part in ("authoring", "cli", "engine")),
)
_OURS = tuple(f"{os.sep}{package}{os.sep}" for package in _PACKAGES)
_PLUMBING = ("<frozen importlib", *(f"{os.sep}{package}{os.sep}" for package in ("importlib", "asyncio")))


def user_traceback(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    pending = [summary]
    while pending:
        part = pending.pop()
        kept = [frame for frame in part.stack if not any(p in frame.filename for p in _OURS + _PLUMBING)]
        part.stack = traceback.StackSummary.from_list(kept)
        pending += filter(None, (part.__cause__, part.__context__, *(part.exceptions or ())))
    return "".join(summary.format()).rstrip()
