"""Turns the arguments of a tap into a plan, and a plan into a rewritten graph."""
