"""How an operation ends, and what its end changes round it."""
