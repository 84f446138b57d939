"""Inputs for a model: files, images and made-up values."""
