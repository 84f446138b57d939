"""Straight-through gradients, against PyTorch's fake quantisation and against float models."""

import logging

import numpy as np
import onnx
import pytest
from onnxruntime import quantization as q

import graphtap as gt
from harness.finite_differences import one_node
from harness.onnx_models import parse, randn

X = randn(4, 6) * 4
ROUND_TRIP = """g (float[4,6] x) => (float[] y) {{
  q = QuantizeLinear<{0}>(x, scale, zero)  y = DequantizeLinear<{0}>(q, scale, zero) }}"""


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize(
    ("attrs", "shape", "spread"),
    [
        ("axis=1", (), lambda s: s),
        ("axis=0", (4,), lambda s: s[:, None]),
        ("axis=-1", (6,), lambda s: s),
        ("axis=1, block_size=4", (4, 2), lambda s: s.repeat(4, 1)[:, :6]),
    ],
)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_the_gradient_passes_until_the_codes_saturate(attrs, shape, spread, dtype):
    scale, zero = np.abs(randn(*shape, seed=1)) / 50 + np.float32(0.01), np.full(shape, 40, dtype)
    model = parse(ROUND_TRIP.format(attrs), 21, {"scale": scale, "zero": zero})
    result = gt.extract(model, X, grad={"y": X})
    codes, limits = np.round(X / spread(scale)) + 40, np.iinfo(dtype)
    inside = (limits.min <= codes) & (codes <= limits.max)
    assert 0 < inside.mean() < 1
    np.testing.assert_allclose(result.grads["x"], X * inside, rtol=1e-5)
    assert "q" not in result.grads
    (note,) = result.notes
    assert "straight-through" in note


def test_a_scale_has_the_gradient_of_learned_step_size_quantisation():
    torch = pytest.importorskip("torch")
    model = parse(ROUND_TRIP.format("axis=1"), 13, {"scale": np.float32(0.05), "zero": np.int8(3)})
    scale = torch.tensor([0.05], requires_grad=True)
    # PyTorch has no public function for a learnable scale.
    fake = torch._fake_quantize_learnable_per_tensor_affine  # noqa: SLF001
    fake(torch.tensor(X), scale, torch.tensor([3.0]), -128, 127).sum().backward()
    found = gt.extract(model, X, select="scale", grad="y").grads["scale"]
    np.testing.assert_allclose(found, scale.grad[0], rtol=1e-4)


def weights(**shapes):
    return {k: randn(*s, seed=n) / np.float32(3) for n, (k, s) in enumerate(shapes.items(), 1)}


CNN = (
    """g (float[2,3,8,8] x) => (float[2,5] y) <int64[2] flat = {2, 8}, int64[3] picks = {0, 2, 3}> {
  c = Conv<pads=[1,1,1,1]>(x, k, kb)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
  l = LeakyRelu<alpha=0.2>(c)  a = AveragePool<kernel_shape=[2,2], strides=[2,2]>(l)
  s = Sigmoid(a)  m = Mul(s, p)  d = Add(m, a)  j = Concat<axis=1>(d, p)
  t = Transpose<perm=[0,1,3,2]>(j)  u = Gather<axis=2>(t, picks)  g = GlobalAveragePool(u)
  f = Reshape(g, flat)  h = MatMul(f, w)  z = Gemm<transB=1>(h, v, vb)  y = Softmax(z) }""",
    weights(k=(4, 3, 3, 3), kb=(4,), w=(8, 6), v=(5, 6), vb=(5,)),
    (2, 3, 8, 8),
)
RECURRENT = (
    """g (float[3,2,4] x) => (float[3,2,2,5] y) {
  h = LSTM<hidden_size=3, direction="bidirectional">(x, w, r, b)  y = MatMul(h, v) }""",
    weights(w=(2, 12, 4), r=(2, 12, 3), b=(2, 24), v=(3, 5)),
    (3, 2, 4),
)
ATTENTION = (
    """g (float[2,3,8] x) => (float[2,3,8] y) {
  y = com.microsoft.Attention<num_heads=2>(x, w, b) }""",
    weights(w=(8, 24), b=(24,)),
    (2, 3, 8),
)


class Samples(q.CalibrationDataReader):
    def __init__(self, x):
        # With room to spare: a value that saturates rightly loses its gradient.
        self.left = [{"x": x * np.float32(gain)} for gain in (0, 1, 1.5, -1.5)]

    def get_next(self):
        return self.left.pop() if self.left else None


