"""Raises a model's opset without changing what it computes or what its tensors are called.

ONNX's own converter copies the weights, refuses some graphs and changes the results of others.
Most versions of an operator only add types or options; each one that does more has a step here.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.graph import facts, shape_rules, topology
from graphtap.graph.builder import Builder, Tensor, origin_of
from graphtap.graph.facts import DataType, attribute

Step = Callable[[Builder, ir.Node], Sequence[Tensor] | None]
_STEPS: dict[str, list[tuple[int, Step]]] = defaultdict(list)


def upgrade(model: ir.Model, opset: int) -> None:
    """Bring the default domain to at least `opset`, in place. Facts stay true."""
    current = model.opset_imports[""]
    if current >= opset:
        return
    model.opset_imports[""] = opset
    b = Builder(model.graph)
    for graph in list(topology.all_graphs(model.graph)):
        with b.inside(graph):
            for node in list(graph):
                steps = sorted(_STEPS.get(node.op_type, ()), key=lambda step: step[0])
                due = [step for version, step in steps if current < version <= opset]
                rewrite_node(b, node, due if node.domain == "" else [])


def rewrite_node(b: Builder, node: ir.Node, steps: Sequence[Step]) -> None:
    """Move `node` to the end of its graph, changed by `steps` or replaced by what one returns."""
    with b.naming(topology.name_of(node), origin_of(node)):
        for step in steps:
            if (results := step(b, node)) is not None:
                b.replace(node, results)
                return
    b.graph.append(node)


def _step(version: int, *ops: str) -> Callable[[Step], Step]:
    def register(step: Step) -> Step:
        for op in ops:
            _STEPS[op].append((version, step))
        return step

    return register


def _set_input(node: ir.Node, index: int, tensor: Tensor | None) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, None if tensor is None else tensor.value)


def _set(node: ir.Node, **attrs: Any) -> None:
    for name, value in attrs.items():
        node.attributes[name] = ir.convenience.convert_attribute(name, value)


def _to_inputs(version: int, ops: Sequence[str], **dtypes: DataType | None) -> None:
    """Attributes become inputs 1, 2, …. A type of None is that of input 0."""

    @_step(version, *ops)
    def step(b: Builder, node: ir.Node) -> None:
        for index, (name, dtype) in enumerate(dtypes.items(), 1):
            if name in node.attributes:
                value = attribute(node, name)
                del node.attributes[name]
                value = [value] if name == "k" else value
                _set_input(node, index, b.const(value, dtype or topology.inputs_of(node)[0].dtype))


_INT = DataType.INT64
_to_inputs(9, ["Upsample"], scales=DataType.FLOAT)
_to_inputs(10, ["Slice"], starts=_INT, ends=_INT, axes=_INT)
_to_inputs(10, ["TopK"], k=_INT)
_to_inputs(11, ["Clip"], min=None, max=None)
_to_inputs(11, ["Pad"], pads=_INT, value=None)
_to_inputs(12, ["Dropout"], ratio=DataType.FLOAT)
_to_inputs(13, ["Squeeze", "Unsqueeze", "ReduceSum"], axes=_INT)
_to_inputs(13, ["Split"], split=_INT)
_to_inputs(18, sorted(shape_rules.REDUCTIONS - {"ReduceSum"}), axes=_INT)


@_step(9, "BatchNormalization")
def _batch_normalization(b: Builder, node: ir.Node) -> list[Tensor] | None:
    spatial = node.attributes.pop("spatial", None)
    if spatial is None or spatial.value:
        return None
    x, scale, bias, mean, variance = (b[value] for value in topology.inputs_of(node))
    return [(x - mean) / (variance + attribute(node, "epsilon", 1e-5)).op("Sqrt") * scale + bias]


@_step(10, "Upsample")
def _upsample(b: Builder, node: ir.Node) -> None:
    node.op_type = "Resize"
    if b.opset >= 11:
        _resize(b, node)


@_step(11, "Resize")
def _resize(b: Builder, node: ir.Node) -> None:
    scales = b[topology.inputs_of(node)[1]]
    _set_input(node, 1, b.const(np.zeros(0, np.float32)))
    _set_input(node, 2, scales)
    # Before opset 11, the runtime rounds down where it enlarges and up where it shrinks.
    known = scales.constant
    shrinks = known is not None and bool((known < 1).any())
    _set(
        node,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="ceil" if shrinks else "floor",
    )


@_step(11, "Scatter")
def _scatter(b: Builder, node: ir.Node) -> None:
    node.op_type = "ScatterElements"


@_step(13, "Softmax", "LogSoftmax", "Hardmax")
def _softmax(b: Builder, node: ir.Node) -> list[Tensor] | None:
    """Before opset 13, these act on all axes from `axis` on, as one."""
    x, axis = b[topology.inputs_of(node)[0]], attribute(node, "axis", 1)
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
