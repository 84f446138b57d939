"""What the nodes of an ONNX graph need of their sizes, read from the inferred shapes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import onnx_ir as ir

from graphtap.graph import facts, operators
from graphtap.graph.shapes import dims, shape_rules
from graphtap.graph.shapes.dims import Dim
from graphtap.graph.shapes.solver import Constraint

# These pack or transpose the weight of their float equivalent.
_OTHER_WEIGHT_LAYOUTS = operators.PACKED_MATMULS | {"FusedMatMul", "DynamicQuantizeLSTM"}


def constraints_of(node: ir.Node) -> Iterator[Constraint]:
    """Relations without which a node fails, or slides a window over nothing."""
    shapes = [facts.shape_of(value) for value in node.inputs if value is not None]
    known = [shape for shape in shapes if shape is not None]
    op = node.op_type
    if op in operators.ARITHMETIC | operators.COMPARISONS | {"Where"}:
        for first, second in itertools.combinations(known, 2):
            for a, b in zip(first[::-1], second[::-1], strict=False):
                if a != b and 1 not in (a, b):
                    yield Constraint("broadcast", a, b)
    elif op == "Concat":
        for shape in known[1:]:
            for axis, (a, b) in enumerate(zip(known[0], shape, strict=False)):
                if a != b and axis != facts.attribute(node, "axis", 0) % len(shape):
                    yield Constraint("equal", a, b)
    else:
        yield from (Constraint("equal", a, b) for a, b in equal_sizes(node) if a != b)
    if op in operators.WINDOWED | operators.POOLS:
        for dim in (facts.shape_of(node.outputs[0]) or ())[2:]:
            yield Constraint("at least", dim, 1)
    if op == "Pad" and facts.attribute(node, "mode") == "reflect" and shapes[0]:
        pads = facts.int_argument(node, 1, "pads") or []
        # With `axes`, there are fewer pads.
        if len(pads) == 2 * len(shapes[0]) and facts.input_at(node, 3) is None:
            sides = zip(shapes[0] * 2, pads, strict=True)
            yield from (Constraint("at least", dim, pad + 1) for dim, pad in sides if pad > 0)
    if op in ("LSTM", "GRU", "RNN") and shapes[0] is not None:
        yield Constraint("equal", len(shapes[0]), 3)


def equal_sizes(node: ir.Node) -> Iterator[tuple[Dim, Dim]]:
    """Pairs of sizes that a node needs to be equal."""
    if node.op_type == "GroupQueryAttention" and (size := shape_rules.head_size(node)) is not None:
        pasts = filter(None, map(operators.past_of, node.outputs))
        for shape in filter(None, map(facts.shape_of, pasts)):
            yield shape[-1], size
            # The CPU takes more room than the window too, and CUDA does not.
            if facts.attribute(node, "sliding_window_cache"):
                yield shape[-2], facts.attribute(node, "local_window_size")
    operands = (*operators.operands(node)[:2], *node.outputs[:1])
    shapes = [facts.shape_of(value) for value in operands]
    if len(shapes) < 3 or not (x := shapes[0]) or not (w := shapes[1]):
        return
    op, attr = operators.float_equivalent(node.op_type), facts.attribute
    if operators.is_channels_last(node) or node.op_type in _OTHER_WEIGHT_LAYOUTS:
        return
    if op == "Conv" and len(x) > 1 and len(w) > 1:
        yield x[1], w[1] * attr(node, "group", 1)
    elif op in ("ConvTranspose", "BatchNormalization", "InstanceNormalization") and len(x) > 1:
        yield x[1], w[0]
    elif op == "MatMul":
        yield x[-1], w[max(len(w) - 2, 0)]
    elif op == "Gemm":
        yield x[attr(node, "transA", 0) - 1], w[-attr(node, "transB", 0)]
    elif op in operators.RECURRENT or op == "LayerNormalization":
        yield x[-1], w[-1]
    elif op == "Reshape" and shapes[2] is not None:
        yield dims.product(x), dims.product(shapes[2])
    elif op in operators.ARITHMETIC:
        yield from (pair for pair in zip(x[::-1], w[::-1], strict=False) if 1 not in pair)
