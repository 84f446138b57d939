"""Zeros and sums of gradients. A sequence or an optional has a gradient of the same structure."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import onnx_ir as ir

from graphtap.graph import facts
from graphtap.graph.builder import Tensor
from graphtap.graph.facts import DataType


def is_optional(x: Tensor) -> bool:
    return isinstance(x.value.type, ir.OptionalType)


def is_quantised_integer(x: Tensor) -> bool:
    """Whether a tensor that has a gradient holds quantised numbers. Its gradient is float32."""
    return facts.is_tensor(x.value) and not facts.is_float(x.value)


def zeros_like(x: Tensor) -> Tensor:
    if facts.is_tensor(x.value):
        return (x.cast(DataType.FLOAT) if is_quantised_integer(x) else x).zeros_like()
    return _each(zeros_like, x)


def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b if facts.is_tensor(a.value) else _each(add, a, b)


def total(terms: Iterable[Tensor]) -> Tensor | None:
    tensors = list(terms)
    return functools.reduce(add, tensors) if tensors else None


def conform(grad: Tensor, x: Tensor) -> Tensor:
    """`grad` in the type of the gradient of `x`, and known to have its shape."""
    if is_optional(grad) != is_optional(x):
        grad = grad.op("Optional" if is_optional(x) else "OptionalGetElement")
    return grad.b.shaped_like(grad, x.cast(DataType.FLOAT) if is_quantised_integer(x) else x)


def _each(function: Callable[..., Tensor], first: Tensor, *others: Tensor) -> Tensor:
    """Apply `function` to the elements of sequences or optionals of one structure."""
    b, every = first.b, (first, *others)
    if is_optional(first):
        kind = first.value.type
        assert isinstance(kind, ir.OptionalType)
        empty = ir.AttrTypeProto("type", ir.TypeAndShape(kind.elem_type, None))
        return b.branch(
            first.op("OptionalHasElement"),
            lambda: [function(*(x.op("OptionalGetElement") for x in every)).op("Optional")],
            lambda: [b.op("Optional", type=empty)],
        )[0]
    return sequence_of(
        first.op("SequenceLength"),
        first.dtype,
        lambda i: function(*(element(x, i) for x in every)),
    )


def element(sequence: Tensor, position: Tensor | int) -> Tensor:
    return sequence.op("SequenceAt", position)


def sequence_of(length: Tensor, dtype: DataType, item: Callable[[Tensor], Tensor]) -> Tensor:
    """`[item(i) for i in range(length)]`."""
    b = length.b
    empty = b.op("SequenceEmpty", dtype=dtype)
    return b.loop(length, [empty], lambda i, so_far: [so_far.op("SequenceInsert", item(i))])[0]
