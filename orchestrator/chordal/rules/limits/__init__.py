"""Fleet-wide limits on concurrency and rate, and a run's budget.

An allowance is one limit at one value of its key. A permit is one operation's share of an allowance. Redis
does the counting, in writes that the run makes anyway, so a limit with room costs no round trip:

    the operation becomes ready     its permits are taken, and it is offered
    a slot claims it                a timer is set, which counts the start against the rate
    its attempt ends                its permits are given back

`permits` says when each of these happens, and `rules.allowances` asks the ledger. A rule takes a permit
if the allowance had room when this process last heard of it, and Redis refuses the write if it has none now.
With no room, the operation joins the waiting list and is not offered, so waiting holds no slot. The write
that makes room grants the next permit, and leaves an `AcceptPermit` for its run.

If no slot claims an operation within a lease, it forfeits its permits. It then goes to the front of the
waiting list when a slot does come.
"""
