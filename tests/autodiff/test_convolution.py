import numpy as np
import pytest

from tests.autodiff.drawing import case, check_drawn


def windows(d, count):
    mode = d.pick(None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    return {
        "strides": d.maybe(d.ints(1, 3, count)),
        "dilations": d.maybe(d.ints(1, 2, count)),
        "auto_pad": mode,
        "pads": None if mode else d.ints(0, 3, 2 * count),
    }


def operands(d, count, transposed=False):
    groups, inputs, outputs = d.pick(
        (1, 2, 3), (1, 1, 1), (2, 2, 1), (3, 1, 1), (2, 1, 2), (2, 3, 2)
    )
    kernel = d.ints(1, 3, count)
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    x = d.normal(d.int(1, 2), groups * inputs, *d.ints(1, 6, count))
    attrs = {"group": groups, "kernel_shape": d.maybe(kernel), **windows(d, count)}
    if not any(attrs[name] for name in ("kernel_shape", "strides", "dilations", "pads")):
        attrs["strides"] = [1] * count
    return [x, d.normal(*channels, *kernel), d.maybe(d.normal(groups * outputs))], attrs


def conv(d):
    inputs, attrs = operands(d, d.int(1, 3))
    return case("Conv", *inputs, **attrs)


def conv_transpose(d):
    count = d.int(1, 3)
    inputs, attrs = operands(d, count, transposed=True)
    strides = attrs["strides"] or [1] * count
    sizes = [n * s + d.int(-1, 1) for n, s in zip(inputs[0].shape[2:], strides, strict=True)]
    attrs["output_padding"] = d.maybe([d.int(0, s - 1) for s in strides])
    return case("ConvTranspose", *inputs, output_shape=d.pick(None, None, sizes), **attrs)


def fused_conv(d):
    name, parameters = d.pick(
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("LeakyRelu", [0.1]),
        ("LeakyRelu", [-0.5]),
        ("Clip", [-0.5, 1.0]),
        ("HardSigmoid", [0.3, 0.4]),
    )
    inputs = [
        d.normal(2, 2, 4, 3),
        d.normal(3, 2, 2, 2) / 2,
        d.normal(3),
        d.maybe(d.normal(2, 3, 3, 2)),
    ]
    attrs = {"activation": name, "activation_params": parameters, "kernel_shape": [2, 2]}
    return case("FusedConv", *inputs, domain="com.microsoft", **attrs)


def col2im(d):
    count = d.int(1, 3)
    image, block = np.array(d.ints(3, 6, count)), np.array(d.ints(1, 2, count))
    strides, dilations, pads = d.ints(1, 3, count), [1] * count, d.ints(0, 2, 2 * count)
    if count == 2:
        dilations = d.ints(1, 2, count)
    room = image + pads[:count] + pads[count:] - (block - 1) * dilations - 1
    x = d.normal(2, 2 * block.prod(), (room // strides + 1).prod())
    return case("Col2Im", x, image, block, strides=strides, dilations=dilations, pads=pads)


def causal_conv(d):
    domain, opset = d.pick(("", 27), ("com.microsoft", 21))
    kernel, dilation = d.int(1, 4), d.pick(None, 2) if domain else None
    past = d.normal(2, 3, (kernel - 1) * (dilation or 1))
    inputs = [
        d.normal(2, 3, d.int(1, 5)),
        d.normal(3, 1, kernel),
        d.maybe(d.normal(3)),
        d.maybe(past),
    ]
    attrs = {"activation": d.pick(None, "silu", "swish"), "dilation": dilation}
    return case("CausalConvWithState", *inputs, outputs=2, domain=domain, opset=opset, **attrs)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("make", [conv, conv_transpose, fused_conv, col2im, causal_conv])
def test_gradients_match_differences(make, seed):
    check_drawn(make, seed)
