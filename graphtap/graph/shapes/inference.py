"""Infers types, symbolic shapes and small contents for every value of a graph.

Gradients skip work wherever these facts allow, so a fact must hold on every run. No existing source
gives that. The `value_info` that models carry is often stale. ONNX's inference gives up in silence,
and finds no rank for 293 of MiniLM's 637 tensors. onnx-shape-inference 0.4 takes `Add([A], [B])` to
have the size A, which is wrong where A is 1.

So `shape_rules` covers the operators whose sizes ONNX loses, and ONNX is asked about the others,
one node at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import onnx
import onnx_ir as ir

from graphtap.graph import operators
from graphtap.graph.facts import (
    DataType,
    attribute,
    constant_of,
    copy_facts,
    describe_constant,
    input_at,
    is_tensor,
    set_facts,
    shape_of,
    stored_tensor,
)
from graphtap.graph.protos import read_type, write_type
from graphtap.graph.schemas import schema_of
from graphtap.graph.shapes import dims, shape_rules
from graphtap.graph.shapes.constants import fold
from graphtap.graph.shapes.dims import Dim, Shape
from graphtap.graph.topology import inputs_of, name_of, subgraphs

# Gives the output types of a one-node model whose operator ONNX does not know.
Oracle = Callable[[onnx.ModelProto], Mapping[str, onnx.TypeProto]]


def infer(graph: ir.Graph, oracle: Oracle | None = None) -> None:
    """Record the facts of every value, in place.

    Input dimensions of one name have one size, as the standard says.
    """
    for value in graph.inputs:
        set_facts(value, _declared(value))
    Inference(graph.opset_imports, oracle).graph(graph)


def _declared(value: ir.Value) -> Shape | None:
    if value.shape is None:
        return None
    shape: list[Dim] = []
    for axis, dim in enumerate(value.shape):
        if isinstance(dim, int) and dim >= 0:
            shape.append(dim)
            continue
        if not is_tensor(value):
            # Each element of a sequence may have a size of its own.
            shape.append(dims.unknown())
            continue
        name = dim.value if isinstance(dim, ir.SymbolicDim) else None
        named = name and name not in ("-1", "None") and not name.startswith("?")
        shape.append(dims.symbol(name if named and name else f"{value.name}[{axis}]"))
    return tuple(shape)


def _merge(a: Shape | None, b: Shape | None) -> Shape | None:
    """The shape of a tensor that has one of two shapes: unknown wherever they differ."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else dims.unknown() for x, y in zip(a, b, strict=True))


