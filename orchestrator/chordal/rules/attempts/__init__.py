"""Claiming an attempt, the calls that it makes, and its report."""
