"""Layers that exporters write out in small operators, as formulas, and the matcher for them.

A pattern is written with Python's arithmetic, and reads like its formula. There are three ways to
hold a graph against one:

- `matches` follows the graph back from a tensor, and finds the formula exactly.
- `resembles` says whether a group of nodes has the formula's operators, however they are wired.
- `deviations` lists the operators and constants of a node that the formula does not have.

A pattern object that occurs twice in a formula stands for one tensor.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeAlias

import onnx_ir as ir

from graphtap.graph import facts, topology

_Bindings: TypeAlias = "dict[Pattern, ir.Value]"
_COMMUTATIVE = ("Add", "Mul")
# One formula can be spelled with any of these, so they do not tell which it is.
_ARITHMETIC = frozenset({"Add", "Mul", "Div", "Pow", "Reciprocal"})


class Pattern:
    """Any tensor. Subclasses match only some. A match gives the tensor under the pattern's name."""

    def __init__(self, name: str = "", operands: Sequence[Pattern | float] = ()) -> None:
        self.name = name
        self.operands = [p if isinstance(p, Pattern) else Number(p) for p in operands]

    def named(self, name: str) -> Pattern:
        return _Choice(name, [self])

    def bind(self, value: ir.Value, bound: _Bindings) -> Iterator[_Bindings]:
        """Each way to extend `bound` so that this pattern stands for `value`."""
        if self not in bound:
            return self._bind_operands(value, bound | {self: value})
        return iter([bound] if bound[self] is value else [])

    def _bind_operands(self, value: ir.Value, bound: _Bindings) -> Iterator[_Bindings]:
        yield bound

    def __add__(self, other: Pattern | float) -> Pattern:
        return op("Add", self, other)

    def __sub__(self, other: Pattern | float) -> Pattern:
        return op("Sub", self, other)

    def __mul__(self, other: Pattern | float) -> Pattern:
        return op("Mul", self, other)

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return op("Div", self, other)

    def __rtruediv__(self, other: float) -> Pattern:
        return op("Div", other, self)

    def __pow__(self, other: float) -> Pattern:
        return op("Pow", self, other)

    def __or__(self, other: Pattern) -> Pattern:
        """Either spelling. The left one is tried first."""
        return _Choice("", [self, other])


class Number(Pattern):
    """A constant scalar: this `number`, or any if that is None."""

    def __init__(self, number: float | None = None, name: str = "") -> None:
        super().__init__(name)
        self.number = number

    def _bind_operands(self, value: ir.Value, bound: _Bindings) -> Iterator[_Bindings]:
        known = facts.constant_of(value)
        if known is not None and not known.ndim and self.number in (None, float(known)):
            yield bound


class _Choice(Pattern):
    def _bind_operands(self, value: ir.Value, bound: _Bindings) -> Iterator[_Bindings]:
        for spelling in self.operands:
            yield from spelling.bind(value, bound)


class _Operator(Pattern):
    def __init__(
        self, op_types: Collection[str], operands: Sequence[Pattern | float], any_order: bool
    ) -> None:
        super().__init__("", operands)
        self.op_types, self._any_order = op_types, any_order

    def _bind_operands(self, value: ir.Value, bound: _Bindings) -> Iterator[_Bindings]:
        node = value.producer()
        if node is None or node.op_type not in self.op_types:
            return
        inputs, count = topology.inputs_of(node), len(self.operands)
        if len(inputs) >= count:
            orders = itertools.permutations(inputs, count) if self._any_order else [inputs[:count]]
            for order in orders:
                yield from _bind_all(list(zip(self.operands, order, strict=True)), bound)


class _Chain(Pattern):
    def __init__(self, start: Pattern, op_types: Collection[str], most: int) -> None:
        super().__init__("", [start])
        self._op_types, self._most = op_types, most

    def _bind_operands(self, value: ir.Value, bound: _Bindings) -> Iterator[_Bindings]:
        queue, seen = deque([(value, 0)]), {value}
        while queue:
            value, distance = queue.popleft()
            yield from self.operands[0].bind(value, bound)
            node = value.producer()
            if node is not None and node.op_type in self._op_types and distance < self._most:
                unseen = [v for v in topology.inputs_of(node) if v not in seen]
                seen.update(unseen)
                queue.extend((v, distance + 1) for v in unseen)


def _bind_all(pairs: Sequence[tuple[Pattern, ir.Value]], bound: _Bindings) -> Iterator[_Bindings]:
    if not pairs:
        yield bound
        return
    (pattern, value), *rest = pairs
    for extended in pattern.bind(value, bound):
        yield from _bind_all(rest, extended)


