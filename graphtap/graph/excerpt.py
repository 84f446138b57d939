"""The former home of part of `subgraph`."""

from graphtap.graph.subgraph import FACTOR, GIVEN, excerpt, nodes_behind

__all__ = ["FACTOR", "GIVEN", "excerpt", "nodes_behind"]
