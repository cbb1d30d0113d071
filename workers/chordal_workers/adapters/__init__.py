"""Built-in steps for remote systems: `file`, `http`, `postgres`, `s3` and `smtp`.

An adapter's job is to know what its system's answers prove. Each attempt ends in one of three ways:

- It returns, so the effect took place.
- It raises one of `errors`, so this attempt certainly did nothing. Whatever can be checked is checked first.
- It raises `EffectUnknown`, as for a lost reply. The adapter's probe then asks the system what happened.

So an adapter never retries, nor lets its library retry: that would hide a lost reply behind a later answer.
The one exception is what is harmless to repeat, when a connection from a `pool` turns out to be closed.
It builds its request from the config, the inputs and the idempotency key alone, so that every attempt and
the probe mean the same request.

To add one, start from `file`. Declare its config as a `StepOptions` with a `contract`, decorate its function
with `builtin_step`, and list it in `pyproject.toml` under `chordal.steps`. Planning imports that module, so
import a client library only when the step runs. Its package exports a function for Python steps to call.
"""
