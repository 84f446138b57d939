"""The author's view of a graph: its layers and parameters, and selection by name."""
