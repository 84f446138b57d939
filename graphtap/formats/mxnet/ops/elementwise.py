"""Functions of each element, arithmetic, activations and output layers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from graphtap.formats.mxnet.attributes import Attributes, NodeError
from graphtap.formats.mxnet.catalogue import LOSSES
from graphtap.formats.mxnet.ops.registry import (
    RULES,
    SymbolOp,
    Unsupported,
    detached,
    lowers,
    product,
    rank,
    reshape,
    shape,
    sizes,
)
from graphtap.formats.mxnet.symbol import Node
from graphtap.graph import facts, operators
from graphtap.graph.builder import Tensor
from graphtap.graph.facts import DataType

Unary = Callable[[Tensor], Tensor]
Binary = Callable[[Tensor, Tensor], Tensor]


def _named(op_type: str) -> Unary:
    return lambda x: x.op(op_type)


def _nonzero(x: Tensor) -> Tensor:
    return x.cast(DataType.BOOL)


def _truncate(x: Tensor) -> Tensor:
    return x.op("Sign") * x.op("Abs").op("Floor")


def _round(x: Tensor) -> Tensor:
    """Rounds halves away from zero. ONNX's Round takes them to the even number."""
    whole = _truncate(x)
    return whole + x.op("Sign") * ((x - whole).op("Abs") >= 0.5).cast(x.dtype)


def _rint(x: Tensor) -> Tensor:
    """Rounds halves down."""
    below = x.op("Floor")
    return below + (x - below > 0.5).cast(x.dtype)


def _log1p(x: Tensor) -> Tensor:
    """log(1 + x), by its series for small x, which adding 1 would round away."""
    small = x.op("Abs") < (1e-5 if x.dtype == DataType.DOUBLE else 1e-2)
    return x.b.where(small, x * (1 - x * (0.5 - x / 3)), (1 + x).op("Log"))


def _expm1(x: Tensor) -> Tensor:
    small = x.op("Abs") < (1e-5 if x.dtype == DataType.DOUBLE else 1e-2)
    return x.b.where(small, x * (1 + x * (0.5 + x / 6)), x.op("Exp") - 1)


def _cbrt(x: Tensor) -> Tensor:
    return x.op("Sign") * x.op("Abs") ** (1 / 3)


_PLAIN = operators.named(
    "abs arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh erf exp floor log reciprocal "
    "relu sigmoid sign sin sinh softsign sqrt tan tanh"
)
_UNARY: dict[str, Unary] = {
    **{name: _named(name.replace("arc", "a").capitalize()) for name in _PLAIN},
    "negative": operator.neg,
    "square": lambda x: x * x,
    "rsqrt": lambda x: x.op("Sqrt").op("Reciprocal"),
    "cbrt": _cbrt,
    "rcbrt": lambda x: 1 / _cbrt(x),
    "log2": lambda x: x.op("Log") / math.log(2),
    "log10": lambda x: x.op("Log") / math.log(10),
    "log1p": _log1p,
    "expm1": _expm1,
    "degrees": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "fix": _truncate,
    "trunc": _truncate,
    "round": _round,
    "rint": _rint,
    "logical_not": lambda x: (~_nonzero(x)).cast(x.dtype),
    "zeros_like": Tensor.zeros_like,
    "ones_like": lambda x: x.like(1).expand(x.shape),
    "LogisticRegressionOutput": _named("Sigmoid"),
}


def _maximum(a: Tensor, b: Tensor) -> Tensor:
    """The maximum, whose whole gradient goes to `a` at a tie. ONNX's Max would share it."""
    return a.b.where((a >= b) | ~a.equal(a), a, b)


def _minimum(a: Tensor, b: Tensor) -> Tensor:
    return a.b.where((a <= b) | ~a.equal(a), a, b)


def _modulo(a: Tensor, b: Tensor) -> Tensor:
    """The remainder with the sign of `b`, as in Python, and zero where `b` is zero."""
    divisor = a.b.where(b.equal(0), 1, b)
    if not facts.is_float(a.value):
        return a % divisor
    rest = a.op("Mod", divisor, fmod=1)
    wraps = (rest * divisor.op("Sign") < 0).cast(a.dtype)
    return (rest + wraps * divisor) * _nonzero(b).cast(a.dtype)


