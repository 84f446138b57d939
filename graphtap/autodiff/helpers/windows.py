"""The sliding windows of convolutions and pools, and the three linear maps that they define."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphtap.autodiff.helpers.blocked import ON_ACCELERATOR, UNOPTIMISED
from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.helpers.sizes import CHUNK, Size, at_least, fixed, half, in_chunks, product
from graphtap.autodiff.registry import Op
from graphtap.graph.builder import END, Builder, Tensor


@dataclass(frozen=True)
class WindowAxis:
    """One spatial axis: `count` windows over `size` elements, after `before` of padding."""

    size: Size
    count: Size
    kernel: Size
    stride: int = 1
    dilation: int = 1
    before: Size = 0

    @property
    def reach(self) -> Size:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def span(self) -> Size:
        """The distance from the start of the first window to the end of the last."""
        return (self.count - 1) * self.stride + self.reach

    @property
    def after(self) -> Size:
        """How far the last window overhangs. It is negative if it leaves elements unread."""
        return self.span - self.before - self.size


def stated_axes(op: Op, image: Tensor, windows: Tensor, kernel: Sequence[Size]) -> list[WindowAxis]:
    """The spatial axes, padded as the `pads` attribute says."""
    ones = [1] * len(kernel)
    strides, dilations = op.attr("strides") or ones, op.attr("dilations") or ones
    explicit = op.attr("auto_pad", "NOTSET") in ("NOTSET", "")
    pads = (explicit and op.attr("pads")) or [0] * len(kernel)
    return [
        WindowAxis(image.size(i + 2), windows.size(i + 2), k, strides[i], dilations[i], pads[i])
        for i, k in enumerate(kernel)
    ]


def centred(axis: WindowAxis, padding: Size, odd_first: bool) -> WindowAxis:
    """`axis` with `padding` shared between its two ends."""
    return replace(axis, before=half(padding + 1 if odd_first else padding))


def pad(x: Tensor, before: Sequence[Size], after: Sequence[Size]) -> Tensor:
    """Add zeros around the spatial axes, or crop them by negative amounts."""
    if fixed([*before, *after]) == [0] * 2 * len(before):
        return x
    return x.op("Pad", [0, 0, *before, 0, 0, *after])


def framed(x: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
    """Exactly the part of the padded image that the windows span."""
    return pad(x, [a.before for a in axes], [a.after for a in axes])


def unframed(x: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
    """The transpose of `framed`."""
    return pad(x, [-a.before for a in axes], [-a.after for a in axes])


def _steps(axes: Sequence[WindowAxis]) -> dict[str, list[int]]:
    return {"strides": [a.stride for a in axes], "dilations": [a.dilation for a in axes]}


def _padded_conv(
    x: Tensor, w: Tensor, before: Sequence[Size], after: Sequence[Size], **attrs: object
) -> Tensor:
    pads = fixed([*before, *after])
    if pads is not None and min(pads) >= 0:
        return x.op("Conv", w, pads=pads, **attrs)
    return pad(x, before, after).op("Conv", w, **attrs)


def convolve(image: Tensor, w: Tensor, axes: Sequence[WindowAxis], groups: int = 1) -> Tensor:
    """The weighted sum of each window."""
    before, after = [a.before for a in axes], [a.after for a in axes]
    return _padded_conv(image, w, before, after, group=groups, **_steps(axes))


def spread(windows: Tensor, w: Tensor, axes: Sequence[WindowAxis], groups: int = 1) -> Tensor:
    """The transpose of `convolve`: each window's value goes back to its elements, weighted."""
    # Without constant folding, the weights would be flipped in every run.
    if any(a.stride > 1 for a in axes) or windows.b.root.meta.get(UNOPTIMISED):
        return _transposed_conv(windows, w, axes, groups)
    # Conv has faster kernels than ConvTranspose, and keeps the CPU's blocked layout.
    before = [a.reach - 1 - a.before for a in axes]
    after = [a.reach - 1 - a.after for a in axes]
    flipped = _flipped(w, axes, groups)
    return _padded_conv(windows, flipped, before, after, group=groups, **_steps(axes))


def _transposed_conv(windows: Tensor, w: Tensor, axes: Sequence[WindowAxis], groups: int) -> Tensor:
    attrs = {"group": groups, **_steps(axes)}
    before, after = fixed(a.before for a in axes), fixed(a.after for a in axes)
    if before is None or after is None or min(before) < 0:
        return unframed(windows.op("ConvTranspose", w, **attrs), axes)
    # CUDA has no kernel for pads that differ at the two ends, so equal ones come first.
    uneven = [] if windows.b.root.meta.get(ON_ACCELERATOR) else [[max(n, 0) for n in after]]
    for ends in (before, *uneven):
        extra = [end - n for end, n in zip(ends, after, strict=True)]
        if all(0 <= n < a.stride for n, a in zip(extra, axes, strict=True)):
            pads = [*before, *ends]
            return windows.op("ConvTranspose", w, pads=pads, output_padding=extra, **attrs)
    return unframed(windows.op("ConvTranspose", w, **attrs), axes)


