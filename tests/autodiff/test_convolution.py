import numpy as np
import pytest
import torch
from onnx import helper
from torch.nn import functional

import graphtap as gt
from graphtap.engines.onnxruntime import program
from harness.finite_differences import check_op, gradients
from harness.onnx_models import build, randn, relative_error
from tests.autodiff.drawing import Draw, by_torch, case, check_drawn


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
@pytest.mark.parametrize("make", [conv, conv_transpose, col2im, causal_conv])
def test_gradients_match_differences(make, seed):
    check_drawn(make, seed)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_number_of_axes_may_be_known_only_at_run_time(op_type, count):
    inputs = randn(1, 2, *[3] * count), randn(2, 2, *[2] * count), randn(2)
    check_op(op_type, *inputs, variants=[(np.float32, "unknown", True)])


def test_col2im_needs_no_attribute():
    check_op("Col2Im", randn(1, 4, 6), np.array([4, 3]), np.array([2, 2]))


@pytest.mark.parametrize(
    ("name", "parameters", "activation"),
    [
        ("Relu", None, torch.relu),
        ("Tanh", None, torch.tanh),
        ("Sigmoid", None, torch.sigmoid),
        ("LeakyRelu", [0.1], lambda y: functional.leaky_relu(y, 0.1)),
        ("LeakyRelu", [-0.5], lambda y: functional.leaky_relu(y, -0.5)),
        ("Clip", [-0.5, 1.0], lambda y: y.clamp(-0.5, 1)),
        ("HardSigmoid", [0.3, 0.4], lambda y: (0.3 * y + 0.4).clamp(0, 1)),
    ],
)
def test_fused_conv_matches_pytorch(name, parameters, activation):
    inputs = randn(2, 2, 4, 3), randn(3, 2, 2, 2, seed=1) / 2, randn(3), randn(2, 3, 3, 2, seed=2)
    seed = randn(2, 3, 3, 2, seed=3)
    attrs = {"activation": name, "activation_params": parameters, "domain": "com.microsoft"}
    found = gradients("FusedConv", *inputs, cotangent=seed, **attrs)
    expected = by_torch(lambda x, w, b, z: activation(torch.conv2d(x, w, b) + z), seed, *inputs)
    assert max(map(relative_error, found, expected)) < 1e-5


@pytest.mark.parametrize("seed", range(24))
def test_an_unoptimised_graph_goes_back_through_its_own_weights(seed, monkeypatch):
    monkeypatch.setattr(program, "is_optimised", lambda source, runtime: False)
    check_drawn(conv, seed)


@pytest.mark.parametrize("seed", range(40))
def test_wide_convolutions_with_fixed_weights_match_pytorch(seed):
    """These take the paths that keep the CPU's blocked layout."""
    d = Draw(seed)
    groups, kernel = d.pick(1, 1, 2, 16), d.pick([1, 1], [3, 3], d.ints(1, 5, 2))
    strides, dilations = d.pick([2, 2], d.ints(1, 3, 2)), d.pick([1, 1], d.ints(1, 3, 2))
    top, left, bottom, right = pads = d.pick([0] * 4, d.ints(0, 3, 4))
    sizes = [(k - 1) * n + d.int(1, 8) for k, n in zip(kernel, dilations, strict=True)]
    x, w = d.normal(2, 16, *sizes), d.normal(16, 16 // groups, *kernel)
    stem = d.normal(16, 16, 1, 1)
    attrs = {"group": groups, "strides": strides, "dilations": dilations, "pads": pads}
    nodes = [
        helper.make_node("Conv", ["x", "stem"], ["a"]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "w"], ["c"], **attrs),
        helper.make_node("Relu", ["c"], ["y"]),
    ]
    shape = d.pick(list(x.shape), ["n", 16, *sizes], ["n", 16, "h", "w"])
    model = build(nodes, {"x": shape}, ["y"], {"w": w, "stem": stem}, opset=d.pick(13, 22))

    def forward(x, stem, w):
        padded = functional.pad(torch.conv2d(x, stem).relu(), [left, right, top, bottom])
        return torch.conv2d(padded, w, None, strides, 0, dilations, groups).relu()

    cotangent = d.normal(*forward(*map(torch.tensor, (x, stem, w))).shape)
    grads = gt.extract(
        model, {"x": x}, select="x", grad={"y": cotangent}, grad_parameters="*"
    ).grads
    found = [grads[name] for name in ("x", "stem", "w")]
    assert max(map(relative_error, found, by_torch(forward, cotangent, x, stem, w))) < 1e-5


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(24, 5, 1), (128, 128, 128)])
def test_a_weight_gradient_is_summed_over_chunks(inputs, outputs, groups):
    x, w = randn(3, inputs, 50, 50), randn(outputs, inputs // groups, 3, 3)
    cotangent = randn(3, outputs, 48, 48, seed=1)
    found = gradients("Conv", x, w, cotangent=cotangent, group=groups)
    expected = by_torch(lambda x, w: torch.conv2d(x, w, groups=groups), cotangent, x, w)
    assert max(map(relative_error, found, expected)) < 1e-5
