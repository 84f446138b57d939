"""Writes the smallest piece of both models that still fails, for a bug report.

`piece.py` cuts some steps out of a side, and writes and runs them. `search.py` grows the piece
until it fails alone. `folder.py` puts the result where the user wants it.
"""
