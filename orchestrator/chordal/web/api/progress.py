"""Says how far a run has come."""

from typing import Any

from chordal.web.endpoints import ApiRequest, endpoint
from chordal.web.roles import Role
from chordal.web.run_progress import read_progress


@endpoint("GET", "/runs/ID/progress", Role.VIEWER, internal=True)
def progress(request: ApiRequest) -> Any:
    """Counts a run's items and nodes, and gives the record of its cancellation."""
    return read_progress(request.run)
