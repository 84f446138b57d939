"""Arithmetic, elementary functions and activations."""

import numpy as np
import pytest

import graphtap as gt
from harness.finite_differences import check_model, check_op, gradients, one_node
from harness.onnx_models import parse, randn

X = 2 * randn(2, 5)
INSIDE = np.tanh(X) * 0.9
ABOVE_ONE = 1.1 + np.abs(X)
INF = np.inf


def floats(*items):
    return np.array(items, np.float32)


ANYWHERE = """Neg Exp Abs Erf Sin Cos Sinh Cosh Tanh Atan Asinh Relu Sigmoid HardSwish Softplus
Softsign Mish Gelu Selu Elu"""
UNARY = [
    *[(op, X, {}) for op in ANYWHERE.split()],
    *[(op, INSIDE, {}) for op in ("Asin", "Acos", "Atanh", "Tan")],
    *[(op, ABOVE_ONE, {}) for op in ("Sqrt", "Log", "Reciprocal", "Acosh")],
    *[(op, X, {"alpha": 0.7}) for op in ("LeakyRelu", "ThresholdedRelu", "Elu", "Celu")],
    *[(op, X, {"axis": axis}) for op in ("Softmax", "LogSoftmax") for axis in (0, -1)],
    ("LeakyRelu", X, {"alpha": -2.0}),
    ("Selu", X, {"alpha": 0.5, "gamma": 3.0}),
    ("HardSigmoid", X, {"alpha": -0.4, "beta": 0.3}),
    ("Shrink", X, {"lambd": 1.0, "bias": 0.5}),
    ("Gelu", X, {"approximate": "tanh"}),
    ("Swish", X, {"alpha": 1.5, "opset": 24}),
    ("Dropout", X, {"outputs": 2}),
]


@pytest.mark.parametrize(("op", "x", "attrs"), UNARY, ids=[case[0] for case in UNARY])
def test_functions_of_one_input(op, x, attrs):
    check_op(op, x, **attrs)


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Pow", "Max"])
@pytest.mark.parametrize(
    "shapes", [((), ()), ((3, 1), (2, 1, 4)), ((2, 3), ()), ((1,), (2, 1)), ((0, 3), (1, 3))]
)
def test_broadcasting(op, shapes):
    check_op(op, *(np.asarray(0.5 + abs(randn(*s, seed=i))) for i, s in enumerate(shapes)))


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("Sum", [X, X[0], X[:, :1]], {}),
        ("Mean", [X, X[0], X[:, :1]], {}),
        ("Min", [X, -X[0], X[::-1, :1]], {}),
        ("Max", [X], {}),
        ("Mod", [5 * X, X[0] + 5], {"fmod": 1}),
        ("Mod", [5 * X, X[0] + 5], {"opset": 28}),
        ("PRelu", [X, X[1]], {}),
        ("Where", [X[0] > 0, X, X[:, :1]], {}),
        ("Clip", [X, np.float32(-1), np.float32(1)], {}),
        ("Clip", [X, None, np.float32(1)], {}),
        ("Clip", [X, np.float32(1), np.float32(-1)], {}),
        ("Pow", [X, [0, 1, 2, 3, 4]], {}),
    ],
)
def test_functions_of_several_inputs(op, inputs, attrs):
    check_op(op, *inputs, **attrs)


@pytest.mark.parametrize("power", [0, 1, 2, 3, 4, -1])
def test_a_whole_power_of_negative_numbers(power):
    check_op("Pow", -ABOVE_ONE, np.array(power))


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        *[(op, [floats(0, -1)]) for op in ("Sqrt", "Log", "Reciprocal", "Acosh")],
        *[(op, [floats(1, 2)]) for op in ("Asin", "Acos", "Atanh")],
        *[(op, [floats(1000)]) for op in ("Exp", "Sinh", "Cosh")],
        ("Div", [floats(0, 1), floats(0, 0)]),
        ("Pow", [floats(0, 0, -1), floats(0.5, -1, 0.5)]),
    ],
)
def test_a_zero_cotangent_gives_zero_at_a_singular_point(op, inputs):
    for grad in gradients(op, *inputs, cotangent=0):
        np.testing.assert_array_equal(grad, 0)