def quantised(network, how, per_channel, folder):
    text, arrays, shape = network
    model, x = parse(text, 17, arrays, com_microsoft=1), randn(*shape)
    paths = folder / "float.onnx", folder / "quantised.onnx"
    onnx.save(model, paths[0])
    logging.disable(logging.WARNING)
    try:
        if how == "dynamic":
            options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            q.quantize_dynamic(
                *paths, per_channel=per_channel, reduce_range=True, extra_options=options
            )
        else:
            how, unsigned = q.QuantFormat[how], q.QuantType.QUInt8
            q.quantize_static(
                *paths, Samples(x), how, None, per_channel, True, activation_type=unsigned
            )
    finally:
        logging.disable(logging.NOTSET)
    return *paths, x


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("network", "how", "ops"),
    [
        (CNN, "QDQ", "QuantizeLinear"),
        (CNN, "QOperator", "QLinearConv QLinearMatMul QGemm QLinearConcat QLinearSoftmax"),
        (CNN, "dynamic", "ConvInteger MatMulInteger"),
        (RECURRENT, "dynamic", "DynamicQuantizeLSTM"),
        (ATTENTION, "dynamic", "QAttention"),
    ],
    ids=["QDQ", "QOperator", "dynamic", "LSTM", "attention"],
)
def test_gradients_are_near_the_float_models(network, how, ops, per_channel, tmp_path):
    exact, rounded, x = quantised(network, how, per_channel, tmp_path)
    assert set(ops.split()) <= {node.op_type for node in onnx.load(rounded).graph.node}
    cotangent = {"y": randn(*gt.extract(exact, x).outputs["y"].shape, seed=9)}
    objectives = [{"grad": cotangent}]
    if network is CNN:
        objectives.append({"grad": gt.CrossEntropy(), "labels": [1, 4]})
    for options in objectives:
        expected, found = (gt.extract(path, x, **options) for path in (exact, rounded))
        assert cosine(found.grads["x"], expected.grads["x"]) > 0.97
        assert np.linalg.norm(found.grads["x"]) / np.linalg.norm(
            expected.grads["x"]
        ) == pytest.approx(1, abs=0.1)
        assert len(found.notes) == 1


CODES = np.random.default_rng(0).integers(-60, 60, (6, 3)).astype(np.int8)
SCALES, POINTS = np.float32([0.01, 0.02, 0.03]), np.int8([1, -2, 3])


def test_dynamic_quantize_matmul():
    model, feeds = one_node(
        "DynamicQuantizeMatMul", X, CODES, SCALES, POINTS, domain="com.microsoft"
    )
    found = gt.extract(model, feeds, select="x0", grad="y0").grads["x0"]
    np.testing.assert_allclose(found, np.ones((4, 3)) @ ((CODES - POINTS) * SCALES).T, atol=1e-5)


def test_matmul_integer_to_float():
    text = """g (float[4,6] x) => (float[] y) { q, s, z = DynamicQuantizeLinear(x)
      y = com.microsoft.MatMulIntegerToFloat(q, w, s, scales, z, points) }"""
    model = parse(text, 17, {"w": CODES, "scales": SCALES, "points": POINTS}, com_microsoft=1)
    found = gt.extract(model, X, grad="y").grads["x"]
    np.testing.assert_allclose(found, np.ones((4, 3)) @ ((CODES - POINTS) * SCALES).T, atol=1e-5)


@pytest.mark.parametrize("dtype", ["int4", "uint16", "float8e4m3fn"])
def test_other_types_of_code(dtype):
    to = getattr(onnx.TensorProto, dtype.upper())
    text = f"""g (float[4,6] x) => (float[] y) <float s = {{0.5}}> {{
      q = QuantizeLinear<output_dtype={to}>(x, s, zero)  y = DequantizeLinear(q, s, zero) }}"""
    model = parse(text, 21)
    model.graph.initializer.append(onnx.helper.make_tensor("zero", to, [], [0]))
    low, high = {"int4": (-8, 7), "uint16": (0, 65535), "float8e4m3fn": (-448, 448)}[dtype]
    codes = np.round(X * 2)
    found = gt.extract(model, X, select=["x", "s"], grad="y").grads["x"]
    np.testing.assert_array_equal(found, (low <= codes) & (codes <= high))
