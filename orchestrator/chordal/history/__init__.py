"""The read model: what runs have done and what they wait for, whether they are live, sealed or removed.

Start with `runs.read_run`, which opens a run by its id wherever it is, and with `view.RunView`, which is what
a reader gets. `live`, `sealed` and `removed` are the three places where a run can be.

    of one run     status, cancellation, waiting, event_log, attempts
    of the fleet   listing, worklists, conflicts, backlog, audit
"""
