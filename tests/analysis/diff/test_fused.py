"""A model against what ONNX Runtime makes of it: integer kernels and random operators."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

import graphtap as gt
from harness.onnx_models import parse, randn

IMAGES = randn(2, 4, 8, 8)
NETWORK = """g (float[2,4,8,8] x) => (float[2,5] y) {
    c = Conv <pads = [1, 1, 1, 1]> (x, k1, b) r = Relu (c) d = Conv (r, k2) e = Clip (d, low, high)
    s = Add (e, r) t = Relu (s) p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (t)
    f = Flatten (p) h = MatMul (f, w1) u = Relu (h) y = Gemm <transB = 1> (u, w2, b2) }"""
WEIGHTS = {"k1": randn(4, 4, 3, 3) / 5, "k2": randn(4, 4, 1, 1), "b": randn(4), "b2": randn(5)}
WEIGHTS |= {"w1": randn(64, 8) / 8, "w2": randn(5, 8), "low": np.float32(0), "high": np.float32(6)}


def quantised(folder, **options):
    class Reader(CalibrationDataReader):
        batches = iter([{"x": IMAGES}])

        def get_next(self):
            return next(self.batches, None)

    model = parse(NETWORK, 17, WEIGHTS)
    for node in model.graph.node:
        node.name = node.output[0]
    onnx.save(model, folder / "float.onnx")
    # Without VNNI, the x86 kernels saturate on weights of the full 8 bits.
    quantize_static(
        folder / "float.onnx", folder / "int8.onnx", Reader(), reduce_range=True, **options
    )
    return onnx.load(folder / "int8.onnx")


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("activations", [QuantType.QInt8, QuantType.QUInt8])
def test_integer_kernels_match_the_clipped_values_that_they_stand_for(
    per_channel, activations, tmp_path
):
    model = quantised(tmp_path, per_channel=per_channel, activation_type=activations)
    found = gt.diff(model, model, IMAGES * 1.5, fused=True)
    assert found.culprits == []
    assert found.unpaired_b == []


@pytest.mark.parametrize(("weight", "per_channel"), [("k2", True), ("w1", False), ("w2", True)])
def test_a_wrong_weight_of_an_integer_kernel_is_compared_in_real_numbers(
    weight, per_channel, tmp_path
):
    a = quantised(tmp_path, per_channel=per_channel, activation_type=QuantType.QUInt8)
    b = onnx.load(tmp_path / "int8.onnx")
    [tensor] = [t for t in b.graph.initializer if t.name == f"{weight}_quantized"]
    tensor.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(tensor), tensor.name))
    [culprit] = gt.diff(a, b, IMAGES, fused=True).culprits
    assert culprit.op.startswith("Q")
    assert culprit.cause == "the weight is scaled by -1"


START = "s = Identity (x) h = MatMul (s, w) g = Add (h, b) m = Sigmoid (g)"
BRANCH = "() => (float[2,8] {0}) {{ {0} = RandomUniformLike (m) }}"
RANDOM = {
    "like": "n = RandomNormalLike (m)",
    "two": "k = RandomUniform <shape = [2, 8]> () l = RandomUniformLike (m) n = Sub (k, l)",
    "Bernoulli": "n = Bernoulli (m)",
    "Multinomial": "i = Multinomial <sample_size = 8> (m) n = Cast <to = 1> (i)",
    "Dropout": "n = Dropout (m, half, yes)",
    "branch": f"""t = ReduceSum <keepdims = 0> (m) c = Greater (t, half)
        n = If (c) <then_branch = one {BRANCH.format("o")},
            else_branch = other {BRANCH.format("e")}>""",
}


def drawing(text):
    weights = {"w": randn(8, 8), "b": randn(8), "half": np.float32(0.5), "yes": np.array(True)}
    return parse(f"g (float[2,8] x) => (y) {{ {START} {text} y = Add (m, n) }}", 17, weights)


@pytest.mark.parametrize("case", RANDOM)
def test_random_operators_draw_alike_when_fused(case):
    model = drawing(RANDOM[case])
    assert gt.diff(model, model, randn(2, 8), fused=True).match


def test_random_operators_draw_alike_over_a_data_set_and_their_attributes_still_count():
    a, b = drawing(RANDOM["like"]), drawing("n = RandomNormalLike <scale = 1.01> (m)")
    assert gt.diff(a, a, gt.dataset(randn(6, 8)), fused=True).match
    [culprit] = gt.diff(a, b, gt.dataset(randn(6, 8)), fused=True).culprits
    assert culprit.cause == "scale is 1.01, not 1"
