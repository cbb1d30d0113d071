"""What keeps runs moving when no message does: timers, lapsed leases, lost offers and witnessed deaths."""
