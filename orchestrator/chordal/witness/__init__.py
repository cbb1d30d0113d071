"""Proof, from lock files and the host's processes, that a process is alive or gone. Start with `deaths`."""
