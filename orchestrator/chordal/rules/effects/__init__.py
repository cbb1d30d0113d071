"""What follows when nobody knows whether an attempt had its effect.

`chordal_shared.model.effect` has the states of an effect and the table of their transitions. These rules
decide which event has happened and what to do next. This is how a payment is recovered after a kill:

1. The write that claimed the step also recorded its intent (`intents`). The slot is listed as a *sender*.
2. The worker dies. A witness sees that, or the lease lapses, and `attempts.reports.recover` ends the attempt
   as lost. The effect becomes UNKNOWN, and the operation is offered again, to be probed (`reconciliation`).
3. A slot claims it. `prepare_probe` notes whether an Absent would be final: the probe fences, or every
   sender is over and `settle` has passed since (`senders`). That must hold before the probe starts.
4. `apply_verdict` takes the probe's answer (and `settlement` ends the attempt):
   - Committed succeeds the step with the probe's outputs. If those cannot be used, it is held at once, or
     fails if it is repeatable.
   - A final Absent lets it run again under the same key. So does any Absent, if the step is repeatable.
   - Conflicting is held for a person at once.
   - Otherwise the request is resent if a dedup window allows that. If not, the probe is asked again later,
     and the effect is held once the probe's patience is over.

A step with no probe is held as soon as no resend is allowed and no overdue attempt may still return.

A worker that was only frozen may wake and report at any point. `attempts.late_reports` deals with that.
"""