def _test(test: Binary) -> Binary:
    """A comparison, with its result in the type of its operands, as MXNet gives it."""
    return lambda a, b: test(a, b).cast(a.dtype)


_BINARY: dict[str, Binary] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "mod": _modulo,
    "power": operator.pow,
    "maximum": _maximum,
    "minimum": _minimum,
    "hypot": lambda a, b: (a * a + b * b).op("Sqrt"),
    "equal": _test(Tensor.equal),
    "not_equal": _test(lambda a, b: ~a.equal(b)),
    "greater": _test(operator.gt),
    "greater_equal": _test(operator.ge),
    "lesser": _test(operator.lt),
    "lesser_equal": _test(operator.le),
    "logical_and": _test(lambda a, b: _nonzero(a) & _nonzero(b)),
    "logical_or": _test(lambda a, b: _nonzero(a) | _nonzero(b)),
    "logical_xor": _test(lambda a, b: _nonzero(a).op("Xor", _nonzero(b))),
}


def _unary(function: Unary, op: SymbolOp) -> Tensor:
    return function(op[0])


def _same_shape(function: Binary, op: SymbolOp) -> Tensor:
    a, b = op.alike()
    return function(a, b.cast(a.dtype))


def _broadcasting(function: Binary, op: SymbolOp) -> Tensor:
    a, b = op.inputs
    op.broadcast(shape(a), shape(b))
    return function(a, b.cast(a.dtype))


def _with_scalar(function: Binary, swap: bool, op: SymbolOp) -> Tensor:
    x, number = op[0], op.attrs.number("scalar", 1.0)
    if not facts.is_float(x.value) and not number.is_integer():
        raise Unsupported("a fraction on integers")
    return function(x.like(number), x) if swap else function(x, x.like(number))


def _register() -> None:
    for name, unary in _UNARY.items():
        RULES[name] = functools.partial(_unary, unary)
    for name, binary in _BINARY.items():
        plain = f"elemwise_{name}" if name in ("add", "sub", "mul", "div") else f"_{name}"
        RULES[plain] = functools.partial(_same_shape, binary)
        RULES[f"broadcast_{name}"] = functools.partial(_broadcasting, binary)
        word = {"add": "plus", "sub": "minus"}.get(name, name)
        RULES[f"_{word}_scalar"] = functools.partial(_with_scalar, binary, False)
        if name in ("sub", "div", "mod", "power"):
            RULES[f"_r{word}_scalar"] = functools.partial(_with_scalar, binary, True)


_register()


@lowers("_copy", "Dropout", "IdentityAttachKLSparseReg", "_identity_with_attr_like_rhs", *LOSSES)
@lowers("LinearRegressionOutput", "MAERegressionOutput", "SVMOutput", "cast_storage")
def _copy(op: SymbolOp) -> Tensor:
    return op[0]


@lowers("BlockGrad")
def _block_gradient(op: SymbolOp) -> Tensor:
    return detached(op[0])


@lowers("add_n")
def _add_n(op: SymbolOp) -> Tensor:
    return functools.reduce(operator.add, op.alike())


@lowers("Cast")
def _cast(op: SymbolOp) -> Tensor:
    return op[0].cast(op.attrs.dtype())


@lowers("amp_cast")
def _cast_floats(op: SymbolOp) -> Tensor:
    return op[0].cast(op.attrs.dtype()) if facts.is_float(op[0].value) else op[0]


@lowers("clip")
def _clip(op: SymbolOp) -> Tensor:
    x = op[0]
    return x.op("Clip", x.like(op.attrs.number("a_min")), x.like(op.attrs.number("a_max")))


@lowers("where")
def _where(op: SymbolOp) -> Tensor:
    a = op[1]
    # A vector chooses whole rows.
    condition = op.shaped(0, shape(a)[:1] if rank(op[0]) == 1 else shape(a))
    rows = reshape(condition, sizes(condition) + [1] * (rank(a) - rank(condition)))
    return op.b.where(_nonzero(rows), a, op.shaped(2, shape(a)))


@lowers("smooth_l1")
def _smooth_l1(op: SymbolOp) -> Tensor:
    x, square = op[0], op.attrs.number("scalar", 1.0) ** 2
    size = x.op("Abs")
    return op.b.where(size > 1 / square, size - 0.5 / square, x * x * (0.5 * square))


