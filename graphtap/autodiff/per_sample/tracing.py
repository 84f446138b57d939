"""Follows the samples forwards through a graph, and finds the nodes that mix them.

`Axes` finds the likely axis of samples from links in both directions. Per-sample gradients need a
proof, so every node after a weight must be known to treat each sample by itself.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import attribute, int_argument, rank_of, shape_of
from graphtap.graph.operators import named, with_forms
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.dims import Dim, Shape


class SampleAxis(NamedTuple):
    """An axis whose size is `outer` × samples × `inner`."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1

    def agrees_with(self, other: SampleAxis) -> bool:
        """Whether two axes of one size give the same positions to each sample."""
        return self.axis == other.axis and (self.outer == other.outer or self.inner == other.inner)


class Combined(NamedTuple):
    """A tensor in which `node` has put samples together. A plain sum of them `is_sum`."""

    node: ir.Node
    is_sum: bool = False


# None is a tensor that all samples share.
Samples: TypeAlias = SampleAxis | Combined | None

_ELEMENTWISE = (
    operators.UNARY
    | operators.BROADCASTING
    | operators.ACTIVATIONS
    | operators.IDENTITIES
    | operators.CASTS
    | named("DequantizeLinear Expand IsInf IsNaN QuantizeLinear Shrink SwiGLU")
)
# They work along the axis that their attribute `axis` names, with this default.
_ALONG_AXIS = dict.fromkeys(named("Concat GatherElements ScatterElements Split"), 0)
_ALONG_AXIS |= dict.fromkeys(named("Hardmax LogSoftmax LpNormalization Softmax TopK"), -1)
# All their inputs that have samples have them first, and so has their first output.
_SAMPLES_FIRST = operators.ATTENTION | operators.FUSED_EMBEDDINGS
_SAMPLES_FIRST |= with_forms("DeformConv GridSample RotaryEmbedding")
# If these lose the axis of samples, then they have mixed the samples' numbers.
_MIXING = operators.REDUCTIONS | operators.SOFTMAXES | operators.PRODUCTS | operators.BATCH_WIDE
_MIXING |= operators.CHANNEL_NORMS | operators.LAYER_NORMS | operators.ARITHMETIC
_MIXING |= named("CumSum LpNormalization MeanVarianceNormalization")
_KEEP_A_SUM = operators.MOVES | named("Add Cast Neg ReduceSum Sub Sum")


class SampleTrace:
    """Where each tensor has its samples.

    `likely` has the axes that the model shows, by tensor name. They are taken for inputs, for
    constants that are repeated for each sample, and where the trace is lost before any weight, as
    in the index arithmetic of a mask. `after_weights` are the tensors that need a proof.
    """

    def __init__(
        self, graph: ir.Graph, likely: Mapping[str, int], after_weights: Collection[ir.Value]
    ) -> None:
        self._likely, self._after_weights = likely, after_weights
        self._found: dict[ir.Value, Samples] = {v: self._assumed(v) for v in graph.inputs}
        self._trace(graph)

    def __getitem__(self, value: ir.Value | None) -> Samples:
        return None if value is None else self._found.get(value)

    def _assumed(self, value: ir.Value) -> Samples:
        axis = self._likely.get(topology.name_of(value))
        return None if axis is None or rank_of(value) is None else SampleAxis(axis)

    def _trace(self, graph: ir.Graph) -> None:
        for node in graph:
            self._found.update(zip(node.outputs, self._of_outputs(node), strict=False))

    def _of_outputs(self, node: ir.Node) -> Sequence[Samples]:
        if node.op_type in ("If", "Loop") and not node.domain:
            return self._of_branches(node) if node.op_type == "If" else self._of_loop(node)
        unread = operators.UNREAD_INPUT.get(node.op_type)
        given = {i: s for i, x in enumerate(node.inputs) if i != unread and (s := self[x])}
        if not given:
            return [self._assumed(y) for y in node.outputs]
        if combined := [s for s in given.values() if isinstance(s, Combined)]:
            mixed = next((s for s in combined if not s.is_sum), None)
            stays = len(combined) == len(given) and self._keeps_a_sum(node, given)
            return [mixed or Combined(combined[0].node, stays)] * len(node.outputs)
        axes = {i: s for i, s in given.items() if isinstance(s, SampleAxis)}
        return [self._of_output(node, y, axes) for y in node.outputs]

    def _of_output(self, node: ir.Node, y: ir.Value, given: Mapping[int, SampleAxis]) -> Samples:
        first, *others = (_followed(node, i, at, y) for i, at in given.items())
        if first is not None and all(other and first.agrees_with(other) for other in others):
            return first
        floats = any(facts.is_float(x) for x in topology.inputs_of(node) if self[x])
        if y in self._after_weights or (floats and node.op_type in _MIXING):
            return Combined(node, is_sum=node.op_type == "ReduceSum" and list(given) == [0])
        return self._assumed(y)

    def _keeps_a_sum(self, node: ir.Node, sums: Collection[int]) -> bool:
        """Whether a node is linear in its inputs `sums`, and adds no weight to them."""
        others = (x for i, x in enumerate(node.inputs) if i not in sums)
        # Div is not among them, since a mean would make each row depend on the batch's size.
        linear = node.op_type in _KEEP_A_SUM or (node.op_type == "Mul" and len(sums) == 1)
        return linear and not any(x in self._after_weights for x in others)

    def _of_branches(self, node: ir.Node) -> list[Samples]:
        branches = topology.subgraphs(node)
        for branch in branches:
            self._trace(branch)
        pairs = zip(*(branch.outputs for branch in branches), strict=True)
        return self._controlled(node, node.inputs, [_common(node, self._of(p)) for p in pairs])

    def _of_loop(self, node: ir.Node) -> list[Samples]:
        body = attribute(node, "body")
        carried, before = self._of(node.inputs[2:]), None
        while carried != before:
            self._found.update(zip(body.inputs[2:], carried, strict=False))
            self._trace(body)
            pairs = zip(carried, self._of(body.outputs[1:]), strict=False)
            before, carried = carried, [_common(node, pair) for pair in pairs]
        stacked = [
            s._replace(axis=s.axis + 1) if isinstance(s, SampleAxis) else _common(node, [s])
            for s in self._of(body.outputs[1 + len(carried) :])
        ]
        return self._controlled(node, [*node.inputs[:2], body.outputs[0]], carried + stacked)

    def _controlled(
        self, node: ir.Node, controls: Iterable[ir.Value | None], results: list[Samples]
    ) -> list[Samples]:
        """The results of an If or a Loop, unless the samples together decide what it runs."""
        return [Combined(node)] * len(results) if any(self._of(controls)) else results

    def _of(self, values: Iterable[ir.Value | None]) -> list[Samples]:
        return [self[value] for value in values]


