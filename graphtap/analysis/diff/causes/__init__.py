"""Describes what differs in a wrong step: a setting, a weight, an operator or an input."""
