"""Graphs: what is known of them, and rewrites of them. Nothing here does I/O."""

from graphtap.support.memory import paused_collector

# It brings in SymPy, whose many objects would set the collector off again and again.
with paused_collector():
    import onnx_ir  # noqa: F401
