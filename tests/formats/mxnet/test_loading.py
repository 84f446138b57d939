"""Checkpoints, as a user without MXNet meets them."""

import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import graphtap as gt
from graphtap.cli import main
from harness.mxnet_files import (
    IMAGES,
    ROOT,
    SHARED,
    WEIGHTS,
    checkpoint,
    classified,
    classifier,
    params,
    symbol,
)
from harness.onnx_models import randn, relative_error, run_plain


def command(*arguments, status=0):
    run = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert run.exit_code == status, run.output
    return " ".join(run.output.split())


def test_the_neuron_follows_its_formula():
    x0, x1 = np.float32([-1, 0.5]), np.float32([-2, 1])
    path = ROOT / "models" / "neuron-symbol.json"
    result = gt.extract(path, {"x0": x0, "x1": x1}, grad="y", grad_parameters="*")
    y = 1 / (1 + np.exp(-(2 * x0 - 3 * x1 - 3)))
    slope = y * (1 - y)
    assert_allclose(result.outputs["y_output"], y, 1e-6)
    assert_allclose(result.grads["x1"], -3 * slope, 1e-5)
    assert_allclose(result.grads["w0"], [slope @ x0], 1e-5)


@pytest.mark.parametrize(
    ("name", "options", "epoch"),
    [
        ("net-symbol.json", {}, 10000),
        ("net", {}, 10000),
        ("net", {"epoch": 9}, 9),
        ("net-0009.params", {}, 9),
        ("net-symbol.json", {"weights": "net-0200.params"}, 200),
    ],
)
def test_the_newest_weights_are_taken_unless_others_are_named(
    name, options, epoch, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for number in (10000, 200, 9):
        weights = {"arg:w": np.float32([number])}
        checkpoint(tmp_path, symbol(("broadcast_mul", "y", "data w")), weights, number)
    (tmp_path / "net-other-99999.params").write_bytes(params({"arg:w": np.float32([0])}))
    assert gt.extract(name, np.float32([1]), **options).outputs["y_output"] == epoch


@pytest.mark.parametrize(
    ("weights", "arguments", "words"),
    [
        (WEIGHTS, ["--epoch", 3], "There are the epochs 0"),
        (WEIGHTS, ["--weights", "absent.params"], "does not exist"),
        (WEIGHTS, ["--shape", "image=1x2x5x5"], "It has: data"),
        (WEIGHTS, ["--shape", "data=1x2x6x6"], "'fc_weight' to have size 108, and it has 75"),
        (WEIGHTS | {"arg:conv_bias": randn(5)}, [], "'conv_bias' to have size 3, and it has 5"),
        ({"0.weight": randn(3)}, [], "they are called 0.weight"),
        (None, [], "--random-weights"),
    ],
)
def test_weights_that_do_not_fit_are_explained(weights, arguments, words, tmp_path):
    path = checkpoint(tmp_path, classifier(), weights)
    assert words in command("extract", path, *arguments, "-o", tmp_path / "out.npz", status=2)
    assert not (tmp_path / "out.npz").exists()


def test_a_shape_is_worked_out_and_said(tmp_path):
    output = command("extract", checkpoint(tmp_path, classifier(), WEIGHTS))
    assert "data=1x2x5x5" in output
    assert "prob_label" not in output
    assert gt.load(checkpoint(tmp_path, classifier(), WEIGHTS)).tap()(IMAGES).notes == []


def test_a_large_oblong_shape_is_found(tmp_path):
    steps = [
        ("Pooling", "small", "data", {"kernel": (8, 8), "stride": (8, 8)}),
        ("_contrib_BilinearResize2D", "back", "small", {"height": 512, "width": 1024}),
        ("Concat", "both", "data back"),
    ]
    assert gt.load(checkpoint(tmp_path, symbol(*steps))).inputs["data"].shape[2:] == (512, 1024)


def test_a_variable_that_the_weights_lack_is_an_input(tmp_path):
    weights = dict(WEIGHTS)
    bias = weights.pop("arg:conv_bias")
    model = gt.load(checkpoint(tmp_path, classifier(), weights))
    assert list(model.inputs) == ["data", "conv_bias"]
    found = model.tap()({"data": IMAGES, "conv_bias": bias}).outputs["prob_output"]
    assert_allclose(found, classified(IMAGES), 1e-5)
    with pytest.raises(gt.InputError, match="conv_bias"):
        model.tap()({"data": IMAGES})


def test_a_batch_that_was_saved_with_the_weights_is_no_weight(tmp_path):
    weights = WEIGHTS | {"arg:data": 0 * IMAGES[:1], "arg:prob_label": np.float32([1])}
    result = gt.extract(checkpoint(tmp_path, classifier(), weights), IMAGES)
    assert_allclose(result.outputs["prob_output"], classified(IMAGES), 1e-5)


def test_a_loss_that_needs_labels_is_left_out_unless_they_are_given(tmp_path):
    steps = [
        ("tanh", "scores", "data"),
        ("elemwise_sub", "error", "scores target"),
        ("MakeLoss", "loss", "error"),
    ]
    path = checkpoint(tmp_path, symbol(*steps))
    result = gt.extract(path, IMAGES)
    assert_allclose(result.outputs["scores_output"], np.tanh(IMAGES), 1e-5)
    assert "no value was given for target: loss_output" in result.notes[0]
    result = gt.load(path).tap()({"data": IMAGES, "target": IMAGES})
    assert_allclose(result.outputs["loss_output"], np.tanh(IMAGES) - IMAGES, atol=1e-6)


def test_a_symbol_without_weights_can_be_explored_and_run_at_random(tmp_path):
    path, shapes = checkpoint(tmp_path, classifier()), {"data": IMAGES.shape}
    assert gt.summary(gt.load(path, shapes=shapes)).parameter_count >= 6 + 3 * 3 + 300
    first, second = (gt.extract(path, IMAGES, random_weights=True) for _ in range(2))
    assert_array_equal(first.outputs["prob_output"], second.outputs["prob_output"])
    assert first.outputs["prob_output"].std() > 0
    assert "random" in first.notes[0]


def test_operators_without_a_rule_are_listed_together(tmp_path):
    steps = [("exp", "a", "data"), ("gammaln", "b", "a"), ("relu", "c", "b"), ("Custom", "d", "c")]
    path = checkpoint(tmp_path, symbol(*steps))
    assert "gammaln, Custom. `--engine mxnet`" in command("extract", path, status=2)
    assert "gammaln, Custom" in command("export", path, "-o", tmp_path / "net.onnx", status=2)
    before = gt.extract(path, IMAGES, "a", outputs=False)
    assert_allclose(before.values["a_output"], np.exp(IMAGES), 1e-6)


def test_the_engine_says_how_to_install_mxnet(monkeypatch):
    monkeypatch.setitem(sys.modules, "mxnet", None)
    for name in [name for name in sys.modules if name.startswith("mxnet.")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(gt.DeviceError, match=r"graphtap\[mxnet\]"):
        gt.load(ROOT / "models" / "neuron", engine="mxnet")


def test_an_export_is_plain_onnx_with_a_dynamic_batch(tmp_path):
    command("export", checkpoint(tmp_path, classifier(), WEIGHTS), "-o", tmp_path / "net.onnx")
    onnx.checker.check_model(tmp_path / "net.onnx", full_check=True)
    for images in (IMAGES, IMAGES[:1]):
        found = run_plain(tmp_path / "net.onnx", {"data": images})
        assert_allclose(found["prob_output"], classified(images), 1e-5)


def test_a_reshape_that_fixes_the_batch_runs_one_sample_at_a_time(tmp_path):
    document = symbol(("Reshape", "rows", "data", {"shape": (1, 50)}), ("exp", "y", "rows"))
    model = gt.load(checkpoint(tmp_path, document), IMAGES[:1])
    assert_allclose(model.tap()(IMAGES).outputs["y_output"], np.exp(IMAGES).reshape(2, 50), 1e-6)


@pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/mxnet is absent")
@pytest.mark.parametrize(
    "path", sorted(SHARED.glob("*/reference.npz")), ids=lambda p: p.parent.name
)
def test_a_public_checkpoint_gives_mxnets_values(path, tmp_path):
    with np.load(path) as stored:
        inputs, outputs, cotangents, grads = (
            {key.removeprefix(kind): stored[key] for key in stored if key.startswith(kind)}
            for kind in ("input:", "output:", "cotangent:", "grad:")
        )
    result = gt.load(path.with_name("model")).tap("data", grad=cotangents)(inputs)
    assert relative_error(result.grads["data"], grads["data"]) < 1e-3
    command("export", path.with_name("model-symbol.json"), "-o", tmp_path / "net.onnx")
    onnx.checker.check_model(tmp_path / "net.onnx", full_check=True)
    for found in (result.outputs, run_plain(tmp_path / "net.onnx", inputs)):
        assert set(found) == set(outputs)
        assert max(relative_error(found[name], y) for name, y in outputs.items()) < 1e-4


def test_a_misspelt_prefix_is_called_missing(tmp_path):
    assert "does not exist" in command("extract", tmp_path / "nett", "--epoch", 1, status=2)


@pytest.mark.parametrize("shape", [(4, -1), (-1, 18), (0, -1, 6)])
def test_a_shape_is_worked_out_through_a_reshape_that_infers_a_size(shape, tmp_path):
    steps = symbol(
        ("Pooling", "pool", "data", {"kernel": (3, 3)}),
        ("Convolution", "conv", "pool k", {"kernel": (1, 1), "num_filter": 2, "no_bias": True}),
        ("Reshape", "rows", "conv", {"shape": shape}),
        ("FullyConnected", "fc", "rows w", {"num_hidden": 3, "no_bias": True}),
    )
    checkpoint(tmp_path, steps, {"arg:k": randn(2, 1, 1, 1), "arg:w": randn(3, 18)})
    assert "×3 float32" in command("extract", tmp_path / "net", "--select", "fc")
