"""The nodes that can run on integers, in the groups that the runtime fuses.

The runtime turns a node into an integer kernel if its inputs come from DequantizeLinear nodes and,
but for a matrix product, its result goes to a QuantizeLinear. A ReLU in between is absorbed. Nodes
between two convolutions run on integers too, since going to float32 and back would cost more than
they do. All others stay in float32: quantising them would only add error.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from graphtap.analysis.precision.preparation import weight_of
from graphtap.analysis.precision.strategy import NODE, OUTPUT, Choice
from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import Array, DataType
from graphtap.graph.kinds import Kind
from graphtap.graph.topology import name_of

_STATIC_PRODUCTS = operators.named("Conv ConvTranspose Gemm MatMul")
_DYNAMIC_PRODUCTS = operators.named("Attention Conv Gemm LSTM MatMul")
_COMPUTING = operators.named("Add AveragePool Concat GlobalAveragePool LeakyRelu Mul Sigmoid")
MOVING_OPERATORS = operators.named(
    "DepthToSpace Flatten MaxPool Reshape Resize Slice Split Squeeze Transpose Unsqueeze"
)
# A smaller table is not worth its error.
_SMALLEST_TABLE = 2**14


class UnitKind(enum.Enum):
    PRODUCT = enum.auto()
    # Looks up embeddings. Its result lies on the grid of its table.
    TABLE = enum.auto()
    # Runs on integers only between other nodes that do.
    COMPUTING = enum.auto()
    # The same, but its result lies on the grid of its input.
    MOVING = enum.auto()


@dataclass
class Unit:
    """A node, the activations that it reads, and the results that would be quantised for it."""

    node: ir.Node
    kind: UnitKind
    inputs: list[str]
    outputs: list[str]

    def __post_init__(self) -> None:
        self.name = name_of(self.node)


@dataclass
class IntegerPlan:
    """The units that run on integers, and the tensors that are quantised for them."""

    units: list[Unit]
    # Quantised where they are made, so for every consumer.
    shared: set[str]
    # Quantised only for the products that read them, with the number of those.
    for_products: dict[str, int] = field(default_factory=dict)


def find_units(graph: ir.Graph, kinds: Mapping[ir.Value, Kind], dynamic: bool) -> list[Unit]:
    """In order, the nodes that run on integers if nothing is left out, and the `COMPUTING` ones
    that could."""
    found, on_grid = [], set[str]()
    for node in graph:
        data = [x for x in topology.inputs_of(node) if x.dtype == DataType.FLOAT]
        names = list(dict.fromkeys(name_of(x) for x in data if not x.is_initializer()))
        if node.outputs[0].dtype != DataType.FLOAT or kinds[node.outputs[0]] is not Kind.DATA:
            continue
        if _is_table(node):
            found.append(
                Unit(node, UnitKind.TABLE, [], [] if dynamic else [name_of(node.outputs[0])])
            )
        elif dynamic:
            if _is_dynamic_product(node):
                found.append(Unit(node, UnitKind.PRODUCT, names[:1], []))
        elif _is_static_product(node, kinds):
            ends = [name_of(_group_end(node))] if node.op_type == "Conv" else []
            found.append(Unit(node, UnitKind.PRODUCT, names, ends))
            on_grid.update(ends)
        elif (unit := _follower(node, names)) and on_grid.issuperset(unit.inputs):
            found.append(unit)
            on_grid.update(unit.outputs)
    return found


def _is_table(node: ir.Node) -> bool:
    table = facts.input_at(node, 0) if (node.domain, node.op_type) == ("", "Gather") else None
    stored = table.const_value if table is not None and table.is_initializer() else None
    return stored is not None and len(stored.shape) == 2 and stored.size >= _SMALLEST_TABLE


def _is_dynamic_product(node: ir.Node) -> bool:
    if node.op_type not in _DYNAMIC_PRODUCTS or topology.inputs_of(node)[0].is_initializer():
        return False
    if (node.op_type == "Attention") != bool(node.domain):
        return False
    weights = (1, 2) if node.op_type == "LSTM" else (1,)
    plain = _is_unscaled(node)
    return (
        all(weight_of(node, index) is not None for index in weights)
        and (node.op_type != "Gemm" or (plain and not facts.attribute(node, "transA")))
        and (
            node.op_type != "Conv"
            or facts.input_at(node, 2) is None
            or weight_of(node, 2) is not None
        )
    )


def _is_static_product(node: ir.Node, kinds: Mapping[ir.Value, Kind]) -> bool:
    if node.domain or node.op_type not in _STATIC_PRODUCTS:
        return False
    inputs = topology.inputs_of(node)
    if node.op_type == "MatMul":
        # Of other weights, the runtime's integer kernels take no scale for each column.
        shapes = [facts.shape_of(x) or () for x in inputs if x.is_initializer()]
        is_data = (kinds[x] is Kind.DATA for x in inputs if not x.is_initializer())
        return all(len(s) == 2 for s in shapes) and not inputs[0].is_initializer() and all(is_data)
    weights = (weight_of(node, index) for index in range(1, len(inputs)))
    weight = weight_of(node, 1)
    channels = weight is not None and weight.shape[output_axis(node)]
    has_rows = len(inputs) < 3 or facts.shape_of(inputs[2]) == (channels,)
    ungrouped = node.op_type != "ConvTranspose" or facts.attribute(node, "group", 1) == 1
    return has_rows and ungrouped and _is_unscaled(node) and all(x is not None for x in weights)


def _is_unscaled(node: ir.Node) -> bool:
    return all(facts.attribute(node, name, 1.0) == 1 for name in ("alpha", "beta"))


def _follower(node: ir.Node, names: list[str]) -> Unit | None:
    if node.domain or not names:
        return None
    outputs = topology.outputs_of(node)
    if node.op_type in MOVING_OPERATORS and all(value.dtype == DataType.FLOAT for value in outputs):
        is_exact = facts.attribute(node, "mode", "nearest") in ("nearest", "DCR", "CRD")
        first = [name_of(topology.inputs_of(node)[0])]
        return Unit(node, UnitKind.MOVING, first, list(map(name_of, outputs))) if is_exact else None
    # Of constants, only a single number is exact in int8.
    constants = (weight_of(node, index) for index in range(len(node.inputs)))
    if node.op_type not in _COMPUTING or any(x is not None and x.size > 1 for x in constants):
        return None
    return Unit(node, UnitKind.COMPUTING, names, [name_of(_group_end(node))])


def _group_end(node: ir.Node) -> ir.Value:
    """A node's result, after the identities and the ReLU that a quantiser absorbs."""
    value = node.outputs[0]
    while len(value.uses()) == 1 and not value.is_graph_output():
        [after] = value.consumers()
        bounds = [facts.input_at(after, index) for index in (1, 2)]
        is_clip = after.op_type == "Clip" and all(x is None or x.is_initializer() for x in bounds)
        if after.graph is not node.graph or not (is_clip or after.op_type in ("Identity", "Relu")):
            break
        value = after.outputs[0]
    return value


