"""Finds where a tensor hides positions of others, and with which of its values.

A few trial values stand for the tensor's entries. They are carried through the element-wise
operators that masks are built with, to a softmax, a product with activations, or a fused operator.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import Array, DataType, attribute, rank_of
from graphtap.graph.kinds import Kind
from graphtap.graph.padding.mask import HIDING
from graphtap.graph.shapes.axis_links import Axis

# Their output holds values of their first input.
COPYING = (operators.PASS_THROUGH | operators.SLICES) | operators.named("Tile GatherND Trilu Pad")
_SUMMARIES = operators.named("ReduceSum ReduceMax ReduceMin ReduceMean ReduceL1")
_FORMULAS: dict[str, Callable[..., Array]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Div": np.divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sign": np.sign,
    "Sub": np.subtract,
    "Sum": np.add,
    "Where": np.where,
    "Xor": np.logical_xor,
}
_MOST_VALUES = 4
_DEEPEST = 24


class Role(enum.Enum):
    """What a node does with a mask."""

    # It is among the scores of a softmax.
    SCORES = enum.auto()
    # A fused attention broadcasts it over samples × heads × queries × keys.
    BIAS = enum.auto()
    # A fused operator takes it as flags, with the samples first and the keys last.
    FLAGS = enum.auto()
    # A fused or recurrent operator takes it as one length for each sample.
    LENGTHS = enum.auto()
    # It multiplies activations, puts a constant in their place, or keeps them from a maximum.
    ERASES = enum.auto()


@dataclass(frozen=True)
class Use:
    """A node at which a mask hides positions."""

    role: Role
    node: ir.Node
    # The tensor in which the mask has arrived.
    value: ir.Value
    # The trial values that hide a position.
    hidden: frozenset[float]
    # The axes of activations that the operator itself lays the mask along.
    along: tuple[Axis, ...] = ()


@dataclass(frozen=True)
class _Carried:
    """What a tensor holds where the mask has each trial value."""

    # Trial values × possibilities. There are several where a causal mask, say, has joined.
    values: Array
    # It has passed a comparison, so the mask may be token ids or features.
    compared: bool = False
    # It has been added to activations, which count as 0.
    scored: bool = False
    # It has been reduced over some axis.
    summarised: bool = False


@dataclass
class MaskUses:
    """The uses of one tensor as a mask."""

    uses: list[Use] = field(default_factory=list)
    # A layer computes with its values, as with any feature.
    is_data: bool = False
    # It chooses between two tensors, as an inpainting mask does, and so hides nothing.
    blends: bool = False
    # It is summed, as for a masked mean.
    is_counted: bool = False


def lengths_input(node: ir.Node) -> tuple[ir.Value | None, int]:
    """The input that gives a node each sample's length, and what to add to it."""
    op = operators.float_equivalent(node.op_type)
    if op in operators.RECURRENT:
        return operators.operand(node, 4), 0
    if op == "GroupQueryAttention":
        return facts.input_at(node, 5), 1
    if op == "Attention" and not node.domain:
        return facts.input_at(node, 6), 0
    flags = _flags_input(node)
    return flags if flags is not None and rank_of(flags) == 1 else None, 0


def _flags_input(node: ir.Node) -> ir.Value | None:
    if operators.projects_input(node):
        return operators.operand(node, 3)
    if node.op_type in operators.FUSED_EMBEDDINGS:
        return operators.operand(node, 7)
    return facts.input_at(node, 4) if node.op_type == "MultiHeadAttention" else None


def _bias_input(node: ir.Node) -> ir.Value | None:
    places = {"Attention": 5 if node.domain else 3, "MultiHeadAttention": 5}
    place = (places | {"GroupQueryAttention": 10}).get(node.op_type)
    return None if place is None else facts.input_at(node, place)


def token_axes_read(node: ir.Node) -> tuple[Axis, ...]:
    """The axes of a fused or recurrent node's inputs that its mask describes."""
    first = topology.inputs_of(node)[0]
    if node.op_type in operators.RECURRENT:
        return ((first, 1 if attribute(node, "layout", 0) else 0),)
    own_keys = operators.projects_input(node) or node.op_type in operators.FUSED_EMBEDDINGS
    keys = [] if own_keys else [v for v in node.inputs[1:3] if v is not None]
    return tuple((v, 2 if rank_of(v) == 4 else 1) for v in keys or [first] if (rank_of(v) or 0) > 1)


