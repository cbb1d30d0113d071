"""The ledger: all that a fleet keeps in Redis, and the only code that speaks to Redis.

`keys` maps what is stored. Each concept has a module, such as `runs`, `offers`, `assignments` or `timers`. A
function there either takes the `Ledger` and acts at once, or takes a `Write` and adds to it.

A run changes only by a write, which `Ledger.apply` sends to `write.lua` in one round trip. With
`apply_many`, the writes of many runs share that round trip and its sync to disk, and each still stands or
falls by itself. Three things keep a write safe with no lock:

Guards. A write is a list of guards and a list of commands. A guard says what must still be so, such as that
the fields which a rule read are unchanged. Redis applies all of the commands, or none if a guard fails, and
`apply` then raises the `Rejected` that was given with that guard.

Serial numbers. A reply can be lost after its write took effect, so the connection repeats a failed call. Each
thread is a writer that numbers its calls, and Redis keeps each writer's last number and reply. A repeat gets
that reply and changes nothing. Any other command that is sent must be safe to repeat as it stands.

Epochs. Redis counts the writes, and each writer sends the highest count that it has seen. If that is more
than Redis has, Redis has been restored from a backup, and a new epoch begins. A write made under an earlier
epoch raises `Restored`, since nothing that its writer remembers can be trusted.

Where Redis can fail over, `route` follows the primary, `replicated` waits for its replicas, and `terms`
notices a failover that has lost writes all the same. None of the other modules needs to know.
"""
