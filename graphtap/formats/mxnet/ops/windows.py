"""Convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from graphtap.formats.mxnet.attributes import NodeError
from graphtap.formats.mxnet.ops.indexing import window
from graphtap.formats.mxnet.ops.registry import (
    Size,
    SymbolOp,
    Unsupported,
    lowers,
    rank,
    shape,
    sizes,
    with_shape,
)
from graphtap.graph.builder import Tensor
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.dims import Dim


@dataclass(frozen=True)
class Window:
    """A sliding window's settings. Each list has one entry for each spatial axis."""

    kernel: list[int]
    stride: list[int]
    pad: list[int]
    dilate: list[int]

    @property
    def reach(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilate, strict=True)]


def _per_axis(op: SymbolOp, name: str, count: int, default: int) -> list[int]:
    items = op.attrs.integers(name, least=default) or [default] * count
    if len(items) < count:
        raise NodeError(f"has {len(items)} entries in {name}, for {count} axes")
    return items[:count]


def _window(op: SymbolOp) -> Window:
    kernel = op.attrs.integers("kernel", least=1)
    if not 1 <= len(kernel) <= 3:
        raise NodeError("needs a kernel with one to three axes")
    defaults = {"stride": 1, "pad": 0, "dilate": 1}
    return Window(kernel, *(_per_axis(op, name, len(kernel), n) for name, n in defaults.items()))


def _channels_last(op: SymbolOp) -> bool:
    return op.attrs.choice("layout", "NCHW NCW NCDHW NHWC NWC NDHWC").endswith("C")


def _to_channels_first(x: Tensor) -> Tensor:
    return x.transpose([0, rank(x) - 1, *range(1, rank(x) - 1)])


