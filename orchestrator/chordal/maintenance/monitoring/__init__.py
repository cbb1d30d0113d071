"""What an operator's own tools are given: metrics, logs, a webhook and traces."""
