"""Matrix products and Einsum."""

from __future__ import annotations

import re
import string
from collections import defaultdict
from typing import Any

from graphtap.compiler.expressions.functions.operands import (
    ExpressionError,
    axes_in,
    check_broadcast,
    common_type,
    differ,
    function,
    integer,
    rank,
    shape,
    shown,
    tensor,
    widened,
)
from graphtap.graph import operators
from graphtap.graph.builder import Builder, Tensor
from graphtap.graph.shapes.dims import Dim


def _operands(b: Builder, *given: Any) -> list[Tensor]:
    """The operands in the type that their product is computed in."""
    dtype = common_type(b, given)
    return [widened(tensor(b, x, dtype)) for x in given]


@function("matmul")
def matmul(b: Builder, x1: Any, x2: Any) -> Tensor:
    x, y = _operands(b, x1, x2)
    if x.dims is not None and y.dims is not None:
        if not x.dims or not y.dims or differ(x.dims[-1], y.dims[max(len(y.dims) - 2, 0)]):
            raise ExpressionError(f"the shapes {shown(x.dims)} and {shown(y.dims)} do not fit.")
        check_broadcast(x.dims[:-2], y.dims[:-2])
    return (x @ y).cast(common_type(b, [x1, x2]))


@function("einsum")
def einsum(b: Builder, subscripts: Any, *operands: Any, optimize: Any = False) -> Tensor:
    term = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
    equation = "".join(subscripts.split()) if isinstance(subscripts, str) else ""
    if not operands or not re.fullmatch(rf"{term}(,{term})*(->{term})?", equation):
        raise ExpressionError("it takes subscripts such as 'bij,bjk->bik', and then the operands.")
    terms, result = operators.einsum_terms(equation)
    given = _operands(b, *operands)
    if len(terms) != len(given):
        raise ExpressionError(f"{subscripts!r} is for {len(terms)} operands, not {len(given)}.")
    found: dict[str, list[Dim]] = defaultdict(list)
    spelled = []
    for own, x in zip(terms, given, strict=True):
        spelled.append(letters := operators.einsum_axes(own, rank(x)))
        if len(letters) != rank(x):
            raise ExpressionError(f"{own!r} does not fit the shape {shown(shape(x))}.")
        for letter, dim in zip(letters, shape(x), strict=True):
            found[letter].append(dim)
    for letter, sizes in found.items():
        if len({size for size in sizes if isinstance(size, int) and size != 1}) > 1:
            name = repr(letter) if letter.isalpha() else "an axis of `...`"
            raise ExpressionError(f"{name} has the sizes {shown(sizes)}, which do not broadcast.")
    hidden = sum(not letter.isalpha() for letter in found)
    out = operators.einsum_axes(result, len(result.replace(".", "")) + hidden)
    if len(set(out)) < len(out) or not found.keys() >= set(out) or (hidden and "." not in result):
        raise ExpressionError(f"the result in {subscripts!r} does not follow from its operands.")
    if len(found) > len(string.ascii_lowercase):
        raise ExpressionError("ONNX's Einsum takes 26 axes at most.")
    # The runtime's Einsum is surest with lower-case letters, and with `...` written out.
    table = str.maketrans(dict(zip(found, string.ascii_lowercase, strict=False)))
    plain = f"{','.join(each.translate(table) for each in spelled)}->{out.translate(table)}"
    return b.op("Einsum", *given, equation=plain).cast(common_type(b, operands))


@function("tensordot")
def tensordot(builder: Builder, a: Any, b: Any, axes: Any = 2) -> Tensor:
    x, y = tensor(builder, a), tensor(builder, b)
    if not isinstance(axes, tuple | list):
        axes = list(range(-integer(axes, "axes"), 0)), list(range(axes))
    left, right = axes_in(axes[0], rank(x)), axes_in(axes[1], rank(y))
    pairs = list(zip(left, right, strict=False))
    if len(left) != len(right) or any(differ(shape(x)[i], shape(y)[j]) for i, j in pairs):
        raise ExpressionError(f"the shapes {shown(shape(x))} and {shown(shape(y))} do not fit.")
    first = string.ascii_letters[: rank(x)]
    second = list(string.ascii_letters[rank(x) :][: rank(y)])
    for i, j in pairs:
        second[j] = first[i]
    kept = "".join(c for c in (*first, *second) if (c in first) != (c in second))
    return einsum(builder, f"{first},{''.join(second)}->{kept}", x, y)


@function("dot")
def dot(builder: Builder, a: Any, b: Any) -> Tensor:
    x, y = tensor(builder, a), tensor(builder, b)
    if rank(x) and 0 < rank(y) <= 2:
        return matmul(builder, x, y)
    return tensordot(builder, x, y, ([-1], [-2]) if rank(x) and rank(y) else 0)


@function("outer")
def outer(builder: Builder, a: Any, b: Any) -> Tensor:
    x, y = _operands(builder, a, b)
    return (x.reshape([-1, 1]) * y.reshape([1, -1])).cast(common_type(builder, [a, b]))
