"""Fleet-wide limits on concurrency and rate.

An allowance is one limit at one value of its key. A permit is one operation's share of an allowance.
`permits` is a run's side, and `allowances` the fleet's. They talk through deferred tasks, so that a run's
writes seldom read a record that every other run wants too:

    the run                                   the fleet
    offer: joins the waiting list       ->    GrantPermits: grants permits while there is room
    AcceptPermit: offers the operation  <-
    may_start: a slot claims it         ->    CountStart: counts the start against the rate
    the attempt ends                    ->    ReturnPermits: makes room, and grants again

An operation is offered only once it has all its permits, so waiting holds no slot. If no slot claims it
within a lease, it forfeits them, and goes to the high lane of the waiting list when a slot does come.
"""
