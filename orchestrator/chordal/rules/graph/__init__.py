"""Carrying a graph forward, stopping it and undoing it."""