# The expected values are PyTorch's.
@pytest.mark.parametrize(
    ("op", "inputs", "expected"),
    [
        ("Sqrt", [floats(0)], [[INF]]),
        ("Relu", [floats(0)], [[0]]),
        ("Abs", [floats(0)], [[0]]),
        ("LeakyRelu", [floats(0)], [[0.01]]),
        ("Max", [floats(1, 2), floats(1, 1)], [[0.5, 1], [0.5, 0]]),
        ("Pow", [floats(0, 0, 0), floats(0, 1, 2)], [[0, 1, 0], [0, 0, 0]]),
        ("HardSwish", [floats(-3, 3)], [[0, 1]]),
        ("Elu", [floats(1000, -1000)], [[1, 0]]),
        ("Mish", [floats(1000, -1000)], [[1, 0]]),
        ("Gelu", [floats(1e10, -1e10)], [[1, 0]]),
        ("LogSoftmax", [floats(-INF, 0)], [[1, -1]]),
    ],
)
def test_kinks_ties_and_extremes(op, inputs, expected):
    np.testing.assert_allclose(gradients(op, *inputs), expected, atol=1e-6)


def test_the_tanh_gelu_does_not_overflow_in_float16():
    (grad,) = gradients("Gelu", np.float16([-300, 300]), approximate="tanh")
    np.testing.assert_array_equal(grad, [0, 1])


@pytest.mark.parametrize("first", ["Relu", "Abs"])
def test_a_flat_side_stops_an_infinite_gradient(first):
    model = parse(f"g (float[2] x) => (y) {{ r = {first}(x) \n y = Sqrt(r) }}")
    grads = gt.extract(model, {"x": floats(0, 4)}, grad="y").grads
    np.testing.assert_array_equal(grads["x"], [0, 0.25])


def test_a_flat_side_stops_an_infinite_gradient_from_further_on():
    model = parse("g (float[2] x) => (y) { r = Relu(x) \n s = ReduceSum(r) \n y = Log(s) }")
    np.testing.assert_array_equal(gt.extract(model, {"x": floats(0, -1)}, grad="y").grads["x"], 0)


def test_swiglu():
    # The runtime has no kernel for it, but the gradient does not need the output.
    model, feeds = one_node("SwiGLU", X, X[::-1].copy(), alpha=0.5, opset=28)
    grads = gt.extract(model, feeds, select=["x0", "x1"], grad="y0", outputs=False).grads
    gate = 1 / (1 + np.exp(-X / 2))
    np.testing.assert_allclose(grads["x0"], X[::-1] * gate * (1 + X / 2 * (1 - gate)), atol=1e-5)
    np.testing.assert_allclose(grads["x1"], X * gate, atol=1e-5)


def test_a_wholly_masked_row_of_a_softmax_gets_zeros():
    model = parse("""g (float[2, 2] x, float[2, 2] mask) => (y) <float zero = {0}> {
        s = Add(x, mask)
        p = Softmax(s)
        lost = IsNaN(p)
        y = Where(lost, zero, p)
    }""")
    check_model(model, {"x": X[:, :2].copy(), "mask": floats([0, 0], [-INF, -INF])}, ["x"])


@pytest.mark.parametrize("outputs", [1, 2])
def test_dropout_left_in_training_mode_passes_the_whole_gradient(outputs):
    model, feeds = one_node("Dropout", 1 + abs(randn(50)), np.float32(0.25), True, outputs=outputs)
    result = gt.extract(model, feeds, select="x0", grad="y0")
    np.testing.assert_allclose(result.grads["x0"], result.outputs["y0"] / feeds["x0"], rtol=1e-6)
    assert (result.grads["x0"] == 1).all()


@pytest.mark.parametrize("root", ["Sqrt(s)", "Pow(s, half)"])
def test_the_magnitude_of_silence_gets_zero(root):
    body = f"a = Pow(re, two) b = Mul(im, im) s = Add(a, b) y = {root}"
    weights = {"two": np.float32(2), "half": np.float32(0.5)}
    model = parse(f"g (float[2] re, float[2] im) => (float[] y) {{ {body} }}", weights=weights)
    grads = gt.extract(model, {"re": floats(0, 3), "im": floats(0, 4)}, grad="y").grads
    np.testing.assert_allclose([grads["re"], grads["im"]], [[0, 0.6], [0, 0.8]], 1e-6)


def test_a_base_that_is_not_positive_sends_its_exponent_nothing():
    _, to_exponent = gradients("Pow", floats(-2, 0, 3), floats(2, 2, 2))
    np.testing.assert_allclose(to_exponent, [0, 0, 9 * np.log(3)], 1e-6)
