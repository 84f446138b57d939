"""Convolutions."""

from __future__ import annotations

from graphtap.autodiff.registry import Op, rule
from graphtap.autodiff.rules.activations import Activation
from graphtap.autodiff.rules.normalisation_spatial import channel_sum
from graphtap.autodiff.rules.sizes import Size, at_least
from graphtap.autodiff.rules.windows import Axis, centred, convolve, correlate, spread, stated_axes
from graphtap.errors import GradientError
from graphtap.graph.builder import Tensor


def kernel_of(op: Op) -> list[Size]:
    if stated := op.attr("kernel_shape"):
        return list(stated)
    counts = [x.rank - 2 for x in (op[1], op.input, op.output) if x.rank is not None]
    counts += [len(op.attr("strides", [])), len(op.attr("dilations", []))]
    count = max(*counts, len(op.attr("pads", [])) // 2)
    if not count:
        raise GradientError(
            f"the {op.node.op_type} node {op.node.name!r} does not say how many axes it has. Give "
            "it a `kernel_shape`, or declare the shape of its weights."
        )
    return [op[1].size(axis + 2) for axis in range(count)]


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
