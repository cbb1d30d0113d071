"""What an operator's own tools are given: Prometheus metrics, a webhook and OpenTelemetry traces.

`metrics.py` stands alone. For the other two start at `reporting.py`; `relay.py` delivers both.
"""
