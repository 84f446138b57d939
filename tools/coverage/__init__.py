"""Checks of many operators or models at once, which print the tables of the manual."""
