import numpy as np
import onnx
import pytest

import graphtap as gt
from graphtap.analysis.precision.int8 import biases, weight_scales
from graphtap.analysis.precision.int8.clipping import GradientHistogram
from graphtap.analysis.precision.int8.units import channel_rows
from harness.onnx_models import randn, relative_error, run_plain
from tests.analysis.precision.models import (
    CONVS,
    IMAGES,
    MLP,
    ROWS,
    data_for,
    kernels,
    model,
    unseen_error,
    with_weak_middle,
    written,
)

BOTH = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
BODIES = pytest.mark.parametrize("body", [MLP, CONVS], ids=["dense", "convolutions"])


@BOTH
@BODIES
def test_only_the_product_that_carries_the_error_stays_in_float(body, dynamic):
    original = with_weak_middle(body)
    small, record = written(original, max_error=0.05, dynamic=dynamic)
    assert [x.node for x in record.wide if x.macs_share and not x.only_output] == ["second"]
    assert "rounding its weight" in record.wide[0].reason
    assert record.narrow_share == pytest.approx(2 / 3)
    assert max(record.error, unseen_error(original, small)) <= 0.05
    assert record.evaluations <= 3


@BOTH
@BODIES
def test_a_loose_budget_puts_every_product_on_an_integer_kernel(body, dynamic):
    small, record = written(model(body), max_error=0.2, dynamic=dynamic)
    assert (record.narrow_share, record.evaluations) == (1, 1)
    assert not {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul"} & set(kernels(small))


def test_a_product_is_fused_though_a_relu_and_no_quantiser_follows():
    small, _ = written(model("h = MatMul (x, w1) y = Relu (h)"), max_error=0.2)
    assert "MatMulIntegerToFloat" in kernels(small)


@BOTH
def test_the_figure_is_that_of_the_written_file_in_a_plain_session(dynamic):
    # All samples are alike, so it does not matter which are held out.
    original, x = model(CONVS), IMAGES[:1].repeat(24, 0)
    small, record = written(original, x, max_error=0.2, dynamic=dynamic)
    expected = relative_error(*(run_plain(m, {"x": x})["y"] for m in (small, original)))
    assert record.error == pytest.approx(expected, rel=1e-4)


def test_a_default_session_does_not_quantise_what_was_left_in_float():
    small, _ = written(with_weak_middle(CONVS), max_error=0.05)
    assert kernels(small).count("QLinearConv") == 2


def test_scores_do_not_hide_behind_boxes():
    body = """[boxes] h = Conv <pads = [1, 1, 1, 1]> (x, k1) p = Mul (h, large)
        [scores] g = Conv <pads = [1, 1, 1, 1]> (x, k2) s = Sigmoid (g)
        y = Concat <axis = 1> (p, s)"""
    original = model(body, "(float[N,4,6,6] x) => (float[N,8,6,6] y)", large=np.float32(300))
    small, record = written(original, max_error=0.04)
    assert record.narrow_share == 1
    assert {score.name for score in record.scores} == {"y", "y[:, 0:4]", "y[:, 4:8]"}
    assert unseen_error(original, small, np.s_[:, 4:]) < 0.04


def test_on_chooses_what_must_be_within_the_budget():
    weak = {x.name: onnx.numpy_helper.to_array(x) for x in with_weak_middle(MLP).graph.initializer}
    body = """[first] h = MatMul (x, w1) r = Relu (h) [second] z = Gemm (r, w2, b)
        [third] y = MatMul (r, w3)"""
    original = model(body, "(float[N,16] x) => (float[N,16] y, float[N,16] z)", **weak)
    assert written(original, max_error=0.05, on="y[:, :8]")[1].narrow_share == 1
    assert written(original, max_error=0.05, on="z")[1].wide[0].node == "second"


def largest_gap(reference, other):
    return np.abs(reference - other).max()


@pytest.mark.parametrize(
    ("metric", "budget"), [("cosine", 0.002), ("kl", 0.001), ("top1", 0.04), (largest_gap, 0.15)]
)
def test_each_metric_finds_the_weak_product(metric, budget):
    _, record = written(with_weak_middle(MLP), max_error=budget, metric=metric)
    assert record.wide[0].node == "second"
    assert record.error <= budget


FORMS = {
    "batch norm": """h = Conv <pads = [1, 1, 1, 1]> (x, k1) n = BatchNormalization (h, c, c, c, v)
        r = Relu (n) y = Conv <pads = [1, 1, 1, 1]> (r, k2)""",
    "residual": """h = Conv <pads = [1, 1, 1, 1]> (x, k1) g = Conv <pads = [1, 1, 1, 1]> (h, k2)
        a = Add (g, h) y = Conv <pads = [1, 1, 1, 1]> (a, k3)""",
    "shared kernel": """h = Conv <pads = [1, 1, 1, 1]> (x, k1, c)
        y = Conv <pads = [1, 1, 1, 1]> (h, k1, c)""",
    "depthwise": """h = Conv <pads = [1, 1, 1, 1], group = 4> (x, thin, c) r = Clip (h, zero, six)
        y = Conv <pads = [1, 1, 1, 1]> (r, k1)""",
    "transposed": """h = Conv (x, k1) y = ConvTranspose (h, k2, c)""",
    "computed weight": "t = Transpose (w1) h = MatMul (x, t) y = Add (h, b)",
    "scaled Gemm": "h = Gemm <alpha = 2.0, beta = 0.5, transB = 1> (x, w1, b) y = MatMul (h, w2)",
    "dead channel": "h = Gemm <transB = 1> (x, dead, b) y = MatMul (h, w2)",
    "a branch": """h = MatMul (x, w1) m = ReduceMax <keepdims = 0> (h) is = Greater (m, zero)
        y = If (is) <then_branch = a () => (float[N,16] p) { p = MatMul (h, w2) },
        else_branch = e () => (float[N,16] q) { q = Neg (h) }>""",
}


@BOTH
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_layer_keeps_its_function(form, dynamic):
    dead = randn(16, 16) * np.float32([0, 1e-12, *[1] * 14])[:, None]
    numbers = {"zero": np.float32(0), "six": np.float32(6), "v": np.float32([1, 2, 3, 4])}
    original = model(FORMS[form], thin=randn(4, 1, 3, 3), dead=dead, **numbers)
    small, record = written(original, max_error=0.06, dynamic=dynamic)
    assert record.evaluations == 1
    assert unseen_error(original, small) < 0.06


@BOTH
def test_token_ids_and_a_table_of_embeddings(dynamic):
    body = "e = Gather (table, x) y = MatMul (e, w1)"
    original = model(body, "(int64[N,5] x) => (float[N,5,16] y)", table=randn(2048, 16))
    ids = np.random.default_rng(0).integers(2048, size=(48, 5))
    small, record = written(original, ids, max_error=0.05, dynamic=dynamic)
    assert record.sizes[1] < 0.3 * record.sizes[0]
    assert relative_error(*(run_plain(m, {"x": ids})["y"] for m in (small, original))) < 0.05


def test_a_model_that_gives_only_class_numbers():
    weak = with_weak_middle(MLP)
    weak.graph.node.append(onnx.helper.make_node("ArgMax", ["y"], ["top"], axis=1, keepdims=0))
    weak.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("top", 7, ["N"]))
    small, record = written(weak, max_error=0.1, metric="top1")
    assert record.wide[0].node == "second"
    assert (
        np.mean(run_plain(small, {"x": ROWS})["top"] != run_plain(weak, {"x": ROWS})["top"]) < 0.1
    )


