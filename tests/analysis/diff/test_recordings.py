"""Recordings, made here in NumPy, against each other and against models."""

import numpy as np
import pytest
import safetensors.numpy

import graphtap as gt
from harness.onnx_models import randn
from tests.analysis.diff.test_ports import IMAGE, MLP, W, X, model, named


def activations(names="hrusy", dtype=np.float32, **weights):
    """The tensors of MLP, computed in float64."""
    w1, w2, w3 = ((W | weights)[f"w{i}"].astype(np.float64) for i in (1, 2, 3))
    h = X @ w1
    u = np.tanh(h) @ w2
    values = h, np.tanh(h), u, np.maximum(u, 0), np.maximum(u, 0) @ w3
    return {name: x.astype(dtype) for name, x in zip(names, values, strict=True) if name != "-"}


@pytest.mark.parametrize("names", ["hrusy", "abcde", "-b-de", "ysurh"])
@pytest.mark.parametrize(("weight", "place"), [("w1", 0), ("w2", 2), ("w3", 4)])
def test_the_first_jump_is_the_culprit_by_the_name_that_b_gives_it(names, weight, place):
    assert gt.diff(activations(), activations(names)).match
    wrong = activations(names, **{weight: W[weight].T})
    for reference in (activations(), model(MLP)):
        found = gt.diff(reference, wrong, X)
        assert [c.layer for c in found.culprits] == [names[place:].replace("-", "")[0]]


def test_a_model_is_held_to_a_recording_step_by_step():
    b = model(MLP, w1=W["w1"] * 1.5, w3=W["w3"].T)
    assert sorted(named(gt.diff(activations("abcde"), b, X))) == ["h", "y"]
    assert gt.diff(activations("abcde"), model(MLP), X).match
    assert gt.diff(activations("abcde", np.float16), model(MLP), X).match


def test_a_layer_with_a_built_in_relu_is_blamed_on_its_weights_and_not_on_the_relu():
    assert named(gt.diff(activations("ab-de"), model(MLP, w2=W["w2"].T), X)) == ["u"]
    assert named(gt.diff(activations("ab-de"), model(MLP.replace("Relu", "Elu")), X)) == ["s"]


def test_a_wrong_layer_is_named_and_not_the_one_that_flattens_its_result():
    body = """c = Conv <pads = [1, 1, 1, 1]> (x, k1) p = MaxPool <kernel_shape = [2, 2]> (c)
        t = Transpose <perm = [0, 2, 3, 1]> (p) f = Flatten (t) y = Tanh (f)"""
    wrong = gt.extract(model(body.replace("MaxPool", "AveragePool")), IMAGE).values
    recorded = {"conv": wrong["c"], "pool": wrong["t"], "flat": wrong["f"], "act": wrong["y"]}
    assert named(gt.diff(model(body), recorded, IMAGE)) == ["pool"]
    right = gt.extract(model(body), IMAGE).values
    reference = {"conv": right["c"], "flat": right["f"], "act": right["y"]}
    assert named(gt.diff(reference, recorded)) == ["pool"]


@pytest.mark.parametrize("function", [lambda x: np.maximum(x, 0), np.tanh])
def test_an_activation_may_be_built_into_the_layers_of_one_side(function):
    def recorded(built_in, w2=W["w2"], function=function):
        hidden = (X @ W["w1"]).reshape(4, 2, 4)
        pooled = np.tile(function(hidden).mean(1), 2)
        logits = pooled @ w2
        shares = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        first, last = (function(hidden), shares) if built_in else (hidden, logits)
        return {"x": X, "first": first, "pool": pooled, "last": last, "end": shares.cumsum(-1)}

    for side in (True, False):
        reference = recorded(side)
        assert gt.diff(reference, recorded(not side)).match
        assert named(gt.diff(reference, recorded(not side, W["w2"].T))) == ["last"]
    assert named(gt.diff(recorded(True), recorded(False, function=np.positive))) == ["first"]


def test_a_model_gets_the_inputs_that_a_recording_holds():
    assert gt.diff(gt.extract(model(MLP), X), model(MLP)).match
    assert named(gt.diff({"in": X} | activations("abcde"), model(MLP, w2=-W["w2"]))) == ["u"]
    with pytest.raises(gt.InputError, match="inputs"):
        gt.diff({"a": randn(3, 5)}, model(MLP))


def test_a_recording_without_its_inputs_is_not_fed_an_activation():
    with pytest.raises(gt.InputError, match="does not hold the inputs"):
        gt.diff(activations("abcde"), model(MLP))


def test_recordings_of_different_inputs_are_told_so():
    found = gt.diff(gt.extract(model(MLP), X), gt.extract(model(MLP), X + 1))
    assert "different inputs" in found.culprits[0].cause


def test_channels_last_pairs_with_channels_first():
    first = {f"a{i}": randn(2, 4, 4, 4, seed=i) for i in range(5)}
    last = {f"b{i}": x.transpose(0, 2, 3, 1) for i, x in enumerate(first.values())}
    assert gt.diff(first, last).match
    last |= {"b3": last["b3"] * 1.01, "b4": last["b4"] + 0.02}
    assert named(gt.diff(first, last)) == ["b3"]


@pytest.mark.parametrize("wrong", ["side", "main0"])
def test_parallel_branches_may_be_recorded_in_another_order(wrong):
    names = ["stem", "main0", "main1", "main2", "side", "sum", "head"]
    right = {name: randn(4, 32, seed=i) for i, name in enumerate(names)}
    spoiled = [wrong] if wrong == "side" else names[1:4]
    port = right | {name: randn(4, 32, seed=20 + i) for i, name in enumerate(spoiled)}
    port |= {name: right[name] + randn(4, 32, seed=9) / 20 for name in ("sum", "head")}
    order = ["stem", "side", *names[1:4], "sum", "head"]
    assert named(gt.diff(right, {f"b/{name}": port[name] for name in order})) == [f"b/{wrong}"]


def test_a_layer_that_wrongly_does_nothing_is_named_and_one_that_repeats_is_not():
    h, u = X @ W["w1"], X @ W["w1"] @ W["w2"]
    lazy = {"a": h, "b": h, "c": u, "d": np.maximum(u, 0), "e": np.maximum(u, 0) @ W["w3"]}
    assert named(gt.diff(activations(), lazy)) == ["b"]
    a, b, *rest = activations("abcde", w2=-W["w2"]).items()
    assert named(gt.diff(activations(), dict([a, b, ("dropout", b[1]), *rest]))) == ["c"]


def test_safetensors_are_put_back_in_order(tmp_path):
    names = ["stem.conv", "stem.act", "body.dense", "body.relu", "a_head"]
    paths = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    safetensors.numpy.save_file(activations(names), paths[0])
    safetensors.numpy.save_file(activations(names, w2=W["w2"].T), paths[1])
    np.savez(tmp_path / "a.npz", **activations(names))
    assert named(gt.diff(tmp_path / "a.npz", paths[1])) == ["body.dense"]
    assert named(gt.diff(model(MLP), paths[1], X)) == ["body.dense"]
    np.savez(tmp_path / "other.npz", **activations())
    assert gt.diff(tmp_path / "other.npz", paths[1]).verdict.startswith("Inconclusive")
    assert "guessed" in gt.diff(*paths).notes[0]


def test_recordings_with_nothing_in_common_are_inconclusive():
    found = gt.diff({"a": randn(3, 5)}, {"b": randn(7, 2)})
    assert not found.match
    assert found.verdict.startswith("Inconclusive")
