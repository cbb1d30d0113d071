"""The expression language: text to a tree, and a tree to a value."""
