"""Follows a batch of fixed size through the reshapes that merge it with heads or tokens."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphtap.graph.facts import shape_of
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.axis_links import Axis

# Stands for every dynamic size. It is prime, so it divides nothing by chance.
_ANY_SIZE = 7919


class Merge(NamedTuple):
    """An axis whose size is `outer` × samples × `inner`.

    With dynamic sizes the two factors are placeholders, so rely only on whether they are 1.
    """

    axis: int
    outer: int
    inner: int


def merges(
    starts: Iterable[Axis], count: int, links: Mapping[Axis, Sequence[Axis]]
) -> dict[ir.Value, Merge]:
    """Where each tensor has the `count` samples that lie along the axes `starts`."""
    found: dict[ir.Value, Merge] = {}
    queue = deque((value, Merge(axis, 1, 1)) for value, axis in starts)
    while queue:
        value, at = queue.popleft()
        shape = _sizes(value)
        if value not in found and shape[at.axis] == at.outer * count * at.inner:
            found[value] = at
            queue += ((to, at._replace(axis=axis)) for to, axis in links.get((value, at.axis), ()))
            queue += _reshaped(value, at.inner * math.prod(shape[at.axis + 1 :]), count)
    return found


def _sizes(value: ir.Value) -> list[int]:
    return [dims.evaluate(dim, {}, _ANY_SIZE) for dim in shape_of(value) or ()]


def _reshaped(value: ir.Value, stride: int, count: int) -> Iterator[tuple[ir.Value, Merge]]:
    """Where the samples are after each reshape of `value`.

    A reshape keeps the `stride`, in elements, from one sample to the next.
    """
    for node, index in value.uses():
        if node.op_type in ("Reshape", "Flatten") and index == 0:
            shape = _sizes(result := node.outputs[0])
            if not math.prod(shape) == math.prod(_sizes(value)) > 0:
                continue
            for axis, size in enumerate(shape):
                inner, odd = divmod(stride, math.prod(shape[axis + 1 :]))
                if not odd and size % (inner * count) == 0:
                    yield result, Merge(axis, size // (inner * count), inner)
