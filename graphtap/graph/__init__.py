"""Graphs: what is known of them, and rewrites of them. Nothing here does I/O."""
