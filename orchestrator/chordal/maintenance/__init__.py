"""What keeps runs moving when no message does: timers, lapsed leases, lost offers, sealing and schedules.

Start with `service`, which repeats each of these as a periodic task. Any number of processes may run them.
"""
