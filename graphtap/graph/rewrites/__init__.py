"""Rewrites of a graph, one in each file. Each works in place, and does no I/O."""
