"""The `${ }` language: `parser` turns text into a tree, and `evaluation` a tree into a value."""
