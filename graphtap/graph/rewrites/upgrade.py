"""Raises a model's opset without changing what it computes or what its tensors are called.

ONNX's own converter copies the weights, refuses some graphs and changes the results of others.
Most versions of an operator only add types or options; each one that does more has a step here.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir

from graphtap.errors import ModelError
from graphtap.graph import facts, operators, topology
from graphtap.graph.builder import Builder, Tensor, origin_of
from graphtap.graph.facts import DataType, attribute
from graphtap.graph.rewrites import legacy
from graphtap.graph.schemas import schema_of

Step = Callable[[Builder, ir.Node], Sequence[Tensor] | None]
_STEPS: dict[str, list[tuple[int, Step]]] = defaultdict(list)


def upgrade(model: ir.Model, opset: int) -> None:
    """Bring the default domain to at least `opset`, in place. Facts stay true."""
    current = model.opset_imports[""]
    if current >= opset:
        return
    if current < 9 and any(node.op_type == "Scan" for node in topology.all_nodes(model.graph)):
        # Its step slices at sizes that are known only at run time.
        opset = max(opset, 11)
    model.opset_imports[""] = opset
    upgrade_nodes(Builder(model.graph), list(model.graph), current)


def upgrade_nodes(b: Builder, nodes: Sequence[ir.Node], current: int) -> None:
    """Bring the last nodes of the builder's graph from opset `current` to the builder's."""
    if current >= b.opset:
        return
    for node in nodes:
        for inner in topology.subgraphs(node):
            with b.inside(inner):
                upgrade_nodes(b, list(inner), current)
        steps = sorted(_STEPS.get(node.op_type, ()), key=lambda step: step[0])
        due = [step for version, step in steps if current < version <= b.opset]
        rewrite_node(b, node, [*due, _check] if node.domain == "" else [])


def _check(b: Builder, node: ir.Node) -> None:
    """Refuse an attribute that the new version lacks. It would be dropped, or stop the runtime."""
    schema = schema_of(node.op_type, "", b.opset)
    if schema is not None and (lost := node.attributes.keys() - schema.attributes.keys()):
        _refuse(node, f"its attribute {min(lost)!r} no longer exists")


def _refuse(node: ir.Node, why: str) -> NoReturn:
    raise ModelError(
        f"this request needs a newer opset than the model's, and {node.op_type} node "
        f"{origin_of(node)!r} cannot be upgraded: {why}. Export the model with a newer opset."
    )


def rewrite_node(b: Builder, node: ir.Node, steps: Sequence[Step]) -> None:
    """Move `node` to the end of its graph, changed by `steps` or replaced by what one returns."""
    with b.naming(topology.name_of(node), origin_of(node)):
        for step in steps:
            if (results := step(b, node)) is not None:
                b.replace(node, results)
                return
    b.graph.append(node)


def rewrite_nodes(graph: ir.Graph, step_for: Callable[[ir.Node], Step | None]) -> None:
    """Apply each standard node's step, if it has one, in place and innermost graphs first."""
    standard = (node for node in topology.all_nodes(graph) if node.domain == "")
    steps = {node: [step] for node in standard if (step := step_for(node)) is not None}
    if not steps:
        return
    b = Builder(graph)
    for inner in list(topology.all_graphs(graph))[::-1]:
        with b.inside(inner):
            for node in list(inner):
                rewrite_node(b, node, steps.get(node, []))


def _step(version: int, *ops: str) -> Callable[[Step], Step]:
    def register(step: Step) -> Step:
        for op in ops:
            _STEPS[op].append((version, step))
        return step

    return register


def _input(b: Builder, node: ir.Node, index: int = 0) -> Tensor:
    return b[topology.inputs_of(node)[index]]


def _set_input(node: ir.Node, index: int, tensor: Tensor | None) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, None if tensor is None else tensor.value)


def _set(node: ir.Node, **attrs: Any) -> None:
    for name, value in attrs.items():
        node.attributes[name] = ir.convenience.convert_attribute(name, value)