def _common(node: ir.Node, alternatives: Iterable[Samples]) -> Samples:
    """The samples of a tensor that is one of several, as `node` decides."""
    found = [s for s in alternatives if s is not None]
    if combined := [s for s in found if isinstance(s, Combined)]:
        return Combined(combined[0].node)
    axes = [s for s in found if isinstance(s, SampleAxis)]
    return next(iter(axes), None) if all(s.agrees_with(axes[0]) for s in axes) else Combined(node)


def _followed(node: ir.Node, index: int, at: SampleAxis, y: ir.Value) -> SampleAxis | None:
    """Where output `y` has the samples of an input, or None if it may mix them."""
    x = node.inputs[index]
    source, target = None if x is None else shape_of(x), shape_of(y)
    if not source or not target or node.op_type in operators.BATCH_WIDE or not facts.is_tensor(y):
        return None
    if node.op_type in operators.RESHAPES:
        return _reshaped(at, source, target) if index == 0 else None
    op = operators.float_equivalent(node.op_type)
    if operators.operand(node, index) is not x:
        # A quantised or fused form has its operands in other places.
        index = next((i for i in range(len(node.inputs)) if operators.operand(node, i) is x), index)
    if op in operators.RECURRENT:
        axis = _through_recurrent(node, index, at.axis, y)
    elif y is node.outputs[0] or op in ("MaxPool", "Split", "TopK", "LayerNormalization"):
        axis = _axis_after(node, op, index, at.axis, source, target)
    else:
        axis = None
    return None if axis is None else at._replace(axis=axis)


def _reshaped(at: SampleAxis, source: Shape, target: Shape) -> SampleAxis | None:
    """A reshape keeps the number of elements before the samples, and the number after them."""
    before = dims.product([*source[: at.axis], at.outer])
    after = dims.product([at.inner, *source[at.axis + 1 :]])
    count = dims.divide_exactly(source[at.axis], at.outer * at.inner)
    for axis, size in enumerate(target):
        outer = dims.divide_exactly(before, dims.product(target[:axis]))
        inner = dims.divide_exactly(after, dims.product(target[axis + 1 :]))
        if count is not None and inner is None and outer is not None:
            inner = dims.divide_exactly(size, outer * count)
        elif count is not None and outer is None and inner is not None:
            outer = dims.divide_exactly(size, inner * count)
        if outer is not None and inner is not None:
            splittable = isinstance(outer, int) or isinstance(inner, int)
            return SampleAxis(axis, outer, inner) if splittable else None
    return None