class Inference:
    """Infers one node at a time, from the facts of its inputs."""

    def __init__(self, opsets: Mapping[str, int], oracle: Oracle | None = None) -> None:
        self.opsets = opsets
        self.oracle = oracle
        self._varying_axes: dict[ir.Value, set[int] | None] = {}

    def graph(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            assert value.const_value is not None
            describe_constant(value, value.const_value)
        for node in graph:
            self.node(node)

    def node(self, node: ir.Node) -> None:
        for value in node.outputs:
            set_facts(value, None)
        if node.domain == "" and node.op_type == "Constant":
            if (tensor := stored_tensor(node.outputs[0])) is not None:
                describe_constant(node.outputs[0], tensor)
        elif subgraphs(node):
            self._control_flow(node)
        elif node.domain not in ("", "ai.onnx.ml"):
            self._from_schema_or_oracle(node)
            if node.op_type == "GroupQueryAttention":
                for value, shape in zip(node.outputs[1:], shape_rules.caches(node), strict=False):
                    set_facts(value, shape)
        else:
            self._standard(node)

    def _standard(self, node: ir.Node) -> None:
        shapes: list[Shape] = []
        if node.op_type in shape_rules.RULES:
            try:
                found = shape_rules.RULES[node.op_type](node)
                shapes = found if isinstance(found, list) else [found]
            except (shape_rules.Unknown, ArithmeticError, LookupError, TypeError, ValueError):
                pass
        dtype = _plain_type(node) if shapes and not node.domain else None
        if dtype is None:
            self._from_schema_or_oracle(node)
        else:
            for value in node.outputs:
                value.type = dtype
        for value, shape in zip(node.outputs, shapes, strict=False):
            valid = all(not isinstance(dim, int) or dim >= 0 for dim in shape)
            set_facts(value, shape if valid else None)
        if len(node.outputs) == 1 and is_tensor(output := node.outputs[0]):
            set_facts(output, shape_of(output), fold(node))

    def _from_schema_or_oracle(self, node: ir.Node) -> None:
        """Infer through the operator's schema, or through the oracle where it has none."""
        symbols: dict[Dim, str] = {}
        types = {name_of(value): write_type(value, symbols) for value in inputs_of(node)}
        proto = ir.serde.serialize_node(node)
        opsets = [onnx.helper.make_opsetid(*item) for item in self.opsets.items()]
        schema = schema_of(node.op_type, node.domain, self.opsets.get(node.domain, 1))
        data = _constant_inputs(node)
        found: Mapping[str, onnx.TypeProto] = {}
        if schema is not None:
            found = _from_schema(schema, proto, types, data, opsets)
        if self.oracle is not None and (
            schema is None or not schema.has_type_and_shape_inference_function
        ):
            inputs = [onnx.helper.make_value_info(n, t) for n, t in types.items() if n not in data]
            outputs = [onnx.ValueInfoProto(name=name) for name in proto.output if name]
            graph = onnx.helper.make_graph([proto], "node", inputs, outputs, list(data.values()))
            found = self.oracle(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10))
        sizes = {name: dim for dim, name in symbols.items()}
        for value in node.outputs:
            if value.name in found:
                read_type(found[name_of(value)], value, sizes)
        exact = not sizes and all(shape_of(value) is not None for value in inputs_of(node))
        if not exact and node.op_type.endswith(("Attention", "WithState")):
            # Their rules add the length of a cache as 0 where it is not a number.
            for value in node.outputs[1:]:
                set_facts(value, tuple(dims.unknown() for _ in shape_of(value) or ()) or None)

    def _control_flow(self, node: ir.Node) -> None:
        match node.domain, node.op_type:
            case "", "If":
                self._branches(node)
            case "", "Loop":
                body = attribute(node, "body")
                for value, dtype in zip(body.inputs, (DataType.INT64, DataType.BOOL), strict=False):
                    value.type = ir.TensorType(dtype)
                    # The runtime makes these scalars, or vectors of one, as the body declares.
                    set_facts(value, () if value.shape is not None and not value.shape else None)
                self._iterate(node, node.inputs[2:], body.inputs[2:], body.outputs[1:])
            case "", "Scan" if self.opsets[""] > 8:
                self._scan(node)
            case "", "Scan":
                self.graph(body := attribute(node, "body"))
                for made, value in zip(body.outputs, node.outputs, strict=False):
                    value.type = made.type
            case "", "SequenceMap":
                body = attribute(node, "body")
                for given, value in zip(inputs_of(node), body.inputs, strict=False):
                    value.type = None if given.dtype is None else ir.TensorType(given.dtype)
                    shape = shape_of(given)
                    set_facts(value, shape and shape_rules.one_element(shape))
                self.graph(body)
                for made, value in zip(body.outputs, node.outputs, strict=False):
                    value.type = None if made.type is None else ir.SequenceType(made.type)
            case _:
                for inner in subgraphs(node):
                    self.graph(inner)

    def _branches(self, node: ir.Node) -> None:
        then, otherwise = attribute(node, "then_branch"), attribute(node, "else_branch")
        self.graph(then)
        self.graph(otherwise)
        condition = constant_of(inputs_of(node)[0])
        for value, a, b in zip(node.outputs, then.outputs, otherwise.outputs, strict=False):
            if condition is not None:
                copy_facts(a if condition.all() else b, value)
            else:
                value.type = a.type or b.type
                set_facts(value, _merge(shape_of(a), shape_of(b)))

    def _scan(self, node: ir.Node) -> None:
        body, count = attribute(node, "body"), attribute(node, "num_scan_inputs")
        states = len(node.inputs) - count
        axes = attribute(node, "scan_input_axes", [0] * count)
        length: Dim | None = None
        for given, value, axis in zip(
            node.inputs[states:], body.inputs[states:], axes, strict=False
        ):
            assert given is not None
            value.type, shape = given.type, list(shape_of(given) or [])
            set_facts(value, None)
            if shape:
                length = shape.pop(axis)
                set_facts(value, tuple(shape))
        self._iterate(node, node.inputs[:states], body.inputs[:states], body.outputs, length)

    def _iterate(
        self,
        node: ir.Node,
        initial: Sequence[ir.Value | None],
        carried: Sequence[ir.Value],
        results: Sequence[ir.Value],
        length: Dim | None = None,
    ) -> None:
        """Infer a loop's body again until the shapes that it carries stop changing."""
        settled = False
        while not settled:
            starts = []
            for given, value in zip(initial, carried, strict=False):
                assert given is not None
                value.type = given.type or value.type
                starts.append(self._without_varying(value, shape_of(given)))
                set_facts(value, starts[-1])
            self.graph(attribute(node, "body"))
            changes = [
                self._note_varying(value, start, shape_of(made))
                for value, start, made in zip(carried, starts, results, strict=False)
            ]
            settled = not any(changes)
        for given, value, made, final in zip(initial, carried, results, node.outputs, strict=False):
            assert given is not None
            final.type = made.type or value.type
            set_facts(final, self._without_varying(value, shape_of(given)))
        count = len(carried)
        axes = attribute(node, "scan_output_axes", [0] * (len(results) - count))
        for made, stacked, axis in zip(results[count:], node.outputs[count:], axes, strict=False):
            stacked.type, shape = made.type, shape_of(made)
            if shape is not None:
                # With no iterations, the runtime cannot know the dynamic sizes and makes them 0.
                sizes = [d if isinstance(d, int) or length else dims.unknown() for d in shape]
                sizes.insert(axis % (len(shape) + 1), length or dims.unknown())
                set_facts(stacked, tuple(sizes))

    def _without_varying(self, value: ir.Value, shape: Shape | None) -> Shape | None:
        axes = self._varying_axes.setdefault(value, set())
        if shape is None or axes is None:
            return None
        return tuple(dims.unknown() if i in axes else dim for i, dim in enumerate(shape))

    def _note_varying(self, value: ir.Value, before: Shape | None, after: Shape | None) -> bool:
        """Note the axes of a carried value that an iteration changes. True if any are new."""
        axes = self._varying_axes[value]
        if before is None or axes is None:
            return False
        if after is None or len(after) != len(before):
            self._varying_axes[value] = None
            return True
        changed = {i for i, (a, b) in enumerate(zip(before, after, strict=True)) if a != b}
        self._varying_axes[value] = axes | changed
        return not changed <= axes


