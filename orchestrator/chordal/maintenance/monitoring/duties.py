"""The earlier names of `reporting`."""

from chordal.maintenance.monitoring.reporting import reporting_tasks as reporting_duties
from chordal.maintenance.monitoring.reporting import require_extras

__all__ = ["reporting_duties", "require_extras"]
