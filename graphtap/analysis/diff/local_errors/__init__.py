"""Measures the error that each step adds, by running it on the other side's values."""
