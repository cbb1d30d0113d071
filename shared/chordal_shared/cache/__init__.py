"""The step cache: results kept across runs, for the nodes that ask for it.

A result is stored under a key that covers all that the step is known to depend on: its code, its packages,
its config, its inputs, the files and artifacts that these name, and its declared environment. A hit is given
only if the entry matches its checksum and the files that the step wrote are still as it left them. A
result is kept only if its key is the same after the step as before it, apart from the step's own files.

A step with an effect is never cached. Trouble with the cache never fails a step: it is a miss, with a reason.

Start at `cache.Cache`. `keys` builds a key, from what `code`, `files` and `environment` find. `bulk` looks
up many items of a loop at once.
"""