def _to_inputs(version: int, ops: Sequence[str], **dtypes: DataType | None) -> None:
    """Register a step that turns attributes into inputs 1, 2, …. A type of None is input 0's."""

    @_step(version, *ops)
    def step(b: Builder, node: ir.Node) -> None:
        for index, (name, dtype) in enumerate(dtypes.items(), 1):
            if name in node.attributes:
                value = attribute(node, name)
                del node.attributes[name]
                if value == [] and name in ("axes", "split"):
                    # As an attribute, an empty list is the default. As an input, it is not.
                    continue
                value = [value] if name == "k" else value
                _set_input(node, index, b.const(value, dtype or topology.inputs_of(node)[0].dtype))


_INT = DataType.INT64
_to_inputs(9, ["Upsample"], scales=DataType.FLOAT)
_to_inputs(10, ["Slice"], starts=_INT, ends=_INT, axes=_INT)
_to_inputs(10, ["TopK"], k=_INT)
_to_inputs(11, ["Clip"], min=None, max=None)
_to_inputs(11, ["Pad"], pads=_INT, value=None)
_to_inputs(13, ["Squeeze", "Unsqueeze", "ReduceSum"], axes=_INT)
_to_inputs(13, ["Split"], split=_INT)
_to_inputs(18, sorted(operators.REDUCTIONS - {"ReduceSum", *operators.FORMS}), axes=_INT)
for _op, (_version, _replacement) in legacy.REPLACEMENTS.items():
    _step(_version, _op)(_replacement)


@_step(9, "BatchNormalization")
def _batch_normalization(b: Builder, node: ir.Node) -> list[Tensor] | None:
    spatial = node.attributes.pop("spatial", None)
    if spatial is None or spatial.value:
        return None
    if len(topology.outputs_of(node)) > 1:
        _refuse(node, "it is in training mode and not spatial")
    x, scale, bias, mean, variance = (b[value] for value in topology.inputs_of(node))
    return [(x - mean) / (variance + _epsilon(node)).op("Sqrt") * scale + bias]


@_step(14, "BatchNormalization")
def _batch_normalization_in_training(b: Builder, node: ir.Node) -> list[Tensor] | None:
    """Before opset 14, having more outputs than one meant training mode."""
    if len(node.outputs) == 1:
        return None
    x, *rest = (b[value] for value in topology.inputs_of(node))
    attrs: dict[str, Any] = dict(node.attributes)
    if len(topology.outputs_of(node)) == 1:
        return [x.op("BatchNormalization", *rest, **attrs)]
    results = b.ops("BatchNormalization", 3, x, *rest, training_mode=1, **attrs)
    rows = x.reshape([x.size(0), x.size(1), -1])
    mean = rows.mean([0, 2], keepdims=True)
    variance = ((rows - mean) * (rows - mean)).mean([0, 2])
    # The runtime saves the inverse of the deviation in the place of the variance.
    return [*results, mean.reshape([-1]), 1 / (variance + _epsilon(node)).op("Sqrt")]


def _epsilon(node: ir.Node) -> float:
    return float(attribute(node, "epsilon", 1e-5))


@_step(9, "MeanVarianceNormalization")
def _mean_variance_normalization(b: Builder, node: ir.Node) -> list[Tensor]:
    x, axes = _input(b, node), [0, 1, 2, 3] if attribute(node, "across_channels") else [0, 2, 3]
    centred = x - x.mean(axes, keepdims=True)
    if not attribute(node, "normalize_variance", 1):
        return [centred]
    return [centred / (centred * centred).mean(axes, keepdims=True).op("Sqrt")]


@_step(10, "Dropout")
def _dropout_with_float_mask(b: Builder, node: ir.Node) -> list[Tensor]:
    return [_input(b, node), _input(b, node).zeros_like()]


