"""How one operation ends, and what its end changes round it. Start with `endings`."""
