"""The Python client. Start at `client.py` for the fleet's calls, and `run.py` for one run's.

It checks a caller's arguments and passes them on: writes go to `engine`, and reads to `history`, `evidence`
and `reuse`. The command line and the web API are built on it.
"""