@lowers("hard_sigmoid")
def _hard_sigmoid(op: SymbolOp) -> Tensor:
    alpha, beta = op.attrs.number("alpha", 0.2), op.attrs.number("beta", 0.5)
    return op[0].op("HardSigmoid", alpha=alpha, beta=beta)


@lowers("_contrib_div_sqrt_dim")
def _div_sqrt_dim(op: SymbolOp) -> Tensor:
    x = op[0]
    return x / op.b.ints(x.size(-1)).cast(x.dtype).op("Sqrt")


@lowers("Activation")
def _activation(op: SymbolOp) -> Tensor:
    kind = op.attrs.choice("act_type", "relu sigmoid tanh softrelu softsign", required=True)
    return op[0].op("Softplus" if kind == "softrelu" else kind.capitalize())


@lowers("LeakyReLU")
def _leaky_relu(op: SymbolOp) -> Tensor:
    x, kind = op[0], op.attrs.choice("act_type", "leaky prelu elu selu gelu rrelu")
    if kind in ("selu", "gelu"):
        return x.op(kind.capitalize())
    if kind != "prelu":
        return x.op("Elu" if kind == "elu" else "LeakyRelu", alpha=slope(op.attrs))
    channels = shape(x)[1:2] or shape(x)
    gamma = op.scope.tensor(op.node.inputs[1], channels).cast(x.dtype)
    if rank(gamma) <= 2 < rank(x):
        gamma = reshape(gamma, sizes(gamma) + [1] * (rank(x) - 2))
    elif rank(gamma) not in (1, rank(x)):
        raise NodeError(f"has slopes with {rank(gamma)} axes, for an input with {rank(x)}")
    op.broadcast(shape(x), shape(gamma))
    return x.op("PRelu", gamma)


def slope(attrs: Attributes) -> float:
    """A LeakyReLU's slope in inference, where a random slope is the middle of its range."""
    if attrs.choice("act_type", "leaky prelu elu selu gelu rrelu") == "rrelu":
        return (attrs.number("lower_bound", 0.125) + attrs.number("upper_bound", 0.334)) / 2
    return attrs.number("slope", 0.25)


@lowers("softmax", "log_softmax", "softmin")
def _softmax(op: SymbolOp) -> Tensor:
    x, axis = op[0].cast(op.attrs.dtype(default=op[0].dtype)), op.axis("axis", -1)
    x = -x if op.node.op == "softmin" else x
    if (temperature := op.attrs.number("temperature", 1.0)) != 1:
        x = x / temperature
    kind = "LogSoftmax" if op.node.op == "log_softmax" else "Softmax"
    if not op.attrs.flag("use_length"):
        return x.op(kind, axis=axis)
    if kind == "LogSoftmax":
        raise Unsupported("use_length")
    length = op.shaped(1, shape(x)[:axis] + shape(x)[axis + 1 :]).cast(DataType.INT64)
    places = op.b.arange(x.size(axis)).reshape([-1] + [1] * (rank(x) - axis - 1))
    inside = places < length.unsqueeze([axis])
    lowest = float(np.finfo(x.dtype.numpy()).min)
    return op.b.where(inside, x, lowest).op(kind, axis=axis) * inside.cast(x.dtype)


def softmax_span(node: Node) -> str:
    """What SoftmaxOutput or SoftmaxActivation normalises: `channel`, `last` or `instance`."""
    if node.op == "SoftmaxActivation":
        # Whatever its manual says, an instance is a row of the last axis.
        return "channel" if node.attrs.choice("mode", "instance channel") == "channel" else "last"
    if node.attrs.flag("multi_output"):
        return "channel"
    return "last" if node.attrs.flag("preserve_shape") else "instance"


@lowers("SoftmaxOutput", "SoftmaxActivation")
def _softmax_layer(op: SymbolOp) -> Tensor:
    x, span = op[0], softmax_span(op.node)
    if span != "instance" or rank(x) == 2:
        return x.op("Softmax", axis=-1 if span == "last" else 1)
    rows = reshape(x, [x.size(0), product(sizes(x)[1:])])
    return reshape(rows.op("Softmax", axis=1), sizes(x))
