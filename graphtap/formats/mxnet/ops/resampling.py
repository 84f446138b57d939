"""Operators that change the size of an image, or sample it."""

from __future__ import annotations

import functools
import operator

from graphtap.formats.mxnet.ops.registry import (
    Size,
    SymbolOp,
    Unsupported,
    dim_of,
    lowers,
    reshape,
    shape,
    sizes,
    with_shape,
)
from graphtap.formats.mxnet.ops.shapes import joined
from graphtap.formats.mxnet.ops.windows import Window, deconvolve
from graphtap.graph.builder import Tensor
from graphtap.graph.facts import DataType

_NEAREST = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


@lowers("UpSampling")
def _up_sampling(op: SymbolOp) -> Tensor:
    x, scale = op.ranked(4), op.attrs.integer("scale", least=1)
    if op.attrs.choice("sample_type", "nearest bilinear", required=True) == "bilinear":
        count = op.attrs.integer("num_filter", least=1)
        slide = Window([2 * scale - scale % 2] * 2, [scale] * 2, [scale // 2] * 2, [1, 1])
        return deconvolve(op, x, slide, count, count, False, [])
    first = x.op("Resize", None, op.b.const([1, 1, scale, scale], DataType.FLOAT), **_NEAREST)
    parts = [first, *(_enlarged(op, other, first) for other in op.inputs[1:])]
    if op.attrs.choice("multi_input_mode", "concat sum") == "concat":
        return joined(op, parts, 1)
    for part in parts[1:]:
        op.require(shape(part)[1], "equal", shape(x)[1], "adds <found> channels to <wanted>")
    return functools.reduce(operator.add, parts)


def _enlarged(op: SymbolOp, x: Tensor, like: Tensor) -> Tensor:
    """UpSampling's inputs, each enlarged by the whole factor that gives it the first one's size."""
    factor = op.scope.likely(shape(like)[2]) // max(op.scope.likely(shape(x)[2]), 1)
    for have, wanted in zip(shape(x)[2:], shape(like)[2:], strict=True):
        op.require(have * factor, "equal", wanted, "cannot enlarge an input to a size of <wanted>")
    y = x.op("Resize", None, op.b.const([1, 1, factor, factor], DataType.FLOAT), **_NEAREST)
    return with_shape(y, shape(x)[:2] + shape(like)[2:])


def _scaled(op: SymbolOp, size: Size, scale: float) -> Size:
    """A size times a scale, rounded down from a product in float32, as MXNet does."""
    numerator, denominator = scale.as_integer_ratio()
    if denominator <= 64:
        return size * numerator // denominator
    known = op.b.const(size, DataType.INT64) if isinstance(size, int) else size
    return (known.cast(DataType.FLOAT) * scale).cast(DataType.INT64)


def _resized(op: SymbolOp, axis: int, word: str) -> Size:
    modes = "size like odd_scale to_even_down to_even_up to_odd_down to_odd_up"
    size, mode = op[0].size(axis), op.attrs.choice("mode", modes)
    if mode == "like":
        return op[1].size(axis)
    if mode == "size" and "scale_height" not in op.attrs:
        return op.attrs.integer(word, 1, least=1)
    if mode == "size":
        return _scaled(op, size, op.attrs.number(f"scale_{word}"))
    even = size // 2 * 2
    if mode == "odd_scale":
        return _scaled(op, even, op.attrs.number(f"scale_{word}")) + (size - even)
    if mode in ("to_even_down", "to_odd_up"):
        return even + int(mode == "to_odd_up")
    return (size + 1) // 2 * 2 - int(mode == "to_odd_down")


@lowers("_contrib_BilinearResize2D")
def _bilinear_resize(op: SymbolOp) -> Tensor:
    x = op.ranked(4)
    target = [*sizes(x)[:2], _resized(op, 2, "height"), _resized(op, 3, "width")]
    how = "align_corners" if op.attrs.flag("align_corners", True) else "half_pixel"
    for axis in (2, 3):
        if dim_of(target[axis]) == 1:
            # MXNet then takes the first entry, and ONNX the middle.
            x = x.slice(0, 1, axis)
    y = x.op("Resize", None, None, target, mode="linear", coordinate_transformation_mode=how)
    return with_shape(y, [dim_of(size) for size in target])


@lowers("BilinearSampler")
def _bilinear_sampler(op: SymbolOp) -> Tensor:
    x, grid = op.ranked(4), op[1]
    grid = op.shaped(1, (shape(x)[0], 2, *shape(grid)[2:4]))
    return _sampled(x, grid)


def _sampled(x: Tensor, grid: Tensor) -> Tensor:
    y = x.op("GridSample", grid.transpose([0, 2, 3, 1]), align_corners=1)
    return with_shape(y, shape(x)[:2] + shape(grid)[2:])


def _affine_grid(op: SymbolOp, index: int) -> Tensor:
    """Where a matrix of 2 × 3 sends each place of the target, in coordinates from -1 to 1."""
    if op.attrs.choice("transform_type", "affine warp", required=True) == "warp":
        raise Unsupported("transform_type=warp")
    height, width = op.attrs.integers("target_shape", least=2)
    matrices = op.shaped(index, (shape(op[0])[0], 6))

    def places(count: int) -> Tensor:
        return op.b.arange(count).cast(matrices.dtype) * (2 / (count - 1)) - 1

    rows = reshape(matrices, [matrices.size(0), 2, 3, 1, 1])
    across, down, shift = (rows.op("Gather", column, axis=2) for column in range(3))
    grid = across * places(width) + down * places(height).unsqueeze([1]) + shift
    return with_shape(grid, (shape(matrices)[0], 2, height, width))


@lowers("GridGenerator")
def _grid_generator(op: SymbolOp) -> Tensor:
    return _affine_grid(op, 0)


@lowers("SpatialTransformer")
def _spatial_transformer(op: SymbolOp) -> Tensor:
    return _sampled(op.ranked(4), _affine_grid(op, 1))