@pytest.mark.parametrize("opset", [9, 11])
def test_an_old_opset_is_upgraded(opset):
    original = model(CONVS, opset=opset)
    assert unseen_error(original, written(original, max_error=0.06)[0]) < 0.06


@pytest.mark.parametrize("size", [1, 5])
def test_a_fixed_batch_stays_fixed(size):
    original = model(MLP, f"(float[{size},16] x) => (float[{size},16] y)")
    small, record = written(original, max_error=0.06)
    assert record.calibration_samples + record.held_out_samples == len(ROWS)
    assert small.graph.input == original.graph.input


@pytest.mark.parametrize(
    ("body", "attributes", "shape", "x"),
    [
        ("Conv", "<group = 2>", (6, 2, 3, 3), IMAGES),
        ("Gemm", "<transB = 1>", (5, 16), ROWS),
        ("MatMul", "", (16, 5), ROWS),
    ],
)
def test_a_corrected_bias_takes_up_the_mean_of_a_weights_error(body, attributes, shape, x):
    # Each channel is constant, so every place of a kernel sees the channel's mean.
    x = np.broadcast_to(x[(slice(1), slice(None), *[slice(1)] * (x.ndim - 2))], x.shape).copy()
    error = randn(*shape, seed=3)
    alone = model(f"y = {body} {attributes} (x, e)", e=error)
    alone.graph.output[0].type.tensor_type.ClearField("shape")
    [node] = gt.load(alone).source.standard.graph
    y = run_plain(alone, {"x": x})["y"]
    means = channel_rows(node, x).mean(0)
    expected = y.mean((0, *range(2, y.ndim)))
    np.testing.assert_allclose(biases.mean_shift(node, error, means), expected, atol=1e-4)


