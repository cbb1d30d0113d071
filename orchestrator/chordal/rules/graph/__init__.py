"""Carries a graph forward, stops it and undoes it.

Start with `progress`, which follows a graph from its roots to its end. It asks `joins` whether a node may
start, and `starting` starts it. `loops` runs iterations. After a halt, `stopping` cancels what is under way
and `compensation` undoes what had succeeded.
"""