def _through_recurrent(node: ir.Node, index: int, axis: int, y: ir.Value) -> int | None:
    batch_first = attribute(node, "layout", 0)
    if index not in (0, 4, 5, 6) or axis != (0 if batch_first or index == 4 else 1):
        return None
    return 0 if batch_first else 2 if y is node.outputs[0] else 1


def _axis_after(
    node: ir.Node, op: str, index: int, axis: int, source: Shape, target: Shape
) -> int | None:
    """The output's axis that continues `axis` of an input, if its positions are kept apart."""
    rank = len(source)
    if op in _ELEMENTWISE:
        return axis + len(target) - rank
    if op in ("MatMul", "Gemm", "Einsum"):
        return _through_product(node, op, index, axis, rank, len(target))
    if op == "Gather":
        along = attribute(node, "axis", 0) % (rank_of(topology.inputs_of(node)[0]) or 1)
        if index:
            return int(along + axis)
        return None if axis == along else axis if axis < along else axis + len(target) - rank
    if op in _ALONG_AXIS:
        return None if axis == attribute(node, "axis", _ALONG_AXIS[op]) % rank else axis
    if op == "GatherND":
        return axis if axis < attribute(node, "batch_dims", 0) or index else None
    if op in operators.LAYER_NORMS:
        apart = rank == len(target) and axis < attribute(node, "axis", -1) % rank
        return axis if apart else None
    if op in _SAMPLES_FIRST:
        return 0 if axis == 0 else None
    if index:
        return None
    if op == "Transpose":
        return list(attribute(node, "perm") or range(rank)[::-1]).index(axis)
    if op in operators.REDUCTIONS | operators.ARG_REDUCTIONS:
        by_attribute = op in operators.ARG_REDUCTIONS
        listed = [attribute(node, "axis", 0)] if by_attribute else int_argument(node, 1, "axes")
        reduced = {a % rank for a in listed or range(rank)}
        dropped = sum(a < axis for a in reduced) if len(target) < rank else 0
        return None if axis in reduced else axis - dropped
    return axis if len(target) == rank and _leaves_alone(node, op, axis, source, target) else None


def _leaves_alone(node: ir.Node, op: str, axis: int, source: Shape, target: Shape) -> bool:
    """Whether a node that keeps the rank of its first input does nothing along one of its axes."""
    rank, same_size = len(source), source[axis] == target[axis]
    if op in operators.SPATIAL - named("MaxRoiPool RoiAlign"):
        return axis == 0 and not attribute(node, "training_mode", 0)
    if op in operators.RESIZES:
        return same_size and attribute(node, "coordinate_transformation_mode", "")[:3] != "tf_"
    if op == "Slice":
        usual = list(range(len(facts.argument(node, 1) or source)))
        axes = int_argument(node, 3, default=usual)
        forwards = set(int_argument(node, 4, default=[1]) or ()) == {1}
        return (same_size and forwards) or (axes is not None and _is_not_among(axis, axes, rank))
    if op == "Pad":
        pads, axes = facts.argument(node, 1), int_argument(node, 3, default=list(range(rank)))
        if pads is None or axes is None:
            return False
        return all(n == 0 for a, n in zip(axes * 2, pads, strict=False) if a % rank == axis)
    if op in ("CumSum", "CumProd"):
        return _is_not_among(axis, int_argument(node, 1) or [axis], rank)
    if op == "MeanVarianceNormalization":
        return _is_not_among(axis, attribute(node, "axes", [0, 2, 3]), rank)
    return (op == "Tile" and same_size) or (op == "Trilu" and axis < rank - 2)


def _is_not_among(axis: int, axes: Iterable[int], rank: int) -> bool:
    return all(a % rank != axis for a in axes)


def _through_product(
    node: ir.Node, op: str, index: int, axis: int, rank: int, result_rank: int
) -> int | None:
    if op == "Einsum":
        terms, result = operators.einsum_subscripts(node)
        own = operators.einsum_axes(terms[index], rank)
        found = operators.einsum_axes(result, result_rank).find(own[axis])
        return found if found >= 0 and own.count(own[axis]) == 1 else None
    if index > 1:
        return axis + result_rank - rank
    if attribute(node, "transBatchA", 0) or attribute(node, "transBatchB", 0) or rank < 2:
        return None
    if attribute(node, "transB" if index else "transA", 0) and axis >= rank - 2:
        axis = 2 * rank - 3 - axis
    other = operators.operand(node, 1 - index)
    if axis == rank - 1 - index or other is None or rank_of(other) is None:
        return None
    return min(axis, rank - 2) if rank_of(other) == 1 else axis + result_rank - rank
