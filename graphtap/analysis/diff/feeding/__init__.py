"""Gives both sides the same inputs, and compares their outputs over many batches."""
