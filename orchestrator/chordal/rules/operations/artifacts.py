from chordal.rules.artifacts import apply_addresses as apply_addresses  # OLD
