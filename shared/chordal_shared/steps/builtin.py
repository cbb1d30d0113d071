"""How built-in steps are named. The rules need this, and may not import the registry, which reads a clock."""

BUILTIN_PREFIX = "chordal."
LIST_FILES = BUILTIN_PREFIX + "list_files"
"""It looks at the world and changes nothing, so a resume or a fork always runs it again."""
