"""Fleet-wide limits on concurrency and rate."""
