"""What a tensor of scores holds: logits, probabilities or sigmoids, and on which axes.

The answers look through every operator that only moves or converts data. The losses and metrics on
such a tensor are in `runs/metrics.py`, and as graphs in `autodiff/objectives.py`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir

from graphtap.errors import InputError
from graphtap.graph import facts, operators, topology
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.axes import Axes
from graphtap.graph.shapes.axis_links import links_of

# These keep every axis in its place.
_RETYPING = operators.IDENTITIES | operators.CONVERSIONS
# Their output holds elements of their first input: moved, picked, repeated or interpolated.
_SELECTING = (
    operators.PASS_THROUGH
    | operators.SLICES
    | operators.RESIZES
    | operators.named(
        "ArrayFeatureExtractor CenterCropPad Compress ConcatFromSequence DepthToSpace "
        "GatherElements GatherND GridSample Optional OptionalGetElement Pad ReverseSequence "
        "SequenceAt SequenceErase SpaceToDepth SplitToSequence Tile TopK Trilu ZipMap"
    )
)
# Their output holds elements of the inputs at these places.
_JOINING = {
    **dict.fromkeys(("Concat", "SequenceConstruct", "FeatureVectorizer"), slice(None)),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), slice(0, 3, 2)),
    **dict.fromkeys(("SequenceInsert", "TensorScatter"), slice(2)),
    "Where": slice(1, 3),
}
# These average probabilities, as an ensemble does, and give probabilities.
_AVERAGING = operators.with_forms("AveragePool Clip GlobalAveragePool ReduceMean")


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
    is_sigmoid = _is_made_by(value, lambda node: node.op_type in operators.SIGMOIDS, _moved)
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
    return _is_made_by(value, _normalises, _mixed)


def _is_made_by(
    value: ir.Value, test: Callable[[ir.Node], bool], parts_of: Callable[[ir.Value], list[ir.Value]]
) -> bool:
    """Whether every way back through `parts_of` ends at a node that passes `test`."""
    pending, seen, found = [value], {value}, False
    while pending:
        tensor = pending.pop()
        if (node := tensor.producer()) is not None and test(node):
            found = True
            continue
        if not (parts := parts_of(tensor)):
            return False
        pending += [part for part in parts if part not in seen]
        seen.update(parts)
    return found


def _is_filler(value: ir.Value) -> bool:
    """Whether a tensor is a constant or an empty sequence, as joins and loops start from."""
    while (node := value.producer()) is not None and node.op_type in _SELECTING:
        value = topology.inputs_of(node)[0]
    is_blank = node is not None and node.op_type in ("ConstantOfShape", "SequenceEmpty")
    return is_blank or facts.constant_of(value) is not None


def _moved(value: ir.Value) -> list[ir.Value]:
    """The tensors whose elements `value` holds, if its producer only moves data."""
    node = value.producer()
    if node is None:
        return []
    op, inputs, place = (
        operators.float_equivalent(node.op_type),
        operators.operands(node),
        value.index() or 0,
    )
    if bodies := topology.subgraphs(node):
        # A loop's body gives its condition first.
        return [body.outputs[place + (op == "Loop")] for body in bodies]
    if op in _JOINING and facts.attribute(node, "reduction", "none") == "none":
        return [part for part in inputs[_JOINING[op]] if not _is_filler(part)]
    if op == "Einsum" and len(inputs) == 1:
        (subscripts,), result = operators.einsum_subscripts(node)
        return inputs if sorted(subscripts) == sorted(result) else []
    return inputs[:1] if op in _SELECTING and (place == 0 or op == "Split") else []


def _mixed(value: ir.Value) -> list[ir.Value]:
    """The tensors that `value` is picked from, or is an average or a multiple of."""
    node = value.producer()
    if node is None:
        return []
    op, inputs = operators.float_equivalent(node.op_type), operators.operands(node)
    varying = [part for part in inputs if facts.constant_of(part) is None]
    if op in ("Add", "Mean", "Sum"):
        return varying
    if op == "Mul":
        return varying if len(varying) == 1 else []
    is_scaled = op == "Div" and varying == inputs[:1]
    return inputs[:1] if is_scaled or op in _AVERAGING else _moved(value)


def _normalises(node: ir.Node) -> bool:
    """Whether a node's result sums to 1 over the classes."""
    inputs = topology.inputs_of(node)
    producers = [value.producer() for value in inputs]
    match node.op_type, producers:
        case "Exp", _:
            return _is_made_by(inputs[0], lambda maker: maker.op_type == "LogSoftmax", _moved)
        case "Div", [_, ir.Node(op_type="ReduceSum") as total]:
            return total.inputs[0] is inputs[0]
        case "Concat", [ir.Node(op_type="Sub") as rest, ir.Node(op_type="Sigmoid")]:
            # The two classes of a logistic regression.
            return rest.inputs[1] is inputs[1]
        case "SVMClassifier", _ if facts.attribute(node, "prob_a"):
            return True
        case "TreeEnsembleClassifier", _ if _holds_shares(node):
            return True
        case "Normalizer", _:
            return bool(facts.attribute(node, "norm") == "L1")
    transform = facts.attribute(node, "post_transform")
    is_softmax = operators.float_equivalent(node.op_type) == "Softmax"
    return is_softmax or transform in ("SOFTMAX", "LOGISTIC")


def _holds_shares(trees: ir.Node) -> bool:
    """Whether the leaves hold shares of the classes, as those of a random forest do."""
    weights = facts.attribute(trees, "class_weights") or [-1]
    is_plain = facts.attribute(trees, "post_transform", "NONE") == "NONE"
    has_offsets = any(facts.attribute(trees, "base_values") or ())
    return is_plain and not has_offsets and 0 <= min(weights) <= max(weights) <= 1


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


def _softmax_axis(value: ir.Value) -> int | None:
    """The axis of a tensor that a softmax acted along, before its result was moved or averaged."""
    if (last := final_softmax(value)) is not None:
        return last.axis
    # Each tensor goes with the axis of `value` that each of its own axes becomes.
    pending = [(value, {axis: axis for axis in range(facts.rank_of(value) or 0)})]
    seen = {value}
    while pending:
        tensor, becomes = pending.pop()
        if (last := final_softmax(tensor)) is not None and last.axis is not None:
            if (axis := becomes.get(last.axis % (facts.rank_of(tensor) or 1))) is not None:
                return axis
        elif (node := tensor.producer()) is not None:
            links = [pair for link in links_of(node) for pair in (link, link[::-1])]
            for part in _mixed(tensor) or (
                operators.operands(node) if node.op_type == "Exp" else []
            ):
                if part not in seen:
                    seen.add(part)
                    own = {i: j for (x, i), (y, j) in links if x is part and y is tensor}
                    pending.append((part, {i: becomes[j] for i, j in own.items() if j in becomes}))
    return None


def class_axis(
    graph: ir.Graph, value: ir.Value, given: int | None = None, axes: Axes | None = None
) -> int:
    """The axis of classes: the softmax's if there is one, else that of the channels."""
    rank = facts.rank_of(value)
    if rank == 0 or (given is not None and rank is not None and not -rank <= given < rank):
        raise InputError(f"{value.name!r} has {rank} axes, so {given or 0} is not its class axis.")
    if given is not None:
        return given
    if (axis := _softmax_axis(value)) is not None:
        return axis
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
