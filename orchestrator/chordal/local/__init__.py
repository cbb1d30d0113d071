"""Local mode: a private Redis and real workers that last as long as the commands that use them.

Start at `stack.py`. `server.py` explains how commands share one Redis.
"""
