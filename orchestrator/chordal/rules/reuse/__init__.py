"""The rules by which a run takes results from earlier runs. `chordal.reuse` has the design.

`inheritance` is where a resume or a fork starts, and `replay` where a replay does. `duplicates` refuses an
effect that has moved, `inherited_effects` reports those left in place, and `results` has what they share.
"""