def _flipped(w: Tensor, axes: Sequence[WindowAxis], groups: int) -> Tensor:
    """The kernel mirrored, with the input and output channels of each group swapped."""
    outputs, inputs, kernel = w.size(0) // groups, w.size(1), [a.kernel for a in axes]
    count = product(kernel)
    # The runtime is slow at slicing or transposing along a short last axis.
    taps = w.reshape([groups, outputs, inputs * count]).transpose([0, 2, 1])
    if fixed([count]) != [1]:
        taps = taps.reshape([groups * inputs, count, outputs]).slice(-1, -END, 1, -1)
        taps = taps.transpose([0, 2, 1])
    return taps.reshape([groups * inputs, outputs, *kernel])


def lattice(b: Builder, counts: Sequence[Size], steps: Sequence[Size]) -> Tensor:
    """The flat position of every point of a lattice, as a vector."""
    found = b.const([0])
    for count, step in zip(counts, steps, strict=True):
        found = (found.unsqueeze(1) + b.arange(count) * step).reshape([-1])
    return found


def window_positions(b: Builder, axes: Sequence[WindowAxis], batch: Size) -> tuple[Tensor, Tensor]:
    """Where the windows start in a flat batch of `framed` images, and their elements' offsets."""
    pitches = [product(a.span for a in axes[i:]) for i in range(len(axes) + 1)]
    strides = [a.stride * pitch for a, pitch in zip(axes, pitches[1:], strict=True)]
    dilations = [a.dilation * pitch for a, pitch in zip(axes, pitches[1:], strict=True)]
    starts = lattice(b, [batch, *(a.count for a in axes)], [pitches[0], *strides])
    return starts, lattice(b, [a.kernel for a in axes], dilations)


def correlate(
    image: Tensor, windows: Tensor, w: Tensor, axes: Sequence[WindowAxis], groups: int = 1
) -> Tensor:
    """The gradient of `convolve` at its kernel `w`, given that of its result, `windows`.

    It is a product with the image's unfolded patches, of which only a chunk exists at a time.
    """
    b, batch = image.b, image.size(0)
    outputs, inputs, taps = w.size(0) // groups, w.size(1), product(a.kernel for a in axes)
    # With one channel a group, matrices would be vectors, and patches copied number by number.
    depthwise = groups > 1 and fixed([inputs, outputs]) == [1, 1]
    blocks = 1 if depthwise else groups
    pixels = _channels_last(wide(framed(image, axes)), blocks, product(a.span for a in axes))
    rows = _channels_last(wide(windows), blocks, product(a.count for a in axes))
    starts, offsets = window_positions(b, axes, batch)
    is_pointwise = fixed([taps, *(a.stride for a in axes)]) == [1] * (len(axes) + 1)

    def add_chunk(start: Size, end: Size, total: Tensor) -> list[Tensor]:
        part = rows.slice(start, end, 1)
        if is_pointwise and not depthwise:
            return [total + part.transpose([0, 2, 1]) @ pixels.slice(start, end, 1)]
        patches = pixels.op("Gather", starts.slice(start, end).unsqueeze(1) + offsets, axis=1)
        if depthwise:
            products = (patches * part.unsqueeze(2)).reshape([-1, taps * groups])
            return [total + products.sum(0).reshape_like(total)]
        patches = patches.reshape([groups, -1, taps * inputs])
        return [total + part.transpose([0, 2, 1]) @ patches]

    # Each chunk adds to the whole kernel, which a very short one would not repay.
    step = at_least(CHUNK // (taps * inputs * groups), 512)
    shape = [taps, groups] if depthwise else [groups, outputs, taps * inputs]
    (total,) = in_chunks(b, rows.size(1), step, [b.full(shape, 0, rows.dtype)], add_chunk)
    if depthwise:
        return total.transpose([1, 0]).reshape_like(w)
    return total.reshape([groups * outputs, taps, inputs]).transpose([0, 2, 1]).reshape_like(w)


def _channels_last(x: Tensor, blocks: int, area: Size) -> Tensor:
    """N × C × … as `blocks` tables, each with a row for each pixel of the batch."""
    batch, width = x.size(0), x.size(1) // blocks
    # The runtime has fast kernels only for transposes that move one axis.
    pixels = x.reshape([batch, blocks * width, area]).transpose([0, 2, 1])
    if blocks == 1:
        return pixels.reshape([1, batch * area, width])
    return pixels.reshape([batch * area, blocks, width]).transpose([1, 0, 2])


def axis_count(op: Op) -> int:
    """How many spatial axes a convolution has, or 0 if only the run will tell."""
    counts = [x.rank - 2 for x in (op[0], op[1], op.output) if x.rank is not None]
    counts += [
        len(op.attr(name, []))
        for name in ("kernel_shape", "strides", "dilations", "output_padding")
    ]
    return max(*counts, len(op.attr("pads", [])) // 2)


def kernel_of(op: Op, count: int) -> list[Size]:
    return list(op.attr("kernel_shape") or (op[1].size(axis + 2) for axis in range(count)))
