"""Sizes for a model's dynamic dimensions, when no input gives them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.graph import facts, operators
from graphtap.graph.shapes import dims, solver
from graphtap.graph.shapes.dims import Dim, Sym

# Where a fixed size holds for a range of inputs, as after a strided convolution, these are meant.
_USUAL = (224, 256, 384, 512, 299, 227, 112, 128, 96, 64, 32, 28, 3000, 16000)
_IMAGE_SIDES = (256, 288, 64, 512, 640, 1024, 1)
# These pack or transpose the weight of their float equivalent.
_OTHER_WEIGHT_LAYOUTS = operators.PACKED_MATMULS | {"FusedMatMul", "DynamicQuantizeLSTM"}
_LENGTHS = (512, 576, 1, 64, 256, 1024, 3000, 16000)


def dynamic_dims(source: Source) -> dict[str, tuple[ir.Value, int]]:
    """Each dynamic dimension by name, with an input and the axis where it has it."""
    found: dict[str, tuple[ir.Value, int]] = {}
    for value in source.standard.graph.inputs:
        for axis, dim in enumerate(facts.shape_of(value) or ()):
            if isinstance(dim, Sym):
                found.setdefault(str(dim), (value, axis))
    return found


def batch_dims(source: Source) -> list[str]:
    """The names of the dynamic dimensions that count samples."""
    dynamic = dynamic_dims(source).items()
    return [name for name, (value, axis) in dynamic if source.axes.batch(value) == axis]


def chosen_sizes(source: Source, given: Mapping[str, int]) -> dict[str, int]:
    """The sizes that the user gave, under the model's names. `batch` stands for any batch size."""
    known, sizes = dynamic_dims(source), {}
    for name, size in given.items():
        names = [name] if name in known else batch_dims(source) if name == "batch" else []
        if not names:
            has = f"It has: {listing(known, 12)}." if known else "All its sizes are fixed."
            raise InputError(f"{source.name} has no dynamic dimension {name!r}. {has}")
        sizes.update(dict.fromkeys(names, size))
    return sizes


def required_sizes(source: Source, known: Mapping[str, int]) -> dict[str, int]:
    """`known`, and the sizes that the weights leave no choice about."""
    sizes = {**dict.fromkeys(batch_dims(source), 1), **source.sizes, **known}
    pairs = (pair for node in source.standard.graph for pair in _equal_sizes(node))
    constraints = dict.fromkeys(solver.Constraint("equal", a, b) for a, b in pairs if a != b)
    return solver.required(constraints, sizes, dynamic_dims(source).keys(), _USUAL)


def _equal_sizes(node: ir.Node) -> Iterator[tuple[Dim, Dim]]:
    """Pairs of sizes that a node needs to be equal."""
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


def candidate_sizes(source: Source, given: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Sizes for every dynamic dimension, the likeliest first."""
    fixed, dynamic = required_sizes(source, given), dynamic_dims(source)
    usual = {name: _usual(name, *where) for name, where in dynamic.items() if name not in fixed}
    free = [name for name, size in usual.items() if size > 1 and not _terms(name, dynamic)]
    tried = []
    images = any(len(facts.shape_of(dynamic[name][0]) or ()) > 3 for name in free)
    for size in (None, *(_IMAGE_SIDES if images else _LENGTHS)):
        sizes = fixed | usual | (dict.fromkeys(free, size) if size else {})
        for name in usual:
            # Exporters name the length of a mask `past_sequence_length + sequence_length`.
            if terms := _terms(name, dynamic):
                sizes[name] = sum(sizes.get(t) or (int(t) if t.isdecimal() else 0) for t in terms)
                if terms[-1] == "1" and "sequence_length" in sizes:
                    sizes[name] += sizes["sequence_length"] - 1
        if sizes not in tried:
            tried.append(sizes)
            yield sizes


def _terms(name: str, known: Mapping[str, object]) -> list[str]:
    """The summands of a dimension that is named like a sum of others, or else nothing."""
    terms = [term.strip() for term in name.split("+")]
    return terms if len(terms) > 1 and all(t in known or t.isdecimal() for t in terms) else []


def _usual(name: str, value: ir.Value, axis: int) -> int:
    """A likely size for a dynamic dimension, from its name and its input."""
    shape = facts.shape_of(value) or ()
    words = f"{name} {value.name}".lower()
    if "past" in name.lower():
        return 0
    if len(shape) == 3 and isinstance(shape[0], int) and re.search(r"state|\b[hc]\d?\b", words):
        # A recurrent state is layers × samples × width.
        return 1
    if "channel" in name.lower():
        return 3
    if not facts.is_float(value) and value.dtype != ir.DataType.UINT8:
        return 16
    if len(shape) == 4 and "past" not in words:
        others = shape[:axis] + shape[axis + 1 :]
        return 3 if axis == 1 and 3 not in others and 1 not in others[1:] else 224
    if len(shape) <= 2 and re.search("audio|wav|sample|speech|signal|input_values", words):
        return 16000
    return 16
