"""Reading runs: their state, their history, and what they wait for."""
