"""A node's settings: its attributes and constant inputs, in one form for every opset."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.activations.node_kinds import kind_of
from graphtap.graph import facts, operators, topology
from graphtap.graph.kinds import Kind
from graphtap.graph.schemas import schema_of

# Their constant operands have no role but to be constants.
_ARITHMETIC = operators.COMMUTATIVE.difference(operators.FORMS) | {"Sub", "Div", "Where"}
_NAMES = {"W": "weight", "B": "bias", "C": "bias", "Scale": "scale", "Y": "exponent"}
# These attributes only say how data is stored, or do not affect inference.
_IGNORED = {"transA", "transB", "stash_type", "allowzero", "momentum", "saturate", "seed"}
LARGEST_EPSILON = 0.011
# Constants of more elements than this are weights, too long to print.
_MAX_SETTING_SIZE = 8
_SETTINGS = {"scales", "roi", "min", "max", "constant_value", "exponent"}


def settings_of_node(run: ModelRun, node: ir.Node) -> dict[str, Any]:
    """A node's settings by name. An input has the name of its attribute in older opsets."""
    opset = run.tapped.graph.opset_imports.get(node.domain, 1)
    schema = schema_of(node.op_type, node.domain, opset)
    defaults = [a.default_value for a in schema.attributes.values()] if schema else []
    attributes = [ir.serde.deserialize_attribute(a) for a in defaults if a.name]
    found: dict[str, Any] = {}
    for attr in (*attributes, *node.attributes.values()):
        if attr.type != ir.AttributeType.GRAPH and attr.name not in _IGNORED:
            value = attr.value.numpy() if attr.type == ir.AttributeType.TENSOR else attr.value
            found[attr.name] = value if isinstance(value, str) else np.asarray(value)
    formal = [item.name for item in schema.inputs] if schema else []
    for index, value in enumerate(node.inputs):
        if value is not None and run.tapped.kinds[value] is Kind.CONSTANT:
            array = run.constant(value)
            if array is not None and array.size:
                flipped = index < 2 and facts.attribute(node, f"trans{'AB'[index % 2]}")
                found[_input_name(node, index, formal)] = array.T if flipped else array
    found = _normalised(node, _dequantised(run, node, found))
    if node.op_type == "Conv" and "pads" in found:
        found["pads"] = found["pads"] + _zeros_before(run, node)
    return found


def _dequantised(run: ModelRun, node: ir.Node, found: dict[str, Any]) -> dict[str, Any]:
    """For an integer product, its settings with the weight and the bias as real numbers."""
    if node.op_type not in ("QLinearConv", "QLinearMatMul", "QGemm"):
        return found
    inputs = (facts.input_at(node, index) for index in (1, 3, 4, 5))
    constant = run.tapped.constants(node)
    input_scale, weight, scale, zero = (
        run.constant(x) if x and x in constant else None for x in inputs
    )
    found = {name: x for name, x in found.items() if name in node.attributes or name == "group"}
    if input_scale is None or weight is None or scale is None:
        return found
    # Scales go with the output channels, which are a kernel's first axis and a matrix's last.
    flipped = node.op_type == "QLinearConv" or facts.attribute(node, "transB")
    real = (
        (weight.T if flipped else weight).astype(np.float32) - (0 if zero is None else zero)
    ) * scale
    found["weight"] = real.T if node.op_type == "QLinearConv" else real
    if (bias := operators.operand(node, 2)) and (sums := run.constant(bias)) is not None:
        found["bias"] = sums.astype(np.float32) * (input_scale * scale)
    return found


def _zeros_before(run: ModelRun, conv: ir.Node) -> Any:
    """The padding that a Pad node does for a convolution, which other exporters fold into it."""
    pad = topology.inputs_of(conv)[0].producer()
    settings = settings_of_node(run, pad) if pad is not None and pad.op_type == "Pad" else {}
    zeros = settings.get("mode") == "constant" and not np.any(
        settings.get("constant_value", settings.get("value"))
    )
    if not zeros or "pads" not in settings or "axes" in settings:
        return 0
    return settings["pads"].reshape(2, -1)[:, 2:].ravel()


def _input_name(node: ir.Node, index: int, formal: list[str]) -> str:
    if node.op_type in _ARITHMETIC:
        return "constant"
    # A quantised product has scales and zero points among its first inputs too.
    role = "weight" if index == 0 else operators.weight_role(node, index)
    if role and kind_of(node) in ("MatMul", "Conv") and index < 3:
        return role
    name = formal[index] if index < len(formal) else (index and role) or f"input {index}"
    return "table" if name == "data" else _NAMES.get(name, name)


def _normalised(node: ir.Node, found: dict[str, Any]) -> dict[str, Any]:
    """The settings with defaults filled in and axes made positive, so that they compare well."""
    x = facts.input_at(node, 0)
    rank = None if x is None else facts.rank_of(x)
    for name in ("axis", "axes"):
        if rank and name in found and node.op_type != "Unsqueeze":
            found[name] = np.sort(found[name].ravel() % rank).reshape(found[name].shape)
    if node.op_type == "Gemm" and facts.input_at(node, 2) is None:
        found.pop("beta", None)
    if rank and kind_of(node) in operators.WINDOWED:
        ones = np.ones(max(rank - 2, 0), np.int64)
        found = {"strides": ones, "dilations": ones} | found
        if found.get("auto_pad") in ("NOTSET", "VALID", None):
            found["auto_pad"] = "NOTSET"
            found.setdefault("pads", np.tile(ones * 0, 2))
    return found


def is_weight(name: str, value: Any) -> bool:
    """Whether a setting is a weight, which is described in words, and not printed."""
    if not isinstance(value, np.ndarray) or name in _SETTINGS:
        return False
    return value.size > _MAX_SETTING_SIZE or (value.size > 1 and measure.is_float(value))


def with_bodies(run: ModelRun, nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """The nodes, and before each the nodes of its branches or body that work on data."""
    for node in nodes:
        for graph in topology.subgraphs(node):
            yield from filter(run.tapped.is_work, topology.all_nodes(graph))
        yield node


def epsilon_of(norm: ir.Node) -> float:
    # ONNX Runtime's own normalisations of a sum have BERT's default.
    default = 1e-12 if norm.op_type.startswith(("Skip", "Embed")) else 1e-5
    return float(facts.attribute(norm, "epsilon", default))


def epsilons(run: ModelRun, nodes: Iterable[ir.Node]) -> list[tuple[ir.Node, float]]:
    """The epsilons of some nodes: attributes of normalisations, and small added constants."""
    found = []
    for node in with_bodies(run, nodes):
        if "Norm" in node.op_type and node.op_type != "LpNormalization":
            found.append((node, epsilon_of(node)))
        elif node.op_type == "Add":
            for array in map(facts.constant_of, run.tapped.constants(node)):
                small = array is not None and measure.is_float(array) and array.size == 1
                if array is not None and small and 0 <= array.item() < LARGEST_EPSILON:
                    found.append((node, float(array.item())))
    return found


def format_setting(value: Any) -> str:
    if isinstance(value, str):
        return value
    items = [f"{x:.6g}" if isinstance(x, float) else str(x) for x in value.ravel().tolist()]
    return items[0] if len(items) == 1 else f"[{', '.join(items)}]"
