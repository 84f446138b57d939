"""Finds which tensor of one side corresponds to which of the other, and in what layout."""
