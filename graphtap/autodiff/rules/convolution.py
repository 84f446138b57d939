"""Convolutions."""

from __future__ import annotations

from dataclasses import replace

from graphtap.autodiff.registry import Op, rule
from graphtap.autodiff.rules.activations import Activation
from graphtap.autodiff.rules.normalisation_spatial import by_channel, channel_sum
from graphtap.autodiff.rules.numerics import wide
from graphtap.autodiff.rules.positions import ungather
from graphtap.autodiff.rules.sizes import Size, at_least
from graphtap.autodiff.rules.windows import (
    Axis,
    centred,
    convolve,
    correlate,
    framed,
    pad,
    spread,
    stated_axes,
    window_positions,
)
from graphtap.errors import GradientError, listing
from graphtap.graph.builder import END, Tensor


def kernel_of(op: Op) -> list[Size]:
    if stated := op.attr("kernel_shape"):
        return list(stated)
    return [op[1].size(axis + 2) for axis in range(_axis_count(op, op[1], op.input, op.output))]


def _axis_count(op: Op, *images: Tensor) -> int:
    counts = [x.rank - 2 for x in images if x.rank is not None]
    counts += [len(op.attr("strides", [])), len(op.attr("dilations", []))]
    count = max(*counts, len(op.attr("pads", [])) // 2)
    if not count:
        raise GradientError(
            f"the {op.node.op_type} node {op.node.name!r} does not say how many axes it has. Give "
            "it `strides`, or declare the shapes of its inputs."
        )
    return count


def _conv_axes(op: Op) -> list[Axis]:
    axes = stated_axes(op, op.input, op.output, kernel_of(op))
    mode = op.attr("auto_pad", "")
    if not mode.startswith("SAME"):
        return axes
    return [centred(a, a.span - a.size, mode == "SAME_LOWER") for a in axes]


@rule("Conv")
def conv(op: Op, grad: Tensor) -> list[Tensor | None]:
    x, w, axes, groups = op[0], op[1], _conv_axes(op), op.attr("group", 1)
    return [
        spread(grad, w, axes, groups) if op.needs(0) else None,
        correlate(x, grad, w, axes, groups) if op.needs(1) else None,
        channel_sum(grad) if op.needs(2) else None,
    ]


@rule("FusedConv", "com.microsoft")
def fused_conv(op: Op, grad: Tensor) -> list[Tensor | None]:
    """activation(Conv(x, w, bias) + z)"""
    if name := op.attr("activation"):
        attrs = {k: v for k, v in op.node.attributes.items() if not k.startswith("activation")}
        inner, z = op.b.op("Conv", *op.inputs[:3], **attrs), op.optional(3)
        activation = Activation(name.lower(), *op.attr("activation_params", []))
        grad = grad * activation.slope(inner if z is None else inner + z, op.output)
    return [*conv(op, grad), grad]


def _transposed_axes(op: Op) -> list[Axis]:
    """The axes of the convolution that takes the output's shape to the input's."""
    axes = stated_axes(op, op.output, op.input, kernel_of(op))
    mode = op.attr("auto_pad", "")
    if not mode.startswith("SAME") and not op.attr("output_shape"):
        return axes
    extras = op.attr("output_padding") or [0] * len(axes)
    return [
        centred(a, at_least(a.span + extra - a.size, 0), mode != "SAME_UPPER")
        for a, extra in zip(axes, extras, strict=True)
    ]


@rule("ConvTranspose")
def conv_transpose(op: Op, grad: Tensor) -> list[Tensor | None]:
    x, w, axes, groups = op[0], op[1], _transposed_axes(op), op.attr("group", 1)
    return [
        convolve(grad, w, axes, groups) if op.needs(0) else None,
        correlate(grad, x, w, axes, groups) if op.needs(1) else None,
        channel_sum(grad) if op.needs(2) else None,
    ]


@rule("Col2Im")
def col2im(op: Op, grad: Tensor) -> Tensor:
    """Unfold the patches that the node folded."""
    lengths = [x.size(0) for x in (op[1], op[2])]
    count = next((n for n in lengths if isinstance(n, int)), 0) or _axis_count(op, op.output)
    if count != 2 and max(op.attr("dilations") or [1]) > 1:
        raise GradientError(
            f"the Col2Im node {op.node.name!r} has `dilations` and {count} spatial axes, for which "
            "ONNX Runtime mixes up the channels. Fold two axes at a time."
        )
    pads = op.attr("pads") or [0] * 2 * count
    kernel = [op[2].op("Gather", axis) for axis in range(count)]
    axes = [
        replace(a, count=(a.size + a.before + after - a.reach) // a.stride + 1)
        for a, after in zip(stated_axes(op, grad, grad, kernel), pads[count:], strict=True)
    ]
    starts, offsets = window_positions(op.b, axes, 1)
    patches = by_channel(framed(grad, axes)).op("Gather", offsets.unsqueeze(1) + starts, axis=2)
    return patches.reshape_like(op.input)


@rule("CausalConvWithState")
@rule("CausalConvWithState", "com.microsoft")
def causal_conv_with_state(
    op: Op, grad: Tensor | None, grad_state: Tensor | None = None, *_: Tensor | None
) -> list[Tensor | None]:
    """A depthwise convolution of the past state and the input, joined. The state is their end."""
    _require_plain_layout(op)
    x, w, bias, past = wide(op[0]), wide(op[1]), op.optional(2), op.optional(3)
    length, dilation = x.size(2), op.attr("dilation", 1)
    history = (w.size(2) - 1) * dilation
    joined = pad(x, [history], [0]) if past is None else op.b.concat([wide(past), x], 2)
    times = (op.b.arange(w.size(2)) * dilation).unsqueeze(1) + op.b.arange(length)
    patches, taps = joined.op("Gather", times, axis=2), w.transpose([0, 2, 1])
    dy = x.zeros_like() if grad is None else wide(grad)
    if op.attr("activation", "none") != "none":
        z = (patches * taps).sum(2)
        z = z if bias is None else z + wide(bias).unsqueeze(1)
        gate = z.op("Sigmoid")
        dy = dy * gate * (1 + z * (1 - gate))
    djoined = ungather(dy.unsqueeze(2) * taps, times, joined, 2)
    if grad_state is not None:
        djoined = djoined + pad(wide(grad_state), [length], [0])
    dw = (patches * dy.unsqueeze(2)).sum([0, 3]).unsqueeze(1)
    return [djoined.slice(history, END, 2), dw, channel_sum(dy), djoined.slice(0, history, 2)]


def _require_plain_layout(op: Op) -> None:
    stated = {name: op.attr(name) for name in op.node.attributes}
    others = [
        k for k, v in stated.items() if k not in ("activation", "dilation") and v != (k == "ndim")
    ]
    if others or any(x is not None for x in op.inputs[4:]):
        raise GradientError(
            f"the CausalConvWithState node {op.node.name!r} has a gradient rule only for plain "
            f"batch × channels × length tensors, but it has {listing(others) or 'extra inputs'}. "
            "Export the model without this fusion."
        )
