"""Quantised operators, by the straight-through estimator.

Each is differentiated as the float computation that it approximates, with no rounding. The
gradient of a quantised tensor is a float32 one, taken with respect to its integers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes

from graphtap.autodiff.registry import Op, stand_in
from graphtap.errors import GradientError
from graphtap.graph import facts
from graphtap.graph.builder import Tensor
from graphtap.graph.facts import DataType

MICROSOFT = "com.microsoft"
_Arrange = Callable[[Tensor], Tensor]


def _float(x: Tensor) -> Tensor:
    return x.cast(DataType.FLOAT)


def _along(x: Tensor, axis: int, block: int = 0) -> _Arrange:
    """A function that shapes a scale or zero point for `x`: per tensor, per axis or per block."""

    def layout(values: Tensor) -> Tensor:
        if block:
            return values.op("Gather", x.b.arange(x.size(axis)) // block, axis=axis)
        if values.dims in ((), (1,)):
            return values.reshape([])
        after = -axis - 1 if axis < 0 else (x.shape.op("Size") - (axis + 1)).op("Max", 0)
        return values.reshape([-1, x.b.ints(1).expand([after])])

    return layout


def _as_is(values: Tensor) -> Tensor:
    return values


def _dequantised(
    op: Op, x: int, scale: int | None, zero: int | None, layout: _Arrange = _as_is
) -> Tensor:
    """Input `x` as floats, given the indices of its scale and its zero point."""
    y = _float(op[x])
    if zero is not None and (point := op.optional(zero)) is not None:
        y = y - layout(_float(point))
    return y if scale is None else y * layout(_float(op[scale]))


def _quantised(op: Op, y: Tensor, scale: int, zero: int, layout: _Arrange = _as_is) -> Tensor:
    """`y` divided by the output scale, without rounding, and constant where it saturates."""
    steps, dtype, point = _float(y) / layout(_float(op[scale])), op.output.dtype, op.optional(zero)
    limits: Any = (ml_dtypes.iinfo if dtype.is_integer() else ml_dtypes.finfo)(dtype.numpy())
    code = steps.op("Round") if dtype.is_integer() else steps
    code = code if point is None else code + layout(_float(point))
    return op.b.where((code >= float(limits.min)) & (code <= float(limits.max)), steps, 0)


def _attributes(op: Op, *dropped: str) -> dict[str, Any]:
    return {name: attr for name, attr in op.node.attributes.items() if name not in dropped}


def _channels_first(
    op: Op, x: Tensor, apply: _Arrange, channels_last: bool | None = None
) -> Tensor:
    if not (channels_last or op.attr("channels_last", 0)):
        return apply(x)
    if x.rank is None:
        raise GradientError(f"the rank of {op.input.value.name!r} is needed, but is unknown.")
    y = apply(x.transpose([0, x.rank - 1, *range(1, x.rank - 1)]))
    return y.transpose([0, *range(2, x.rank), 1])


def _rows(values: Tensor) -> Tensor:
    """The scales or zero points of a left matrix, shaped to broadcast over its rows."""
    return values.unsqueeze([1]) if values.rank == 1 and values.dims != (1,) else values


@stand_in("QuantizeLinear")
@stand_in("QuantizeLinear", MICROSOFT)
def quantize_linear(op: Op) -> Tensor:
    layout = _along(op.input, op.attr("axis", 1), op.attr("block_size", 0))
    return _quantised(op, op.input, 1, 2, layout)


@stand_in("DequantizeLinear")
@stand_in("DequantizeLinear", MICROSOFT)
def dequantize_linear(op: Op) -> Tensor:
    return _dequantised(op, 0, 1, 2, _along(op.input, op.attr("axis", 1), op.attr("block_size", 0)))


@stand_in("DynamicQuantizeLinear")
def dynamic_quantize_linear(op: Op) -> list[Tensor]:
    """The scale cancels when the result is dequantised, so it counts as a constant."""
    scale = op.outputs[1]
    assert scale is not None
    return [op.input / op.b.where(scale.equal(0), 1, scale), scale]


@stand_in("MatMulInteger")
def matmul_integer(op: Op) -> Tensor:
    return _dequantised(op, 0, None, 2, _rows) @ _dequantised(op, 1, None, 3)


@stand_in("QLinearMatMul")
def qlinear_matmul(op: Op) -> Tensor:
    return _quantised(op, _dequantised(op, 0, 1, 2, _rows) @ _dequantised(op, 3, 4, 5), 6, 7)


def _plus(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + _float(bias)


@stand_in("MatMulIntegerToFloat", MICROSOFT)
def matmul_integer_to_float(op: Op) -> Tensor:
    return _plus(_dequantised(op, 0, 2, 4) @ _dequantised(op, 1, 3, 5), op.optional(6))


@stand_in("DynamicQuantizeMatMul", MICROSOFT)
def dynamic_quantize_matmul(op: Op) -> Tensor:
    return _plus(_float(op.input) @ _dequantised(op, 1, 2, 3), op.optional(4))


@stand_in("QGemm", MICROSOFT)
def qgemm(op: Op) -> Tensor:
    left, right = (
        _dequantised(op, 0, None, 2),
        _dequantised(op, 3, None, 5, _along(op[3], -1 - op.attr("transB", 0))),
    )
    product = left.op("Gemm", right, **_attributes(op, "alpha"))
    y = _plus(product, op.optional(6)) * (op[1] * op[4] * op.attr("alpha", 1.0))
    return y if op.optional(7) is None else _quantised(op, y, 7, 8)


@stand_in("ConvInteger")
def conv_integer(op: Op) -> Tensor:
    weight = _dequantised(op, 1, None, 3, _along(op[1], 0))
    return _dequantised(op, 0, None, 2).op("Conv", weight, **_attributes(op))


@stand_in("QLinearConv")
@stand_in("QLinearConv", MICROSOFT)
def qlinear_conv(op: Op) -> Tensor:
    weight, bias = _dequantised(op, 3, 4, 5, _along(op[3], 0)), op.optional(8)
    bias = None if bias is None else _float(bias) * (op[1] * op[4])
    attrs = _attributes(op, "channels_last")
    y = _channels_first(
        op, _dequantised(op, 0, 1, 2), lambda x: x.op("Conv", weight, bias, **attrs)
    )
    return _quantised(op, y, 6, 7)


@stand_in(["QLinearAdd", "QLinearMul"], MICROSOFT)
def qlinear_binary(op: Op) -> Tensor:
    name = op.node.op_type.removeprefix("QLinear")
    return _quantised(op, _dequantised(op, 0, 1, 2).op(name, _dequantised(op, 3, 4, 5)), 6, 7)


@stand_in(
    ["QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearSigmoid"],
    MICROSOFT,
)
def qlinear_unary(op: Op) -> Tensor:
    name, attrs = op.node.op_type.removeprefix("QLinear"), _attributes(op, "channels_last")
    return _quantised(
        op, _channels_first(op, _dequantised(op, 0, 1, 2), lambda x: x.op(name, **attrs)), 3, 4
    )


@stand_in("QLinearSoftmax", MICROSOFT)
def qlinear_softmax(op: Op) -> Tensor:
    x, axis = _dequantised(op, 0, 1, 2), op.attr("axis", -1)
    if op.attr("opset") >= 13:
        return _quantised(op, x.op("Softmax", axis=axis), 3, 4)
    return _quantised(op, x.op("Flatten", axis=axis).op("Softmax").reshape_like(x), 3, 4)


@stand_in("QLinearConcat", MICROSOFT)
def qlinear_concat(op: Op) -> Tensor:
    parts = [_dequantised(op, k, k + 1, k + 2) for k in range(2, len(op.inputs), 3)]
    return _quantised(op, op.b.concat(parts, op.attr("axis")), 0, 1)


@stand_in("QLinearWhere", MICROSOFT)
def qlinear_where(op: Op) -> Tensor:
    return _quantised(
        op, op.b.where(op.input, _dequantised(op, 1, 2, 3), _dequantised(op, 4, 5, 6)), 7, 8
    )


@stand_in("NhwcMaxPool", MICROSOFT)
def nhwc_max_pool(op: Op) -> Tensor:
    return _channels_first(op, _float(op.input), lambda x: x.op("MaxPool", **_attributes(op)), True)


@stand_in("QAttention", MICROSOFT)
def qattention(op: Op) -> list[Tensor]:
    inputs = (
        _dequantised(op, 0, 3, 6),
        _dequantised(op, 1, 4, 7),
        op[2],
        op.optional(5),
        op.optional(8),
    )
    results = op.b.ops("Attention", len(op.outputs), *inputs, domain=MICROSOFT, **_attributes(op))
    for own, result in zip(op.node.outputs, results, strict=True):
        facts.copy_facts(own, result.value)
    return results


@stand_in("DynamicQuantizeLSTM", MICROSOFT)
def dynamic_quantize_lstm(op: Op) -> list[Tensor]:
    """The matrices are stored transposed, with a scale for each direction or for each column."""

    def layout(values: Tensor) -> Tensor:
        return values.reshape([op[1].size(0), 1, -1])

    w, r = (
        _dequantised(op, k, at, at + 1, layout).transpose([0, 2, 1]) for k, at in ((1, 8), (2, 10))
    )
    return op.b.ops("LSTM", 3, op.input, w, r, *op.inputs[3:8], **_attributes(op))
