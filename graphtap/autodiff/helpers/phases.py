"""A strided convolution's gradient, as one plain convolution for each phase of the stride.

Every `stride`-th element of the image is read by the same few taps of the kernel. Convolving with
those takes no more arithmetic than ConvTranspose, and has much faster kernels on the CPU.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from graphtap.autodiff.helpers.blocked import into_blocks, is_blockable
from graphtap.autodiff.helpers.sizes import Size, fixed, settled
from graphtap.autodiff.helpers.windows import WindowAxis, spread
from graphtap.graph import facts
from graphtap.graph.builder import END, Tensor

_MOST_PHASES = 9


@dataclass(frozen=True)
class _Phase:
    """The taps that read one phase of an axis, and their windows over just that phase."""

    taps: range
    axis: WindowAxis


def _length(axis: WindowAxis) -> Size:
    """The length of the longest phase of an axis."""
    return settled((axis.size + axis.stride - 1) // axis.stride)


def _phase(axis: WindowAxis, remainder: int) -> _Phase | None:
    known = fixed([axis.kernel, axis.before])
    assert known is not None
    (kernel, before), stride, dilation = known, axis.stride, axis.dilation
    taps = [k for k in range(kernel) if (k * dilation - before) % stride == remainder]
    if not taps:
        return None
    common, ahead = math.gcd(stride, dilation), (before + remainder - taps[0] * dilation) // stride
    windows = WindowAxis(_length(axis), axis.count, len(taps), 1, dilation // common, ahead)
    return _Phase(range(taps[0], kernel, stride // common), windows)


def can_split(image: Tensor, w: Tensor, axes: Sequence[WindowAxis]) -> bool:
    """Whether `spread_by_phase` applies, and is worth it."""
    return (
        is_blockable(image)
        and facts.stored_tensor(w.value) is not None
        and 1 < math.prod(a.stride for a in axes) <= _MOST_PHASES
        and fixed(n for a in axes for n in (a.kernel, a.before)) is not None
    )


def spread_by_phase(windows: Tensor, w: Tensor, axes: Sequence[WindowAxis], groups: int) -> Tensor:
    """`windows.spread` over two axes. With the channels last, phases interleave in long runs."""
    b, (rows, columns), batch = windows.b, axes, windows.size(0)
    channels, height, width = w.size(1) * groups, _length(rows), _length(columns)
    assert isinstance(channels, int)
    lines = [batch * height, width, channels]

    def part(row: _Phase | None, column: _Phase | None) -> Tensor | None:
        if row is None or column is None:
            return None
        starts, steps = zip(*((p.taps.start, p.taps.step) for p in (row, column)), strict=True)
        taps = w.slice(starts, [END, END], [2, 3], steps)
        found = spread(windows, taps, [row.axis, column.axis], groups)
        # With three axes, the runtime's optimiser cannot move the transpose past the interleaving.
        return found.transpose([0, 2, 3, 1]).reshape(lines)

    parts = [
        [part(_phase(rows, i), _phase(columns, j)) for j in range(columns.stride)]
        for i in range(rows.stride)
    ]
    first, *others = (one for line in parts for one in line)
    if first is not None and all(one is None for one in others):
        gaps = [(rows.stride - 1) * width, (columns.stride - 1) * channels]
        joined = first.op("Pad", [0, 0, 0, 0, *gaps])
    else:
        zeros = windows.like(0).expand(lines)
        filled = [[zeros if one is None else one for one in line] for line in parts]
        joined = b.concat([b.concat(line, 2) for line in filled], 1)
    whole = [height * rows.stride, width * columns.stride]
    image = joined.reshape([batch, *whole, channels])
    if fixed(n - a.size for n, a in zip(whole, axes, strict=True)) != [0, 0]:
        image = image.slice([0, 0], [rows.size, columns.size], [1, 2])
    return into_blocks(image.transpose([0, 3, 1, 2]), channels)
