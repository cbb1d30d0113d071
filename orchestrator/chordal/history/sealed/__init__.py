"""Sealed runs: the bundle format, and reading a bundle as a run."""
