"""Asks MXNet for the types and shapes of an operator that has no rule."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphtap.formats.mxnet.library import import_mxnet
from graphtap.formats.mxnet.lowering import Lowering
from graphtap.formats.mxnet.symbol import Node
from graphtap.formats.mxnet.writing import SymbolWriter
from graphtap.graph.facts import DataType
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.dims import Shape


def ask_mxnet(node: Node, lowering: Lowering) -> list[tuple[DataType, Shape]] | None:
    """The types and shapes of a node's outputs. Sizes are given only if all of its inputs' are
    fixed.
    """
    mx, writer = import_mxnet(), SymbolWriter()
    inputs = {f"input{index}": lowering.tensors[name] for index, name in enumerate(node.inputs)}
    if any(x.dims is None for x in inputs.values()):
        return None
    known = {name: x.dims or () for name, x in inputs.items()}
    heads = writer.copy(node, [writer.variable(name) for name in inputs])
    try:
        symbol: Any = mx.sym.load_json(writer.json(heads))
        _, types, _ = symbol.infer_type(**{name: x.dtype.numpy() for name, x in inputs.items()})
        likely = {name: tuple(map(lowering.likely, shape)) for name, shape in known.items()}
        _, shapes, _ = symbol.infer_shape_partial(**likely)
    except mx.MXNetError:
        # If the node is ever needed, MXNet says what is wrong with it.
        return None
    if not types or not shapes or not all(shapes):
        return None
    fixed = all(isinstance(dim, int) for shape in known.values() for dim in shape)
    return [
        (
            DataType.from_numpy(np.dtype(dtype)),
            tuple(size if fixed and size > 0 else dims.unknown() for size in shape),
        )
        for dtype, shape in zip(types, shapes, strict=True)
    ]
