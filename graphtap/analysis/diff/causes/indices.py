"""Traces a wrong index, mask or position back to the node that makes it.

Only floating-point activations are paired. Integers, booleans and whatever is computed from shapes
lie inside steps, and are called *auxiliary* here. One of them is the cause if B's step comes right
once it is given A's value. Both graphs are then walked back to where the values first differ.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.activations.recording import Recording
from graphtap.analysis.diff.causes.evidence import Finding, StepEvidence
from graphtap.analysis.diff.causes.node_settings import format_setting, settings_of_node
from graphtap.analysis.diff.causes.rerun import Rerun
from graphtap.analysis.diff.causes.setting_differences import setting_differences
from graphtap.errors import ModelError
from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import Array
from graphtap.graph.kinds import Kind
from graphtap.graph.topology import name_of

_MAX_TRIALS, _SHOWN = 6, 4
# Floats that are computed from shapes, such as rotary tables, agree up to this.
_ROUNDING = 1e-5


class _Side:
    """One side of a step, with the values of its auxiliary tensors."""

    def __init__(self, evidence: StepEvidence, index: int) -> None:
        self.rerun = Rerun(evidence, index)
        self.run, self._made = self.rerun.run, set(self.rerun.nodes)
        made = (value for node in self.rerun.nodes for value in topology.outputs_of(node))
        self.auxiliary = dict.fromkeys(filter(self._is_auxiliary, made))
        self._arrays: dict[str, Any] = {}

    def _is_auxiliary(self, value: ir.Value) -> bool:
        node = value.producer()
        if node is None or node.op_type == "Constant" or not facts.is_tensor(value):
            return False
        if operators.is_quantised_op(node.op_type) or value.dtype == ir.DataType.STRING:
            return False
        return not facts.is_float(value) or self.run.tapped.kinds[value] is Kind.SHAPE

    def compute(self) -> None:
        if self.auxiliary:
            self._arrays = self.rerun.compute(map(name_of, self.auxiliary))

    def array(self, value: ir.Value) -> Array | None:
        name = name_of(value)
        found = self._arrays.get(name, self.rerun.values.get(name))
        if found is None and self.run.tapped.kinds[value] is Kind.CONSTANT:
            return self.run.constant(value)
        return found if isinstance(found, np.ndarray) else None

    def maker(self, value: ir.Value) -> ir.Node | None:
        """The node of the step that computes a tensor. A source and a constant have none."""
        node = value.producer()
        return node if node in self._made and node and node.op_type != "Constant" else None

    def operands(self) -> list[ir.Value]:
        """What the nodes that compute activations read, besides other activations."""
        nodes = (n for n in self.rerun.segment.nodes if n.outputs[0] not in self.auxiliary)
        read = (value for node in nodes for value in topology.reads(node))
        kinds = self.run.tapped.kinds
        return [v for v in dict.fromkeys(read) if v in self.auxiliary or kinds[v] is Kind.CONSTANT]

    def unmoved(self, value: ir.Value) -> ir.Value:
        """The earliest tensor that `value` only reshapes, or casts without loss."""
        while (node := self.maker(value)) and node.op_type in operators.PASS_THROUGH:
            source = topology.inputs_of(node)[0]
            before, after = self.array(source), self.array(value)
            if before is None or after is None or not _equal(before.ravel(), after.ravel()):
                break
            value = source
        return value


def findings(evidence: StepEvidence) -> list[Finding]:
    """The findings about the node that makes a wrong auxiliary tensor, if the step has one."""
    if not isinstance(evidence.b.side, ModelRun) or not evidence.b.nodes:
        return []
    b = _Side(evidence, 1)
    if not b.auxiliary:
        return []
    try:
        if isinstance(evidence.a.side, Recording):
            return _against_recording(evidence.a.side.given, b)
        a = _Side(evidence, 0)
        a.compute()
        b.compute()
        wrong = _wrong_operand(a, b)
        return [] if wrong is None else _traced(a, b, *wrong, evidence.partners)
    except ModelError:
        return []


def _equal(a: Array | None, b: Array | None) -> bool:
    if a is None or b is None:
        return False
    if measure.is_float(a) or measure.is_float(b):
        return measure.error(a.squeeze(), b.squeeze()) < _ROUNDING
    return np.array_equal(a.squeeze(), b.squeeze())


def _fitted(array: Array | None, like: Array | None) -> Array | None:
    """A's `array` in the shape of B's, if it can take its place."""
    if array is None or like is None or measure.is_float(array) != measure.is_float(like):
        return None
    if array.squeeze().shape == like.squeeze().shape:
        return array.reshape(like.shape)
    try:
        return np.broadcast_to(array, np.broadcast_shapes(array.shape, like.shape)).copy()
    except ValueError:
        return None


def _against_recording(recorded: Mapping[str, Any], b: _Side) -> list[Finding]:
    """The first auxiliary tensor that differs from the one recorded under its name."""
    named = [value for value in b.auxiliary if isinstance(recorded.get(name_of(value)), np.ndarray)]
    if named:
        b.compute()
    for value in named:
        expected, found = recorded[name_of(value)], b.array(value)
        if found is not None and not _equal(expected, found):
            mends = value is b.rerun.end or b.rerun.agrees({name_of(value): expected})
            return [Finding(_values(expected, found), value.producer())] if mends else []
    return []


def _wrong_operand(a: _Side, b: _Side) -> tuple[ir.Value, ir.Value] | None:
    """A's and B's operand, where B's step is right if it takes A's."""
    if b.rerun.end in b.auxiliary:
        return a.rerun.end, b.rerun.end
    options: dict[ir.Value, list[tuple[ir.Value, Array]]] = {}
    for of_b in (value for value in b.operands() if value in b.auxiliary):
        own = b.array(of_b)
        fitting = [(v, x) for v in a.operands() if (x := _fitted(a.array(v), own)) is not None]
        if fitting and not any(_equal(x, _fitted(own, x)) for _, x in fitting):
            # Those that are read in the same way come first.
            options[of_b] = sorted(fitting, key=lambda x: not _uses(x[0]) & _uses(of_b))
    trials = [{of_b: option} for of_b, found in options.items() for option in found[:3]]
    if len(options) > 1:
        # Two operands can be wrong for one reason, as sines and cosines are.
        trials.insert(0, {of_b: found[0] for of_b, found in options.items()})
    mending = (
        trial
        for trial in sorted(trials[:_MAX_TRIALS], key=len)
        if b.rerun.agrees({name_of(of_b): array for of_b, (_, array) in trial.items()})
    )
    return next(((of_a, of_b) for trial in mending for of_b, (of_a, _) in trial.items()), None)


def _uses(value: ir.Value) -> set[tuple[str, int]]:
    return {(node.op_type, index) for node, index in value.uses()}


def _traced(
    a: _Side, b: _Side, of_a: ir.Value, of_b: ir.Value, partners: Mapping[str, str]
) -> list[Finding]:
    """Walk back from two tensors that differ, to the node of B where they start to."""

    def same(x: ir.Value, y: ir.Value) -> bool:
        paired = x in a.rerun and partners.get(name_of(y)) == a.run.original(name_of(x))
        return paired or _equal(a.array(x), b.array(y))

    reader = None
    while True:
        made_by = b.maker(of_b)
        of_a, of_b = a.unmoved(of_a), b.unmoved(of_b)
        in_a, in_b = a.maker(of_a), b.maker(of_b)
        if in_b is None:
            # B reads a source or a constant, where A has something else.
            node = made_by or reader
            if in_a is not None and any(same(x, of_b) for x in topology.inputs_of(in_a)):
                return [Finding(f"lacks the {in_a.op_type} that A has before it", node)]
            return [Finding(_values(a.array(of_a), b.array(of_b), "reads"), node)]
        values = Finding(_values(a.array(of_a), b.array(of_b)), in_b)
        if in_a is None or in_a.op_type != in_b.op_type:
            text = _other_operator(of_a, in_a, of_b, in_b, same)
            return [Finding(text, in_b), values] if text else [values]
        orders = [
            [(x, y) for x, y in _input_pairs(in_a, in_b, flip) if not same(x, y)]
            for flip in (False, True)
        ]
        if orders[0] and not orders[1] and in_b.op_type not in operators.COMMUTATIVE:
            return [Finding("takes its inputs in another order", in_b), values]
        differing = min(orders, key=len) if in_b.op_type in operators.COMMUTATIVE else orders[0]
        computed = [(x, y) for x, y in differing if b.maker(y) or y in b.rerun]
        if not computed:
            settings = settings_of_node(a.run, in_a), settings_of_node(b.run, in_b)
            return [*setting_differences(*settings, in_b, partly=False), values]
        (of_a, of_b), reader = computed[0], in_b


def _other_operator(
    of_a: ir.Value,
    in_a: ir.Node | None,
    of_b: ir.Value,
    in_b: ir.Node,
    same: Callable[[ir.Value, ir.Value], bool],
) -> str | None:
    """How the makers of two tensors differ, if they start from the same values."""
    before_a, before_b = (topology.inputs_of(node)[:2] if node else [] for node in (in_a, in_b))
    if any(same(of_a, y) for y in before_b):
        return f"has {in_b.op_type}, which A does not"
    if in_a is None:
        return None
    if any(same(x, of_b) for x in before_a):
        return f"lacks the {in_a.op_type} that A has after it"
    if not any(map(same, before_a, before_b)):
        return None
    if in_b.op_type in operators.CASTS:
        return f"lacks the {in_a.op_type} that A has before it"
    return f"is {in_b.op_type} where A has {in_a.op_type}"


def _input_pairs(of_a: ir.Node, of_b: ir.Node, flip: bool) -> Iterator[tuple[ir.Value, ir.Value]]:
    pairs = zip(of_a.inputs, of_b.inputs[::-1] if flip else of_b.inputs, strict=False)
    return ((x, y) for x, y in pairs if x is not None and y is not None)


def _values(expected: Array | None, found: Array | None, verb: str = "gives") -> str:
    """The first elements that differ, in words."""
    if expected is None or found is None:
        return f"{verb} other values than A"
    if expected.size != found.size:
        return f"{verb} the shape {list(found.shape)}, not {list(expected.shape)}"
    wrong = np.flatnonzero(expected.ravel() != found.ravel())
    start = int(wrong[0]) if wrong.size and found.size > _SHOWN else 0
    in_a, in_b = (format_setting(x.ravel()[start : start + _SHOWN]) for x in (expected, found))
    where = f", from element {start} of {found.size:,}" if found.size > _SHOWN else ""
    return f"{verb} {in_b} where A has {in_a}{where}"
