"""Replaces the values of tensors by new inputs of the graph, or by expressions."""

from __future__ import annotations

import onnx_ir as ir

from graphtap.errors import InputError, listing
from graphtap.graph import facts, topology
from graphtap.graph.builder import Builder, Tensor, origin_of
from graphtap.graph.facts import DataType
from graphtap.graph.names import PATCH
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.axes import Axes
from graphtap.graph.shapes.inference import Oracle, infer
from graphtap.plan import EXPRESSION, PATCHED, Plan

# Put before the name of the value that a patch replaces, which may be an input.
UNPATCHED = "unpatched:"


def apply_patches(graph: ir.Graph, plan: Plan, oracle: Oracle | None = None) -> dict[str, str]:
    """Patch in place, and return the name of the new input of each patched tensor."""
    b, tensors, axes = Builder(graph), topology.values_by_name(graph), Axes(graph)
    # The axes are traced before any patch has changed the graph.
    channel_axes = {
        patch.tensor: _channel_axis(tensors[patch.tensor], axes, plan.channel_axis)
        for patch in plan.patches
        if patch.mode == "channels"
    }
    inputs = {}
    for patch in plan.patches:
        old = tensors[patch.tensor]
        owner, consumers = topology.graph_of(old), list(old.uses())
        dtype = DataType.INT64 if patch.mode == "channels" else old.dtype
        assert dtype is not None
        if patch.mode == "expression":
            given = b[tensors[PATCHED + patch.tensor]]
            own = f"{EXPRESSION}{PATCHED}{patch.tensor}"
            consumers = [use for use in consumers if origin_of(use.node) != own]
        else:
            given = b.value(PATCH + patch.tensor, ir.TensorType(dtype))
            graph.inputs.append(given.value)
            inputs[patch.tensor] = topology.name_of(given.value)
        with b.inside(owner), b.naming(f"patch/{patch.tensor}"):
            if patch.mode == "expression":
                new = given
            elif patch.mode == "channels":
                given.value.shape = ir.Shape([None])
                new = _zero_channels(b[old], given, channel_axes[patch.tensor])
            elif patch.mode == "broadcast":
                new = given.expand(b[old].shape).reshape(b[old].shape)
            else:
                if (shape := facts.shape_of(old)) is not None:
                    given.value.shape = ir.Shape([dims.declarable(dim) for dim in shape])
                new = given
            value = b.node("Identity", 1, new).outputs[0]
        for consumer, index in consumers:
            consumer.replace_input_with(index, value)
        owner.outputs[:] = [value if output is old else output for output in owner.outputs]
        rename(old, b.name(UNPATCHED + patch.tensor))
        value.name = patch.tensor
    try:
        graph.sort()
    except ValueError:
        names = [patch.tensor for patch in plan.patches if patch.mode == "expression"]
        raise InputError(
            f"a patch of {listing(map(repr, names))} reads a tensor that is computed from that "
            "patch. Run once for its value, and pass that through a placeholder."
        ) from None
    infer(graph, oracle)
    return inputs


def rename(value: ir.Value, name: str) -> None:
    """Rename a value, but not the tensor that an initializer shares with the source."""
    if not value.is_initializer():
        value.name = name
        return
    home, tensor = topology.graph_of(value), value.const_value
    del home.initializers[topology.name_of(value)]
    value.const_value = None
    value.name, value.const_value = name, tensor
    home.initializers.add(value)


def _channel_axis(value: ir.Value, axes: Axes, given: int | None) -> int:
    """The axis of a tensor's channels, counted from the end."""
    if not (rank := facts.rank_of(value)):
        raise InputError(f"{value.name!r} has no channel axis that is known before the run.")
    return (axes.channel_or_usual(value, rank) if given is None else given % rank) - rank


def _zero_channels(x: Tensor, channels: Tensor, axis: int) -> Tensor:
    ones = x.b.full([x.size(axis)], 1, DataType.FLOAT)
    # Gather refuses a channel that is out of range.
    zeros = ones.op("Gather", channels) * 0
    keep = ones.op("ScatterElements", channels, zeros).cast(DataType.BOOL)
    return x.b.where(keep.reshape([-1] + [1] * (-axis - 1)), x, 0)
