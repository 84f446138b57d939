"""What a tensor of scores holds: logits, probabilities or sigmoids, and on which axes.

The answers look through every operator that only moves or converts data. The losses and metrics on
such a tensor are in `runs/metrics.py`, and as graphs in `autodiff/objectives.py`.
"""

from __future__ import annotations

import enum
from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from graphtap.errors import InputError
from graphtap.graph import facts, operators, topology
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.axes import Axes

# These keep every axis in its place.
_RETYPING = operators.IDENTITIES | operators.CONVERSIONS
# Their output holds some of their input's elements, moved, repeated or interpolated.
_SELECTING = (
    operators.PASS_THROUGH
    | operators.SLICES
    | operators.RESIZES
    | operators.named("Tile GatherElements GatherND Compress DepthToSpace SpaceToDepth")
)
# These pick or average probabilities, as an ensemble does, and give probabilities.
_MIXING = _SELECTING | operators.with_forms("AveragePool Clip GlobalAveragePool ReduceMean")


class ScoreKind(enum.Enum):
    """What the numbers in a tensor of scores are."""

    # Also log-probabilities and regression outputs: nothing in the graph bounds them.
    LOGITS = enum.auto()
    # They sum to 1 over the classes.
    PROBABILITIES = enum.auto()
    # Each class has a probability of its own.
    SIGMOIDS = enum.auto()


def score_kind(value: ir.Value) -> ScoreKind:
    if holds_probabilities(value):
        return ScoreKind.PROBABILITIES
    node, _ = _producer_behind(value, _SELECTING)
    is_sigmoid = node is not None and node.op_type in operators.SIGMOIDS
    return ScoreKind.SIGMOIDS if is_sigmoid else ScoreKind.LOGITS


def _producer_behind(
    value: ir.Value, skipped: Collection[str]
) -> tuple[ir.Node | None, list[ir.Node]]:
    """The nearest node before `value` that is not `skipped`, and the nodes after it, in order."""
    between: list[ir.Node] = []
    node = value.producer()
    while node is not None and node.op_type in skipped:
        between.insert(0, node)
        node = topology.inputs_of(node)[0].producer()
    return node, between


@dataclass(frozen=True)
class FinalSoftmax:
    """A Softmax or LogSoftmax, and the nodes that only pass its result on to a tensor."""

    op: str
    node: ir.Node
    # The axis attribute of `node`.
    own_axis: int
    # Whether it acts on all axes from its own on, as one, as it did before opset 13.
    flattens: bool
    between: tuple[ir.Node, ...]
    # The axis of the final tensor that it acted along, if that is still one axis.
    axis: int | None


def final_softmax(value: ir.Value) -> FinalSoftmax | None:
    """The softmax that `value` is the result of, if any."""
    node, between = _producer_behind(value, operators.PASS_THROUGH)
    if node is None or node.op_type not in operators.SOFTMAXES:
        return None
    flattens = (
        facts.attribute(node, "opset", topology.graph_of(node).opset_imports.get("", 13)) < 13
    )
    own = facts.attribute(node, "axis", 1 if flattens and not node.domain else -1)
    axis: int | None = _first_long_axis(node.outputs[0], own) if flattens else own
    for step in between:
        axis = None if axis is None else _axis_after(step, axis)
    op = operators.float_equivalent(node.op_type)
    return FinalSoftmax(op, node, own, flattens, tuple(between), axis)


def _first_long_axis(value: ir.Value, first: int) -> int:
    shape = facts.shape_of(value)
    if not shape:
        return first
    return next((a for a in range(first % len(shape), len(shape)) if shape[a] != 1), first)


def holds_probabilities(value: ir.Value) -> bool:
    """Whether a tensor is made of softmaxes, or of other results that sum to 1."""
    pending, seen = [value], {value}
    while pending:
        node = pending.pop().producer()
        if node is None:
            return False
        if not _normalises(node):
            parts = _mixed(node)
            if not parts:
                return False
            pending += [part for part in parts if part not in seen]
            seen.update(parts)
    return True


def _mixed(node: ir.Node) -> list[ir.Value]:
    """The tensors that `node` picks from, averages or scales, if that is all that it does."""
    varying = [value for value in topology.inputs_of(node) if facts.constant_of(value) is None]
    if node.op_type == "If":
        return [value for branch in topology.subgraphs(node) for value in branch.outputs]
    if node.op_type in ("Add", "Concat", "Mean", "Sum"):
        return varying
    if node.op_type == "Mul":
        return varying if len(varying) == 1 else []
    scaled = node.op_type == "Div" and varying == [node.inputs[0]]
    return topology.inputs_of(node)[:1] if scaled or node.op_type in _MIXING else []


def _normalises(node: ir.Node) -> bool:
    """Whether a node's result sums to 1 over the classes."""
    inputs = topology.inputs_of(node)
    producers = [value.producer() for value in inputs]
    match node.op_type, producers:
        case "Exp", _:
            last = final_softmax(inputs[0])
            return last is not None and last.op == "LogSoftmax"
        case "Div", [_, ir.Node(op_type="ReduceSum") as total]:
            return total.inputs[0] is inputs[0]
        case "Concat", [ir.Node(op_type="Sub") as rest, ir.Node(op_type="Sigmoid")]:
            # The two classes of a logistic regression.
            return rest.inputs[1] is inputs[1]
        case "Normalizer", _:
            return bool(facts.attribute(node, "norm") == "L1")
    transform = facts.attribute(node, "post_transform")
    is_softmax = operators.float_equivalent(node.op_type) == "Softmax"
    return is_softmax or transform in ("SOFTMAX", "LOGISTIC")


def _axis_after(node: ir.Node, axis: int) -> int | None:
    """Where an axis of a node's input is in its output. None if it was split or merged."""
    if node.op_type in _RETYPING:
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
    last = final_softmax(value)
    if last is not None and last.axis is not None:
        return last.axis
    if rank is None:
        raise InputError(
            f"the number of axes of {value.name!r} is known only at run time. Say which one holds "
            "the classes, with `class_axis`."
        )
    return (axes or Axes(graph)).channel_or_usual(value, rank)


def label_axis(axes: Axes, value: ir.Value) -> int:
    """The axis of a tensor of scores along which a loss counts its samples.

    Where the graph shows no sample axis, the labels decide: they come with the samples first, and
    are laid over the tensor in that order.
    """
    axis = axes.batch(value)
    return 0 if axis is None else axis
