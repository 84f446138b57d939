"""Data sets: their sources, preprocessing and batching."""