def op(op_type: str, *operands: Pattern | float) -> Pattern:
    """The result of an operator whose first inputs are `operands`."""
    return _Operator([op_type], operands, op_type in _COMMUTATIVE)


def any_op(op_types: Collection[str], *operands: Pattern) -> Pattern:
    """The result of one of several operators, with `operands` anywhere among its inputs."""
    return _Operator(op_types, operands, any_order=True)


def through(start: Pattern, op_types: Collection[str], most: int) -> Pattern:
    """What `start` becomes through at most `most` of these operators. The nearest comes first."""
    return _Chain(start, op_types, most)


def _times(x: Pattern, factor: float) -> Pattern:
    return x * factor | x / (1 / factor)


def _scaled(x: Pattern, name: str) -> Pattern:
    """`x` times any number, or `x` itself. `Match.factor` gives the number."""
    return x * Number(name=name) | x / Number(name=f"1/{name}") | x


class Match:
    """The tensors that a pattern's named parts stand for, and the nodes and constants it covers.

    The first of `nodes` gives the result. Those inside a `through` are not listed.
    """

    def __init__(self, bound: _Bindings) -> None:
        self._named = {pattern.name: value for pattern, value in bound.items()}
        producers = (v.producer() for p, v in bound.items() if isinstance(p, _Operator))
        self.nodes = [node for node in producers if node is not None]
        self.constants = [value for p, value in bound.items() if isinstance(p, Number)]

    def __getitem__(self, name: str) -> ir.Value:
        return self._named[name]

    def node(self, name: str) -> ir.Node:
        node = self[name].producer()
        assert node is not None
        return node

    def number(self, name: str) -> float:
        known = facts.constant_of(self[name])
        assert known is not None
        return float(known)

    def factor(self, name: str) -> float:
        """The number that an optional scaling multiplies by. Infinite if it divides by zero."""
        if f"1/{name}" in self._named:
            divisor = self.number(f"1/{name}")
            return 1 / divisor if divisor else math.inf
        return self.number(name) if name in self._named else 1.0


def matches(pattern: Pattern, value: ir.Value) -> Iterator[Match]:
    """Each way in which `value` is the result of `pattern`."""
    return map(Match, pattern.bind(value, {}))


def _parts(pattern: Pattern) -> list[Pattern]:
    """A pattern and all that is inside it, in every spelling."""
    inner = (part for operand in pattern.operands for part in _parts(operand))
    return list(dict.fromkeys([pattern, *inner]))


def _first_spelling(pattern: Pattern) -> set[_Operator]:
    operands = pattern.operands[:1] if isinstance(pattern, _Choice) else pattern.operands
    own = {pattern} if isinstance(pattern, _Operator) else set()
    return own.union(*map(_first_spelling, operands))


def resembles(pattern: Pattern, op_types: Sequence[str]) -> bool:
    """Whether these operators are the formula's, apart from arithmetic.

    One step may be missing, since an exporter can fold a factor into the next layer.
    """
    steps = _first_spelling(pattern)
    own = {name for step in steps for name in step.op_types}
    return set(op_types) - _ARITHMETIC == own - _ARITHMETIC and len(op_types) >= len(steps) - 1


def deviations(pattern: Pattern, node: ir.Node, constants: Iterable[ir.Value]) -> Iterator[str]:
    """How a node departs from a formula: by its operator, or by one of its `constants`."""
    steps = [p for p in _parts(pattern) if isinstance(p, _Operator) and node.op_type in p.op_types]
    if not steps:
        yield f"is {node.op_type}"
        return
    allowed = [p.number for step in steps for p in step.operands if isinstance(p, Number)]
    for value in filter(facts.is_float, constants):
        array = facts.constant_of(value)
        if array is None or array.size != 1:
            continue
        number = float(array.item())
        if not any(x is None or math.isclose(number, x, rel_tol=1e-3) for x in allowed):
            yield f"has the constant {number:.6g}"
        elif node.op_type in ("Div", "Pow") and value is node.inputs[0] and number != 1:
            yield f"has the constant {number:.6g} as its first input"


def _normalised(x: Pattern) -> Pattern:
    variance = op("ReduceMean", x**2 | x * x).named("variance") + Number(name="epsilon")
    deviation = op("Sqrt", variance)
    return x / deviation | x * (op("Reciprocal", deviation) | 1 / deviation | variance**-0.5)


_X = Pattern("x")
_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_CUBE = _X**3 | _X * _X * _X