def _plain_type(node: ir.Node) -> ir.TypeProtocol | None:
    """The output type of an operator that has a shape rule, or None to ask ONNX."""
    op = node.op_type
    if op == "Cast":
        return ir.TensorType(DataType(attribute(node, "to")))
    if op == "Shape":
        return ir.TensorType(DataType.INT64)
    if op in operators.COMPARISONS:
        return ir.TensorType(DataType.BOOL)
    if op in ("ConstantOfShape", "SequenceAt") or (op == "MaxPool" and len(node.outputs) > 1):
        return None
    source = input_at(node, 1 if op == "Where" else 0)
    return None if source is None else source.type


def _from_schema(
    schema: onnx.defs.OpSchema,
    node: onnx.NodeProto,
    types: dict[str, onnx.TypeProto],
    data: dict[str, onnx.TensorProto],
    opsets: list[onnx.OperatorSetIdProto],
) -> dict[str, onnx.TypeProto]:
    run = functools.partial(onnx.shape_inference.infer_node_outputs, opset_imports=opsets)
    failures = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)
    try:
        return run(schema, node, types, data)
    except failures:
        pass
    # Shapes that do not fit, as in a branch that these inputs never take, still leave the types.
    for proto in types.values():
        if proto.HasField("tensor_type"):
            proto.tensor_type.ClearField("shape")
    try:
        return run(schema, node, types)
    except failures:
        return {}


def check_node(node: ir.Node, opsets: Mapping[str, int]) -> None:
    """Raise ValueError if a standard node does not fit its schema or the facts of its inputs."""
    schema = schema_of(node.op_type, node.domain, opsets[node.domain])
    assert schema is not None
    symbols: dict[Dim, str] = {}
    types = {name_of(value): write_type(value, symbols) for value in inputs_of(node)}
    imports = [onnx.helper.make_opsetid(*item) for item in opsets.items()]
    try:
        onnx.shape_inference.infer_node_outputs(
            schema,
            ir.serde.serialize_node(node),
            types,
            _constant_inputs(node),
            opset_imports=imports,
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as cause:
        raise ValueError(" ".join(str(cause).split())) from cause


def _constant_inputs(node: ir.Node) -> dict[str, onnx.TensorProto]:
    return {
        name_of(value): onnx.numpy_helper.from_array(array, value.name)
        for value in inputs_of(node)
        if (array := constant_of(value)) is not None
    }
