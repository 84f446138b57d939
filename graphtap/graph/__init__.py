"""Graphs: what is known of them before a run, and rewrites of them. Nothing here does I/O.

`topology`, `subgraph`, `facts` and `kinds` read a graph. `operators`, `patterns`, `padding` and
`scores` say what its nodes and tensors mean. `builder` adds nodes. `shapes/` infers sizes and the
roles of axes, `layers/` recovers the author's modules, and `rewrites/` changes a graph in place.
"""

from graphtap.support.memory import paused_collector

# It brings in SymPy, whose many objects would set the collector off again and again.
with paused_collector():
    import onnx_ir  # noqa: F401
