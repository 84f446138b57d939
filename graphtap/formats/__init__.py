"""Readers and writers of model files and array files."""