def _in_layout(op: SymbolOp, x: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    if not _channels_last(op):
        return compute(x)
    return compute(_to_channels_first(x)).transpose([0, *range(2, rank(x)), 1])


def _demand_room(op: SymbolOp, x: Tensor, slide: Window) -> None:
    for size, pad, reach in zip(shape(x)[2:], slide.pad, slide.reach, strict=True):
        op.require(size + 2 * pad, "at least", reach, "slides a window of <wanted> over <found>")


def _filters(op: SymbolOp, first: Dim, second: Dim, kernel: Sequence[int]) -> Tensor:
    if _channels_last(op):
        return _to_channels_first(op.weight(1, first, *kernel, second))
    return op.weight(1, first, second, *kernel)


def _share(op: SymbolOp, count: Dim, groups: int) -> Dim:
    share = dims.floor_divide(count, groups)
    op.require(count, "equal", share * groups, f"cannot divide <found> channels in {groups} groups")
    return share


@lowers("Convolution", "Convolution_v1")
def _convolution(op: SymbolOp) -> Tensor:
    slide, groups = _window(op), op.attrs.integer("num_group", 1, least=1)
    count = op.attrs.integer("num_filter", least=1)
    _share(op, count, groups)

    def compute(x: Tensor) -> Tensor:
        weight = _filters(op, count, _share(op, shape(x)[1], groups), slide.kernel)
        bias = None if op.attrs.flag("no_bias") else op.weight(2, count)
        _demand_room(op, x, slide)
        return x.op("Conv", weight, bias, pads=slide.pad * 2, group=groups, **_steps(slide))

    return _in_layout(op, op.ranked(len(slide.kernel) + 2), compute)


def _steps(slide: Window) -> dict[str, list[int]]:
    return {"kernel_shape": slide.kernel, "strides": slide.stride, "dilations": slide.dilate}


def deconvolve(
    op: SymbolOp,
    x: Tensor,
    slide: Window,
    count: int,
    groups: int,
    bias: bool,
    extra: Sequence[int],
) -> Tensor:
    """A transposed convolution with `count` filters, and `extra` entries after each axis."""
    _share(op, shape(x)[1], groups)
    weight = _filters(op, shape(x)[1], _share(op, count, groups), slide.kernel)
    y = x.op(
        "ConvTranspose",
        weight,
        op.weight(2, count) if bias else None,
        pads=slide.pad * 2,
        output_padding=extra if any(extra) else None,
        group=groups,
        **_steps(slide),
    )
    for dim in shape(y)[2:]:
        op.require(dim, "at least", 1, "leaves nothing of its input")
    return y


@lowers("Deconvolution")
def _deconvolution(op: SymbolOp) -> Tensor:
    slide, groups = _window(op), op.attrs.integer("num_group", 1, least=1)
    count, bias = op.attrs.integer("num_filter", least=1), not op.attrs.flag("no_bias", True)
    axes = len(slide.kernel)
    target = _per_axis(op, "target_shape", axes, 0)

    def compute(x: Tensor) -> Tensor:
        if not any(target):
            return deconvolve(op, x, slide, count, groups, bias, _per_axis(op, "adj", axes, 0))
        # A target overrides the padding, and takes the middle of the whole result.
        whole = Window(slide.kernel, slide.stride, [0] * axes, slide.dilate)
        y = deconvolve(op, x, whole, count, groups, bias, [])
        spans = {a: ((y.size(a) - n + 1) // 2, n) for a, n in enumerate(target, 2)}
        return window(op, y, spans)

    return _in_layout(op, op.ranked(axes + 2), compute)


@lowers("Pooling", "Pooling_v1")
def _pooling(op: SymbolOp) -> Tensor:
    kind = op.attrs.choice("pool_type", "max avg sum lp")
    power = op.attrs.integer("p_value") if kind == "lp" else 1
    if power not in (1, 2, 3):
        raise Unsupported(f"p_value={power}")
    whole = op.attrs.flag("global_pool")

    def compute(x: Tensor) -> Tensor:
        x = x if power == 1 else x * x if power == 2 else x * x * x
        y = _pool_whole(x, kind) if whole else _pool(op, x, kind)
        return y if power == 1 else y.op("Sign") * y.op("Abs") ** (1 / power)

    x = op.ranked(3, 4, 5) if whole else op.ranked(len(_window(op).kernel) + 2)
    return _in_layout(op, x, compute)


def _pool_whole(x: Tensor, kind: str) -> Tensor:
    if kind in ("max", "avg"):
        return x.op("GlobalMaxPool" if kind == "max" else "GlobalAveragePool")
    return x.sum(list(range(2, rank(x))), keepdims=True)


def _overhang(op: SymbolOp, x: Tensor, slide: Window) -> list[int]:
    """The extra padding that makes a pooled size round up. No average counts it."""
    convention = op.attrs.choice("pooling_convention", "valid full same")
    if convention == "same":
        return [k - 1 for k in slide.kernel]
    _demand_room(op, x, slide)
    if convention == "valid":
        return [0] * len(slide.kernel)
    axes = zip(shape(x)[2:], slide.kernel, slide.stride, slide.pad, strict=True)
    return [(k - n - 2 * p) % s if isinstance(n, int) else s - 1 for n, k, s, p in axes]


def _pool(op: SymbolOp, x: Tensor, kind: str) -> Tensor:
    """Pooling, padded by hand: ONNX's `ceil_mode` drops a window wholly in the padding."""
    slide = _window(op)
    over, none = _overhang(op, x, slide), [0] * len(slide.pad)
    after = [pad + more for pad, more in zip(slide.pad, over, strict=True)]
    # The runtime refuses padding that is as wide as the kernel.
    narrow = all(pad < k for pad, k in zip(after, slide.kernel, strict=True))
    counts_pad = kind != "avg" or op.attrs.flag("count_include_pad", True)

    def pool(op_type: str, y: Tensor, pads: list[int] | None = None, **attrs: bool) -> Tensor:
        return y.op(op_type, kernel_shape=slide.kernel, strides=slide.stride, pads=pads, **attrs)

    def padded(y: Tensor, before: list[int], behind: list[int], fill: float) -> Tensor:
        return y.op("Pad", [0, 0, *before, 0, 0, *behind], y.like(fill))

    def spread(y: Tensor, before: list[int], behind: list[int]) -> Tensor:
        """The sum of each window, over the size of the kernel."""
        if narrow:
            return pool("AveragePool", y, before + behind, count_include_pad=True)
        return pool("AveragePool", padded(y, before, behind, 0), count_include_pad=True)

    if kind == "max":
        if narrow:
            return pool("MaxPool", x, slide.pad + after)
        return pool("MaxPool", padded(x, slide.pad, after, float(np.finfo(x.dtype.numpy()).min)))
    if kind != "avg":
        return spread(x, slide.pad, after) * math.prod(slide.kernel)
    if counts_pad and not any(over):
        return spread(x, slide.pad, after)
    if narrow and not (counts_pad and any(slide.pad)):
        return pool("AveragePool", x, slide.pad + after, count_include_pad=False)
    margin = slide.pad if counts_pad else none
    counted = [size + 2 * pad for size, pad in zip(sizes(x)[2:], margin, strict=True)]
    ones = x.like(1).expand([1, 1, *counted])
    share = spread(ones, none, over) if counts_pad else spread(ones, slide.pad, after)
    total = spread(x, slide.pad, after)
    # A window wholly in the padding gives zero.
    return with_shape(total / (share + share.equal(0).cast(x.dtype)), shape(total))


@lowers("_contrib_AdaptiveAvgPooling2D")
def _adaptive_pool(op: SymbolOp) -> Tensor:
    x, target = op.ranked(4), op.attrs.integers("output_size", least=1) or [1]
    height, width = target[0], target[-1]
    if height == width == 1:
        return x.op("GlobalAveragePool")

    def averaging(size: Size, count: int) -> Tensor:
        """A matrix with the weights of one bin in each row."""
        bins, places = op.b.arange(count).unsqueeze([1]), op.b.arange(size)
        starts, ends = bins * size // count, ((bins + 1) * size + (count - 1)) // count
        return ((places >= starts) & (places < ends)).cast(x.dtype) / (ends - starts).cast(x.dtype)

    y = averaging(x.size(2), height) @ x @ averaging(x.size(3), width).transpose([1, 0])
    return with_shape(y, (*shape(x)[:2], height, width))