def test_bias_correction_removes_the_error_that_a_large_mean_gives():
    original, x = model("y = Gemm (x, w1, b)"), 0.01 * ROWS + 1
    small, _ = written(original, x, max_error=0.05)
    shift = run_plain(small, {"x": x})["y"] - run_plain(original, {"x": x})["y"]
    step = np.abs(onnx.numpy_helper.to_array(original.graph.initializer[0])).max(0).mean() / 127
    # Uncorrected, 16 errors of a step over √12 would add up to more than a step.
    assert np.sqrt(np.mean(shift.mean(0) ** 2)) < step / 10


@pytest.mark.parametrize(("tail_gradient", "is_clipped"), [(0, True), (30, False)])
def test_a_range_is_narrowed_only_where_the_outputs_ignore_its_tail(tail_gradient, is_clipped):
    values, gradient = np.abs(randn(8, 40_000)), randn(8, 40_000, seed=1)
    values[:, :20], gradient[:, :20] = 20, tail_gradient
    histogram = GradientHistogram((0.0, 20.0))
    histogram.add(values, gradient)
    assert (histogram.best_range()[1] < 20) == is_clipped
    assert histogram.best_range()[1] > 4


def test_the_estimated_curve_falls_as_more_is_left_wide():
    original = with_weak_middle(MLP)
    curve = gt.quantize(original, data_for(original), max_error=0.05).quantization.curve
    estimates = [point for point in curve if not point.measured]
    assert [point.wide_products for point in estimates] == [0, 1, 2]
    assert estimates[0].error > 5 * estimates[1].error > 5 * estimates[2].error


@BOTH
@pytest.mark.parametrize("body", ["y = MatMul (x, own)", "y = Conv <group = 4> (x, own)"])
def test_one_large_channel_does_not_cost_the_others_their_steps(body, dynamic):
    sizes = np.float32([300, 1, 1, 1])
    if "Conv" in body:
        x, weight = IMAGES * sizes[:, None, None], 1 / sizes.reshape(4, 1, 1, 1)
    else:
        x, weight = ROWS * sizes.repeat(4), randn(16, 16) / sizes.repeat(4)[:, None]
    original = model(body, own=weight)
    small, _ = written(original, x, max_error=0.1, dynamic=dynamic)
    # With one range for all, the small channels would be rounded to zero.
    assert relative_error(*(run_plain(m, {"x": x})["y"] for m in (small, original))) < 0.1


def test_only_channels_that_would_saturate_get_a_reduced_range():
    weight = np.float32([[1, 1], [1, -1]] * 8)
    [node] = gt.load(model("y = MatMul (x, own)", own=np.tile(weight, 8))).source.standard.graph
    inputs = np.random.default_rng(0).uniform(0, 1, (200, 16)).astype("f")
    levels, _ = weight_scales.against_saturation(node, weight, inputs, (0.0, 1.0))
    # 2 × 255 × 64 is the most that fits in 16 bits. Products of unlike signs cannot add up.
    assert levels.tolist() == [64, 127]


def test_large_products_are_right_in_a_default_session_on_this_cpu():
    original, x = model("y = MatMul (x, own)", own=np.ones((16, 16), "f")), 3 + ROWS / 4
    small, _ = written(original, x, max_error=0.02)
    assert relative_error(run_plain(small, {"x": x})["y"], x @ np.ones((16, 16))) < 0.02


def test_a_budget_that_only_a_small_product_can_meet_is_met():
    large = randn(16, 256, seed=1) / 4
    large[0] = 40
    body = "[large] y = MatMul (x, wide) [small] z = MatMul (x, w1)"
    original = model(body, "(float[N,16] x) => (float[N,256] y, float[N,16] z)", wide=large)
    rows = ROWS * (np.arange(16) > 0).astype(np.float32)
    small, record = written(original, rows, max_error=0.03)
    assert [node.node for node in record.wide] == ["large"]
    assert record.verdict.endswith("hardly smaller than the original.")
    exact, found = (run_plain(m, {"x": rows})["z"] for m in (original, small))
    assert 0 < relative_error(found, exact) < 0.03
