"""The former home of two functions of `operators`."""

from graphtap.graph.operators import is_quantised, is_quantised_op

__all__ = ["is_quantised", "is_quantised_op"]