@_step(12, "Dropout")
def _dropout(b: Builder, node: ir.Node) -> list[Tensor]:
    """Before opset 12 it never drops, and the runtime leaves its mask empty, not full."""
    x = _input(b, node)
    return [x, b.full(x.shape, False, DataType.BOOL)]


@_step(10, "Upsample")
def _upsample(b: Builder, node: ir.Node) -> list[Tensor] | None:
    node.op_type = "Resize"
    return [_resized(node, _input(b, node), _input(b, node, 1), "floor")] if b.opset >= 11 else None


@_step(11, "Resize")
def _resize(b: Builder, node: ir.Node) -> list[Tensor]:
    """Before opset 11, the runtime rounds down on axes that it enlarges and up on the others."""
    x, scales = _input(b, node), _input(b, node, 1)
    known = scales.constant
    if attribute(node, "mode", "nearest") != "nearest" or (known is not None and known.min() >= 1):
        return [_resized(node, x, scales, "floor")]
    if known is not None and known.max() <= 1:
        return [_resized(node, x, scales, "ceil")]
    smaller = _resized(node, x, scales.op("Min", 1.0), "ceil")
    # A Resize that keeps the shape is a plain copy, whatever its scales. If any axis shrank, the
    # whole was no copy, and doubling a spare axis keeps the second half from being one.
    spare = b.where(scales.reduce("ReduceMin", keepdims=True) < 1, 2.0, 1.0)
    larger = b.concat([spare, scales.op("Max", 1.0)], 0)
    return [_resized(node, smaller.unsqueeze([0]), larger, "floor").op("Gather", 0)]


def _resized(node: ir.Node, x: Tensor, scales: Tensor, rounding: str) -> Tensor:
    roi = None if x.b.opset >= 13 else np.zeros(0, np.float32)
    how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
    return x.op("Resize", roi, scales, mode=attribute(node, "mode"), **how)


@_step(13, "Resize")
def _resize_without_placeholders(b: Builder, node: ir.Node) -> None:
    """Inputs that did not apply had to be given, as empty tensors."""
    if attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize":
        _set_input(node, 1, None)
    scales = facts.input_at(node, 2)
    if scales is not None and facts.shape_of(scales) == (0,):
        _set_input(node, 2, None)


@_step(11, "Scatter")
def _scatter(b: Builder, node: ir.Node) -> None:
    node.op_type = "ScatterElements"


@_step(13, "Softmax", "LogSoftmax", "Hardmax")
def _softmax(b: Builder, node: ir.Node) -> list[Tensor] | None:
    """Before opset 13, these act on all axes from `axis` on, as one."""
    x, axis = _input(b, node), attribute(node, "axis", 1)
    if axis == -1 or (x.rank is not None and axis == x.rank - 1):
        _set(node, axis=-1)
        return None
    return [x.op("Flatten", axis=axis).op(node.op_type, axis=-1).reshape_like(x)]


@_step(16, "RoiAlign")
def _roi_align(b: Builder, node: ir.Node) -> None:
    _set(node, coordinate_transformation_mode="output_half_pixel")


@_step(18, "Split")
def _split(b: Builder, node: ir.Node) -> None:
    if facts.input_at(node, 1) is None:
        _set(node, num_outputs=len(node.outputs))


@_step(20, "GridSample")
def _grid_sample(b: Builder, node: ir.Node) -> None:
    _set(node, mode=attribute(node, "mode", "bilinear").removeprefix("bi"))


@_step(20, "DFT")
def _dft(b: Builder, node: ir.Node) -> None:
    _set_input(node, 2, b.const(attribute(node, "axis", 1)))
    node.attributes.pop("axis", None)


@_step(21, "GroupNormalization")
def _group_normalization(b: Builder, node: ir.Node) -> None:
    """Before opset 21, the scale and the bias have one entry for each group, not each channel."""
    groups = attribute(node, "num_groups")
    for index in (1, 2):
        each = _input(b, node, index).reshape([groups, 1])
        _set_input(node, index, each.expand([1, _input(b, node).size(1) // groups]).reshape([-1]))
