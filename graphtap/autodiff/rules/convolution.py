"""Gradients of convolutions, and of Col2Im."""

from __future__ import annotations

from collections.abc import Callable

from graphtap.autodiff.helpers.activations import Activation
from graphtap.autodiff.helpers.blocked import declared
from graphtap.autodiff.helpers.channels import by_channel, channel_sum
from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.helpers.phases import can_split, spread_by_phase
from graphtap.autodiff.helpers.positions import ungather
from graphtap.autodiff.helpers.sizes import at_least
from graphtap.autodiff.helpers.windows import (
    WindowAxis,
    axis_count,
    centred,
    convolve,
    correlate,
    kernel_of,
    pad,
    spread,
    stated_axes,
)
from graphtap.autodiff.registry import Op, rule
from graphtap.errors import GradientError, listing
from graphtap.graph.builder import END, Tensor

Grads = list[Tensor | None]


def _at_any_rank(op: Op, through: Callable[[int], Grads]) -> Grads:
    """`through(axis_count)`, with a branch for each count if it is not known."""
    if count := axis_count(op):
        return through(count)
    wanted = [i for i in range(len(op.inputs)) if op.needs(i)]

    def starting_at(count: int) -> list[Tensor]:
        def own() -> list[Tensor]:
            return [g for i, g in enumerate(through(count)) if i in wanted and g is not None]

        if count == 3:
            return own()
        fits = op[1].shape.op("Size").equal(count + 2)
        return op.b.branch(fits, own, lambda: starting_at(count + 1))

    found = dict(zip(wanted, starting_at(1), strict=True))
    return [found.get(i) for i in range(len(op.inputs))]


def _conv_axes(op: Op, count: int) -> list[WindowAxis]:
    axes = stated_axes(op, op.input, op.output, kernel_of(op, count))
    mode = op.attr("auto_pad", "")
    if not mode.startswith("SAME"):
        return axes
    return [centred(a, a.span - a.size, mode == "SAME_LOWER") for a in axes]


@rule("Conv")
def conv(op: Op, grad: Tensor) -> Grads:
    x, w, groups = op[0], op[1], op.attr("group", 1)

    def through(count: int) -> Grads:
        axes = _conv_axes(op, count)
        transposed = spread_by_phase if can_split(x, w, axes) else spread
        return [
            declared(transposed(grad, w, axes, groups), x) if op.needs(0) else None,
            correlate(x, grad, w, axes, groups) if op.needs(1) else None,
            channel_sum(grad) if op.needs(2) else None,
            # The summand of a FusedConv.
            grad if op.needs(3) else None,
        ]

    return _at_any_rank(op, through)


@rule("FusedConv", "com.microsoft")
def fused_conv(op: Op, grad: Tensor) -> list[Tensor | None]:
    """The forward pass is activation(Conv(x, w, bias) + z)."""
    if name := op.attr("activation"):
        attrs = {k: v for k, v in op.node.attributes.items() if not k.startswith("activation")}
        inner, z = op[0].op("Conv", *op.inputs[1:3], **attrs), op.optional(3)
        activation = Activation(name.lower(), *op.attr("activation_params", []))
        grad = grad * activation.slope(inner if z is None else inner + z, op.output)
    return conv(op, grad)


def _transposed_axes(op: Op, count: int) -> list[WindowAxis]:
    """The axes of the convolution that takes the output's shape to the input's."""
    axes = stated_axes(op, op.output, op.input, kernel_of(op, count))
    mode = op.attr("auto_pad", "")
    if not mode.startswith("SAME") and not op.attr("output_shape"):
        return axes
    extras = op.attr("output_padding") or [0] * len(axes)
    return [
        centred(a, at_least(a.span + extra - a.size, 0), mode != "SAME_UPPER")
        for a, extra in zip(axes, extras, strict=True)
    ]


@rule("ConvTranspose")
def conv_transpose(op: Op, grad: Tensor) -> Grads:
    x, w, groups = op[0], op[1], op.attr("group", 1)

    def through(count: int) -> Grads:
        axes = _transposed_axes(op, count)
        return [
            declared(convolve(grad, w, axes, groups), x) if op.needs(0) else None,
            correlate(grad, x, w, axes, groups) if op.needs(1) else None,
            channel_sum(grad) if op.needs(2) else None,
        ]

    return _at_any_rank(op, through)


@rule("Col2Im")
def col2im(op: Op, grad: Tensor) -> Tensor:
    """Unfold the patches that the node folded."""
    b, stated, pads = op.b, op.attr("dilations") or [1], op.attr("pads")
    if len(stated) != 2 and max(stated) > 1:
        raise GradientError(
            f"the Col2Im node {op.node.name!r} has `dilations` and {len(stated)} spatial axes, for "
            "which ONNX Runtime mixes up the channels. Fold two axes at a time."
        )
    if pads:
        grad = pad(grad, pads[: len(pads) // 2], pads[len(pads) // 2 :])
    sizes, zeros = grad.op("Shape", start=2), op[2] * 0
    strides, dilations = (b.ints(op.attr(name) or zeros + 1) for name in ("strides", "dilations"))
    places, last = b.arange(sizes.reduce("ReduceProd")).reshape(sizes), (op[2] - 1) * dilations
    starts = places.op("Slice", zeros, sizes - last, None, strides).reshape([-1])
    offsets = places.op("Slice", zeros, last + 1, None, dilations).reshape([-1, 1])
    return by_channel(grad).op("Gather", offsets + starts, axis=2).reshape_like(op.input)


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
