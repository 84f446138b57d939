"""What `gt.quantize` does for every precision."""

import itertools
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

import graphtap as gt
from graphtap.formats.onnx import writing
from harness.mxnet_files import checkpoint, symbol
from harness.onnx_models import CNN, randn, relative_error, run_plain
from tests.analysis.precision.models import MLP, ROWS, model, unseen_error, written

WAYS = pytest.mark.parametrize(
    "way", [{}, {"dynamic": True}, {"to": "float16"}], ids=["static", "dynamic", "float16"]
)


@WAYS
def test_layers_and_metadata_survive(way):
    original = onnx.load(CNN)
    onnx.helper.set_model_props(original, {"classes": "cat, dog"})
    small, _ = written(original, randn(12, 3, 32, 32), max_error=0.2, **way)
    assert {x.key: x.value for x in small.metadata_props}["classes"] == "cat, dog"
    assert set(gt.load(CNN).layers) <= set(gt.load("small.onnx").layers)


def test_a_budget_that_cannot_be_met_says_what_can():
    with pytest.raises(gt.BudgetError, match="No int8 model was found within") as raised:
        gt.quantize(model(MLP), ROWS, max_error=1e-4)
    best = raised.value.quantization
    assert not best.meets_budget
    assert gt.quantize(model(MLP), ROWS, max_error=1.1 * best.error).quantization.meets_budget


def test_few_samples_are_said_to_give_a_rough_figure():
    assert "rough" in gt.quantize(model(MLP), ROWS[:24], max_error=0.2).quantization.verdict
    assert "rough" not in gt.quantize(model(MLP), ROWS, max_error=0.2).quantization.verdict


def test_the_error_is_measured_on_samples_that_calibration_never_saw():
    # The first sample of a stream is held out. Its value is far outside the others' range.
    rows = np.concatenate([100 * ROWS[:1], ROWS[1:12]])
    with pytest.raises(gt.BudgetError):
        gt.quantize(model("y = MatMul (x, w1)"), iter(rows[:, None]), max_error=0.2)


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (None, {}, "needs real samples"),
        (ROWS[:3], {}, "too few samples: 3"),
        (ROWS * np.nan, {}, "NaN"),
        (ROWS, {"to": "int4"}, "int8 or float16"),
        (ROWS, {"to": "float16", "dynamic": True}, "only int8"),
        (ROWS, {"max_error": "2%"}, "the budget is a number"),
        (ROWS, {"metric": "l2"}, "the metric is"),
        (ROWS, {"on": "z"}, "z"),
    ],
)
def test_bad_input_is_named(data, options, words):
    with pytest.raises(gt.GraphtapError, match=words):
        gt.quantize(model(MLP), data, **options)


@WAYS
def test_a_narrowed_model_is_refused(way):
    small, _ = written(model(MLP), max_error=0.2, **way)
    with pytest.raises(gt.ModelError, match="is already"):
        gt.quantize(small, ROWS)


@WAYS
def test_a_model_without_products_is_refused(way):
    with pytest.raises(gt.ModelError, match="no convolution or matrix product"):
        gt.quantize(model("y = Relu (x)"), ROWS, **way)


@WAYS
def test_a_model_past_the_limit_of_one_file(way, monkeypatch):
    weights = {"w1": randn(16, 256), "w2": randn(256, 16)}
    original = model("h = MatMul (x, w1) y = MatMul (h, w2)", **weights)
    onnx.save(
        onnx.load_from_string(original.SerializeToString()),
        "large.onnx",
        save_as_external_data=True,
    )
    monkeypatch.setattr(writing, "INLINE_LIMIT", 1000)
    gt.quantize("large.onnx", ROWS, max_error=0.05, **way).save("small.onnx")
    assert unseen_error(original, "small.onnx") < 0.05


def test_the_source_is_never_overwritten():
    shutil.copy(CNN, "cnn.onnx")
    small = gt.quantize("cnn.onnx", randn(6, 3, 32, 32), max_error=0.5)
    with pytest.raises(gt.GraphtapError, match=r"cnn\.onnx"):
        small.save("cnn.onnx")
    assert onnx.load("cnn.onnx") == onnx.load(CNN)


@WAYS
def test_an_mxnet_checkpoint_becomes_onnx(way, tmp_path):
    steps = (
        ("Convolution", "conv", "data conv_weight conv_bias", {"kernel": (1, 1), "num_filter": 3}),
        ("FullyConnected", "fc", "conv fc_weight", {"num_hidden": 4, "no_bias": True}),
    )
    kernel, bias, dense, x = randn(3, 2, 1, 1), randn(3), randn(4, 75), randn(48, 2, 5, 5)
    weights = {"arg:conv_weight": kernel, "arg:conv_bias": bias, "arg:fc_weight": dense}
    small, _ = written(checkpoint(tmp_path, symbol(*steps), weights), x, max_error=0.05, **way)
    maps = np.einsum("nchw,oc->nohw", x, kernel[..., 0, 0]) + bias[:, None, None]
    [found] = run_plain(small, {"data": x}).values()
    assert relative_error(found, maps.reshape(48, -1) @ dense.T) < 0.05
    assert {"conv", "fc"} <= set(gt.load("small.onnx").layers)


def test_an_endless_stream_is_read_only_as_far_as_needed():
    endless = (randn(8, 16, seed=seed) for seed in itertools.count())
    record = gt.quantize(model(MLP), endless, max_error=0.2).quantization
    assert record.calibration_samples + record.held_out_samples < 400


def test_a_file_that_a_default_session_cannot_open_says_so_in_the_verdict(monkeypatch):
    opened = onnxruntime.InferenceSession.__init__

    def failing(self, content, options=None, *others, **named):
        level = options and options.graph_optimization_level
        is_narrowed = isinstance(content, bytes) and b"/float16" in content
        if is_narrowed and level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL:
            raise RuntimeError("no kernel for BiasGelu")
        opened(self, content, options, *others, **named)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", failing)
    verdict = gt.quantize(model(MLP), ROWS, to="float16").quantization.verdict
    assert "A default session fails" in verdict and "BiasGelu" in verdict
