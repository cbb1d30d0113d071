"""How built-in steps are named. The rules need this, and may not import the registry, which reads a clock."""

BUILTIN_PREFIX = "chordal."
