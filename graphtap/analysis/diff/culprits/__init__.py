"""Decides which steps are wrong, names a node for each, and ranks them."""