GELU = _times(_X * (op("Erf", _times(_X, math.sqrt(0.5))) + 1), 0.5)
_TANH_ARGUMENT = _times(_X + _CUBE * _CUBIC, _SLOPE) | _X * _SLOPE + _CUBE * (_CUBIC * _SLOPE)
TANH_GELU = _times(_X * (op("Tanh", _TANH_ARGUMENT) + 1), 0.5)
# GELU up to its factors, which exporters put in several places.
_GATE = (op("Erf", _scaled(_X, "slope").named("argument")) + 1).named("gate")
SCALED_GELU = _scaled(_GATE, "outer") * _scaled(_X, "inner")
SILU = _X * op("Sigmoid", _X | _X * 1)
MISH = _X * op("Tanh", op("Softplus", _X))
_RELU6_RAMP = _times(op("Clip", _X + 3, 0, 6), 1 / 6)
HARD_SIGMOID = _RELU6_RAMP | op("Clip", _X * 0.2 + 0.5, 0, 1)
HARD_SWISH = _X * (_RELU6_RAMP | op("HardSigmoid", _X))
RMS_NORM = _normalised(_X)
LAYER_NORM = _normalised(_X - op("ReduceMean", _X).named("mean"))
_EXPONENTIALS = op("Exp", _X - op("ReduceMax", _X))
SOFTMAX = _EXPONENTIALS / op("ReduceSum", _EXPONENTIALS)
LOG_SOFTMAX = op("Log", op("Softmax", _X))
# Activations as JAX spells them, with constants of any type.
RELU6 = op("Min", op("Relu", _X), 6) | op("Clip", op("Relu", _X), 0, 6)
_RAMP = op("Min", op("Relu", _X + 3), 6) / 6
ANY_HARD_SIGMOID = HARD_SIGMOID | _RAMP
ANY_HARD_SWISH = HARD_SWISH | _X * _RAMP
_POSITIVE = any_op(["Greater", "GreaterOrEqual"], _X, Number(0))
_EXPM1 = op("Exp", through(_X, ["Where"], 1)) - 1
ELU = op("Where", _POSITIVE, _X, _EXPM1 * Number() | _EXPM1)
SELU = ELU * Number()
LEAKY_RELU = op("Where", _POSITIVE, _X, _X * Number())
_LOG1P = op("Log", op("Exp", op("Neg", op("Abs", _X - 0 | _X))) + 1)
SOFTPLUS = op("Where", Pattern(), Pattern(), op("Max", _X, 0) + _LOG1P)
ANY_MISH = MISH | _X * op("Tanh", SOFTPLUS)
_TANH_GATE = op("Tanh", (_X + _CUBE * Number()) * Number()) + 1
_ERFC = op("Sub", 1, op("Erf", op("Neg", _X) * Number()))
ANY_GELU = GELU | TANH_GELU | _X * (_TANH_GATE * 0.5) | (_X * 0.5) * _ERFC
_BROADCASTS = ("Reshape", "Expand", "Unsqueeze", "Max", "Identity")
_SHIFTED = _X - through(op("ReduceMax", _X), _BROADCASTS, 5)
_SHIFTED_EXP = op("Exp", _SHIFTED)
_SHIFTED_SUM = through(op("ReduceSum", _SHIFTED_EXP), _BROADCASTS, 3)
SHIFTED_SOFTMAX = _SHIFTED_EXP / _SHIFTED_SUM
SHIFTED_LOG_SOFTMAX = _SHIFTED - op("Log", _SHIFTED_SUM)
SOFTMAX_PRODUCT = op("MatMul", op("Softmax", Pattern("logits")).named("weights"), Pattern("values"))
# Any activation in which a bounded function of `x` multiplies `x`, as in all spellings of SiLU,
# GELU, Mish and hard swish.
_BOUNDED = ("Sigmoid", "HardSigmoid", "Tanh", "Softsign", "Clip")
_SELF_GATE = any_op(_BOUNDED, through(_X, _ARITHMETIC | {"Softplus"}, 4)).named("gate")
SELF_GATED = through(_X, ["Mul"], 1) * through(_SELF_GATE, _ARITHMETIC, 2)

_OF_FUSED_OPERATORS = {
    "Gelu": GELU,
    "FastGelu": TANH_GELU,
    "LayerNormalization": LAYER_NORM,
    "RMSNormalization": RMS_NORM,
    "SimplifiedLayerNormalization": RMS_NORM,
    "HardSwish": HARD_SWISH,
    "HardSigmoid": HARD_SIGMOID,
    "Swish": SILU,
    "Mish": MISH,
    "Softmax": SOFTMAX,
    "LogSoftmax": LOG_SOFTMAX,
}


def formula_of(fused: ir.Node) -> Pattern | None:
    """The formula that a fused operator computes, if it is one of those above."""
    if fused.op_type == "Gelu" and facts.attribute(fused, "approximate") == "tanh":
        return TANH_GELU
    return _OF_FUSED_OPERATORS.get(fused.op_type)