def plan_for(units: Sequence[Unit], choice: Choice) -> IntegerPlan:
    """What runs on integers once `choice` is left in float32."""
    able, on_grid = [], set[str]()
    for unit in units:
        if (NODE, unit.name) in choice:
            continue
        if unit.kind in (UnitKind.PRODUCT, UnitKind.TABLE) or on_grid.issuperset(unit.inputs):
            able.append(unit)
            if (OUTPUT, unit.name) not in choice:
                on_grid.update(unit.outputs)
    plan, read = IntegerPlan([], on_grid), set[str]()
    for unit in reversed(able):
        if unit.kind in (UnitKind.PRODUCT, UnitKind.TABLE) or not read.isdisjoint(unit.outputs):
            plan.units.append(unit)
            read.update(unit.inputs)
        else:
            on_grid.difference_update(unit.outputs)
    plan.units.reverse()
    for name in _product_inputs(plan.units):
        if name not in on_grid:
            plan.for_products[name] = plan.for_products.get(name, 0) + 1
    return plan


def _product_inputs(units: Sequence[Unit]) -> Iterator[str]:
    return (name for unit in units if unit.kind is UnitKind.PRODUCT for name in unit.inputs)


def output_axis(node: ir.Node) -> int:
    """The axis of a product's weight that has its output channels."""
    if node.op_type in ("ConvTranspose", "LSTM"):
        return 1
    return 0 if node.op_type == "Conv" or facts.attribute(node, "transB") else -1


def channel_rows(node: ir.Node, x: Array) -> Array:
    """A product's input, with a row for each place and a column for each channel."""
    last = np.moveaxis(x, 1, -1) if node.op_type == "Conv" else x
    return last.reshape(-1, last.shape[-1])


def spread_over_weight(node: ir.Node, shape: tuple[int, ...], numbers: Array) -> Array:
    """A number for each input channel, in a shape that broadcasts to the weight that meets it."""
    if node.op_type != "Conv":
        return numbers[None] if facts.attribute(node, "transB") else numbers[:, None]
    groups = facts.attribute(node, "group", 1)
    rows = np.repeat(numbers.reshape(groups, -1), shape[0] // groups, 0)
    return np.expand_dims(rows, tuple(range(2, len(shape))))
