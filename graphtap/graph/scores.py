"""What a tensor of class scores is: logits or probabilities, and along which axis."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphtap.errors import InputError
from graphtap.graph import dims, facts, topology
from graphtap.graph.axes import Axes
from graphtap.graph.shape_rules import operators

_REARRANGING = operators("Identity Cast Reshape Flatten Squeeze Unsqueeze Transpose")


@dataclass(frozen=True)
class Squashing:
    """A Softmax or LogSoftmax, and the nodes that only rearrange its result on the way out."""

    op: str
    logits: ir.Value
    own_axis: int
    between: tuple[ir.Node, ...]
    # The axis of the final tensor that it acted along, if that is still one axis.
    axis: int | None


def squashing(value: ir.Value) -> Squashing | None:
    """The softmax that `value` is the result of, if any."""
    between: list[ir.Node] = []
    node = value.producer()
    while node is not None and node.op_type in _REARRANGING:
        between.insert(0, node)
        node = topology.inputs_of(node)[0].producer()
    if node is None or node.domain or node.op_type not in ("Softmax", "LogSoftmax"):
        return None
    own = facts.attribute(node, "axis", -1)
    axis: int | None = own
    for step in between:
        axis = None if axis is None else _moved(step, axis)
    return Squashing(node.op_type, topology.inputs_of(node)[0], own, tuple(between), axis)


def _moved(node: ir.Node, axis: int) -> int | None:
    if node.op_type in ("Identity", "Cast"):
        return axis
    before, after = facts.shape_of(topology.inputs_of(node)[0]), facts.shape_of(node.outputs[0])
    if not before or not after:
        return None
    axis %= len(before)
    if node.op_type == "Transpose":
        return list(facts.attribute(node, "perm") or range(len(after))[::-1]).index(axis)
    inner = dims.product(before[axis + 1 :])
    same = (a for a, dim in enumerate(after) if dim == before[axis])
    return next((a for a in same if dims.product(after[a + 1 :]) == inner), None)


def class_axis(
    graph: ir.Graph, value: ir.Value, given: int | None = None, axes: Axes | None = None
) -> int:
    """The axis of classes: the softmax's if there is one, else that of the channels."""
    rank = facts.rank_of(value)
    if rank == 0 or (given is not None and rank is not None and not -rank <= given < rank):
        raise InputError(f"{value.name!r} has {rank} axes, so {given or 0} is not its class axis.")
    if given is not None:
        return given
    last = squashing(value)
    if last is not None and last.axis is not None:
        return last.axis
    if rank is None:
        raise InputError(
            f"the number of axes of {value.name!r} is known only at run time. Say which one holds "
            "the classes, with `class_axis`."
        )
    return (axes or Axes(graph)).channel_or_usual(value, rank)