class UseFinder:
    """Traces tensors through the `nodes` of a graph, which are in forward order."""

    def __init__(self, nodes: Sequence[ir.Node], kinds: Mapping[ir.Value, Kind]) -> None:
        self._nodes, self._kinds = nodes, kinds
        self._known: dict[ir.Value, Array | None] = {}

    def __call__(self, start: ir.Value, trials: Sequence[float]) -> MaskUses:
        self._trials, self._found = np.array(trials, float), MaskUses()
        self._is_wide = facts.is_float(start) and (rank_of(start) or 0) > 2
        self._carried = {start: _Carried(self._trials[:, None], start.producer() is not None)}
        with np.errstate(all="ignore"):
            for node in self._nodes:
                if node.op_type == "If":
                    self._leave_branches(node)
                is_reached = any(value in self._carried for value in node.inputs)
                if is_reached and (result := self._step(node)) is not None:
                    outputs = node.outputs if node.op_type == "Split" else node.outputs[:1]
                    self._carried.update(dict.fromkeys(outputs, result))
        return self._found

    def _leave_branches(self, node: ir.Node) -> None:
        for branch in topology.subgraphs(node):
            for made, value in zip(branch.outputs, node.outputs, strict=False):
                if made in self._carried:
                    self._carried[value] = self._carried[made]

    def _step(self, node: ir.Node) -> _Carried | None:
        """Record what a node does with the mask, and return what its output carries."""
        op, inputs = operators.float_equivalent(node.op_type), operators.operands(node)
        first = self._carried.get(inputs[0])
        if op in _FORMULAS:
            return self._elementwise(node, op, inputs)
        if op in ("Concat", "ScatterND"):
            return next((self._carried[v] for v in inputs[::-1] if v in self._carried), None)
        if op in operators.ATTENTION | operators.FUSED_EMBEDDINGS | operators.RECURRENT:
            self._fused(node)
        if op == "MatMul" and self._weighted_sum(node, inputs):
            return None
        if op in operators.PRODUCTS:
            read = (self._carried[value] for value in inputs[:2] if value in self._carried)
            self._found.is_data |= any(not (each.compared or each.scored) for each in read)
        if first is None:
            return None
        if op in operators.CASTS and node.outputs[0].dtype == DataType.BOOL:
            return replace(first, values=(first.values != 0).astype(float), compared=True)
        if op in _SUMMARIES and not first.scored:
            self._found.is_counted = True
            return replace(first, summarised=True)
        if op == "ReduceMax" and first.scored and not self._is_wide:
            self._record(Role.ERASES, node, inputs[0], first.values <= HIDING)
        if op in operators.SOFTMAXES and first.scored:
            axis = attribute(node, "axis", -1) % (rank_of(inputs[0]) or 1)
            along = ((inputs[0], axis),) if rank_of(inputs[0]) else ()
            self._record(Role.SCORES, node, inputs[0], first.values <= HIDING, along)
        if op == "Clip":
            low, high = (self._bound(node, k, name) for k, name in ((1, "min"), (2, "max")))
            return replace(first, values=np.clip(first.values, low, high))
        return first if op in COPYING else None

    @staticmethod
    def _bound(node: ir.Node, index: int, name: str) -> float:
        given = (facts.argument(node, index, name) or [None])[0]
        return given if isinstance(given, int | float) else -np.inf if index == 1 else np.inf

    def _record(
        self, role: Role, node: ir.Node, value: ir.Value, hides: Array, along: tuple[Axis, ...] = ()
    ) -> None:
        hidden = frozenset(self._trials[hides.all(1)].tolist())
        if 0 < len(hidden) < len(self._trials):
            self._found.uses.append(Use(role, node, value, hidden, along))

    def _fused(self, node: ir.Node) -> None:
        roles = {
            _flags_input(node): Role.FLAGS,
            _bias_input(node): Role.BIAS,
            lengths_input(node)[0]: Role.LENGTHS,
        }
        for value, role in roles.items():
            if value is None or (carried := self._carried.get(value)) is None:
                continue
            if role is Role.LENGTHS:
                hides = (carried.values + lengths_input(node)[1] <= 0) & carried.summarised
            elif role is Role.BIAS and value.dtype != DataType.BOOL:
                hides = carried.values <= HIDING
            else:
                hides = carried.values == 0
            self._record(role, node, value, hides, token_axes_read(node))

    def _weighted_sum(self, node: ir.Node, inputs: Sequence[ir.Value]) -> bool:
        """Whether a product sums activations over the real tokens: N×1×T by N×T×D."""
        carried, shape = self._carried.get(inputs[0]), facts.shape_of(inputs[0]) or ()
        if carried is None or carried.scored or len(shape) != 3 or shape[1] != 1:
            return False
        if rank_of(inputs[1]) != 3 or not self._is_activation(inputs[1]):
            return False
        self._record(Role.ERASES, node, inputs[0], carried.values == 0, ((inputs[1], 1),))
        return True

    def _elementwise(self, node: ir.Node, op: str, inputs: Sequence[ir.Value]) -> _Carried | None:
        carried = {value: self._carried[value] for value in inputs if value in self._carried}
        if self._is_wide and any(each.compared for each in carried.values()):
            # Features meet the mask that was made from them.
            carried = {value: each for value, each in carried.items() if each.compared}
        whole = [each for each in carried.values() if not each.summarised]
        if whole and len(whole) < len(carried):
            # A summary of the mask, such as "this row is all hidden", says nothing of one token.
            return whole[-1]
        if not carried:
            return None
        known = [carried[v].values if v in carried else self._possible(v) for v in inputs]
        unknown = [value for value, each in zip(inputs, known, strict=True) if each is None]
        scored = any(each.scored for each in carried.values())
        if op == "Where" and inputs[0] in carried:
            self._choice(node, inputs, carried[inputs[0]], unknown)
        elif op == "Mul" and unknown and not scored:
            if self._is_activation(unknown[0]):
                hides = next(iter(carried.values())).values == 0
                self._record(Role.ERASES, node, node.outputs[0], hides)
                return None
            # A learned vector takes the place of tokens, as in masked pretraining.
            self._found.blends |= rank_of(unknown[0]) == 1 or _is_vector(unknown[0])
        if unknown and op not in ("Add", "Sum", "Sub", "Min", "Where", "Mul", "Div"):
            return None
        neutral = np.full((1, 1), float(op in ("Mul", "Div")))
        return _Carried(
            _combined(op, [neutral if each is None else each for each in known]),
            op in operators.COMPARISONS or any(each.compared for each in carried.values()),
            scored or any(map(self._is_activation, unknown)),
            not whole,
        )

    def _choice(
        self, node: ir.Node, inputs: Sequence[ir.Value], mask: _Carried, unknown: list[ir.Value]
    ) -> None:
        if len(unknown) == 2 or any(map(_is_vector, inputs[1:])):
            self._found.blends = True
        elif unknown and self._is_activation(unknown[0]):
            hides = (mask.values == 0) == (unknown[0] is inputs[1])
            self._record(Role.ERASES, node, node.outputs[0], hides)

    def _is_activation(self, value: ir.Value) -> bool:
        is_data = self._kinds.get(value) is Kind.DATA and facts.is_float(value)
        return is_data and self._possible(value) is None

    def _possible(self, value: ir.Value, depth: int = 0) -> Array | None:
        """The few values that a constant or another mask holds where it hides nothing, as a row."""
        if value not in self._known:
            found = self._derived(value, depth) if depth < _DEEPEST else None
            if found is not None:
                found = np.unique(found)
                found = found[found > HIDING] if (found > HIDING).any() else found
            fits = found is not None and 0 < found.size <= _MOST_VALUES
            self._known[value] = found[None] if found is not None and fits else None
        return self._known[value]

    def _derived(self, value: ir.Value, depth: int) -> Array | None:
        if (constant := facts.constant_of(value)) is not None:
            return constant.astype(float)
        node = value.producer()
        is_flags = value.is_graph_input() and not facts.is_float(value)
        if value.dtype == DataType.BOOL or is_flags:
            return np.array([0.0, 1.0])
        if node is None:
            return None
        if node.op_type == "ConstantOfShape":
            return np.asarray(attribute(node, "value", 0.0), float)
        if node.op_type not in COPYING and node.op_type not in _FORMULAS:
            return None
        inputs = topology.inputs_of(node)[: 1 if node.op_type in COPYING else None]
        known = [row for v in inputs if (row := self._possible(v, depth + 1)) is not None]
        if len(known) < len(inputs):
            return None
        if node.op_type in COPYING:
            return np.append(known[0], 0) if node.op_type == "Trilu" else known[0]
        return _combined(node.op_type, known)


def _is_vector(value: ir.Value) -> bool:
    """Whether a tensor is a stored vector of floats, perhaps with axes of size 1 before it."""
    while (node := value.producer()) is not None and node.op_type in COPYING:
        value = topology.inputs_of(node)[0]
    *leading, last = facts.shape_of(value) or [1]
    is_stored = facts.is_float(value) and facts.stored_tensor(value) is not None
    return is_stored and last != 1 and all(size == 1 for size in leading)


def _combined(op: str, operands: Sequence[Array]) -> Array:
    """An operator's results for every combination of its operands' possibilities."""
    picks = np.meshgrid(*(np.arange(each.shape[1]) for each in operands))
    columns = [each[:, pick.ravel()] for each, pick in zip(operands, picks, strict=True)]
    formula = _FORMULAS[op]
    is_variadic = op in ("Sum", "Max", "Min")
    result = functools.reduce(formula, columns) if is_variadic else formula(*columns)
    return np.unique(np.nan_to_num(result.astype(float)), axis=1)[:, : _MOST_VALUES**2]
