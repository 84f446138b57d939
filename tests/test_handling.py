"""Reading a tensor by the name that selected it, printing, key completion, pickles and copies."""

import copy
import json
import multiprocessing
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import graphtap as gt
from harness.onnx_models import CNN, parse, randn

X, A, B = randn(5, 3, 4), randn(4, 4, seed=1), randn(4, 6, seed=2)
NEURON = Path(CNN).with_name("neuron-symbol.json")


def network():
    return parse(
        """g (float[batch,3,4] x) => (float[batch,6] logits) {
            ["/block/fc/MatMul"] pre = MatMul(x, a)
            ["/block/act/Tanh"] hidden = Tanh(pre)
            ["/pool/ReduceMean"] pooled = ReduceMean <axes = [1], keepdims = 0> (hidden)
            ["/head/MatMul"] logits = MatMul(pooled, b) }""",
        13,
        {"a": A, "b": B},
    )


def kept_as(form, tap, folder):
    if form == "result":
        return tap(X)
    if form == "store":
        tap.run(gt.dataset(X, batch_size=2), out=folder / "store")
        return gt.open(folder / "store")
    tap(X).save(folder / f"result.{form}")
    return gt.open(folder / f"result.{form}")


@pytest.mark.parametrize("form", ["result", "npz", "safetensors", "store"])
def test_the_name_that_selected_one_tensor_reads_it(form, tmp_path):
    model, names = gt.load(network()), ["block", "block.act", "hid*", "op:Tanh", "/block/act/Tanh"]
    tap = model.tap([*names, "p*"], grad="logits", grad_parameters="head")
    result = kept_as(form, tap, tmp_path)
    assert list(result.values) == ["pre", "hidden", "pooled"]
    for name in names:
        assert name in result.values and name in result.values._ipython_key_completions_()
        np.testing.assert_allclose(result.values[name][:], np.tanh(X @ A), atol=1e-6)
        assert_array_equal(result.grads.get(name)[:], result.grads["hidden"][:])
    for name in ("head", "head.b"):
        assert_array_equal(result.grads[name][:], result.grads["b"][:])
    for name in ("p*", "head"):
        assert name not in result.values
        with pytest.raises(gt.NotFoundError):
            result.values[name]


def test_a_name_never_reads_the_result_that_took_its_tensors_name():
    model = gt.load(network())
    result = model.tap({"hidden": "pre", "b": "pooled"}, grad="logits")(X)
    assert_array_equal(result.values["block.fc"], result.values["hidden"])
    assert "block" not in result.values and "head.b" not in result.grads


def test_a_tensors_name_wins_over_a_layers():
    model = parse("""g (float[2] x) => (float[2] y) {
        ["/first/Neg"] second = Neg(x)
        ["/second/Exp"] y = Exp(second) }""")
    assert "second" not in gt.extract(model, np.float32([1, 2]), "y").values


def test_a_store_learns_the_names_of_each_call(tmp_path):
    model, data, path = gt.load(network()), gt.dataset(X), tmp_path / "manifest.json"
    model.tap("block").run(data, out=tmp_path)
    earlier = json.loads(path.read_text())
    del earlier["aliases"]
    path.write_text(json.dumps(earlier))
    assert list(gt.open(tmp_path).values) == ["hidden"]
    model.tap("hid*").run(data, out=tmp_path)
    model.tap("op:Tanh").run(data, out=tmp_path)
    assert all(name in gt.open(tmp_path).values for name in ("block", "hid*", "op:Tanh"))


def test_keys_complete():
    model = gt.load(network())
    result = model.tap("block")(X)
    assert "block.act" in model.layers._ipython_key_completions_()
    assert model.inputs._ipython_key_completions_() == ["x"]
    assert model.parameters._ipython_key_completions_() == ["block.fc.a", "head.b"]
    assert result.forward_output._ipython_key_completions_() == ["block", "block.act"]


def test_a_scalar_prints_its_value():
    model = gt.load(network())
    result = model.tap({"eighth": model["x"].max() * 0 + 0.125, "count": (model["x"] < 99).sum()})(
        X
    )
    for text in (repr(result), repr(result.values), result._repr_html_()):
        assert "float32[] = 0.125" in text and "int64[] = 60" in text


def from_path(folder):
    onnx.save(network(), folder / "model.onnx")
    return gt.load(folder / "model.onnx")


def with_external_weights(folder):
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(network(), folder / "model.onnx", **external)
    return gt.load(folder / "model.onnx")


MODELS = {
    "path": from_path,
    "bytes": lambda folder: gt.load(network().SerializeToString()),
    "external": with_external_weights,
    "cut": lambda folder: with_external_weights(folder).cut("head"),
}


def tap_of(model):
    margin = model["logits"][:, 3] - model["logits"][:, 5]
    return model.tap(
        [model.layers["pool"], {"margin": margin, "slope": gt.grad(margin, model["x"])}],
        grad=margin**2,
        grad_parameters="*",
        patch={"block": lambda h: h * 2, "block.fc": gt.ZeroChannels([1])},
        reduce={"slope": lambda t: np.abs(t).sum(axis=1)},
    )


def assert_equal(found, expected):
    for section in ("values", "grads", "outputs"):
        np.testing.assert_equal(dict(getattr(found, section)), dict(getattr(expected, section)))


@pytest.mark.parametrize("load", MODELS.values(), ids=MODELS)
def test_models_and_taps_are_pickled(load, tmp_path):
    model = load(tmp_path)
    tap = tap_of(model)
    other_model, other_tap = pickle.loads(pickle.dumps((model, tap)))
    assert_equal(other_tap(X), tap(X))
    assert_equal(tap_of(other_model)(X), tap(X))
    assert_equal(pickle.loads(pickle.dumps(other_tap))(X), tap(X))
    # It is the same run to a store.
    tap.run(X, out=tmp_path / "store")
    assert other_tap.run(X, out=tmp_path / "store").complete


def test_an_expression_is_pickled_without_its_model():
    model = gt.load(network())
    expression = pickle.loads(pickle.dumps(np.tanh(model["pre"]).sum(axis=model["x"].ndim - 1)))
    found = model.tap({"y": copy.deepcopy(expression)})(X).values["y"]
    np.testing.assert_allclose(found, np.tanh(X @ A).sum(2), atol=1e-5)


def test_a_pickle_keeps_the_inputs_that_have_defaults():
    proto = network()
    proto.graph.input.append(onnx.helper.make_tensor_value_info("a", 1, [4, 4]))
    tap = pickle.loads(pickle.dumps(gt.load(proto).tap("pre")))
    np.testing.assert_allclose(tap({"x": X, "a": 2 * A}).values["pre"], 2 * X @ A, atol=1e-5)


def test_a_symbol_without_weights_is_pickled(tmp_path):
    model = gt.load(shutil.copy(NEURON, tmp_path))
    assert list(pickle.loads(pickle.dumps(model)).tensors) == list(model.tensors)


def test_a_pickled_tap_runs_in_a_fresh_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    external = with_external_weights(Path("models"))
    taps = [tap_of(model) for model in (external, external.cut("head"), gt.load(network()))]
    (tmp_path / "taps").write_bytes(pickle.dumps((taps, X)))
    program = (
        "import pickle, sys; taps, x = pickle.load(open(sys.argv[1], 'rb'));"
        "sys.stdout.buffer.write(pickle.dumps([tap(x) for tap in taps]))"
    )
    command = [sys.executable, "-c", program, tmp_path / "taps"]
    sent = subprocess.run(command, capture_output=True, check=True, cwd=Path(CNN).parents[1])
    for found, tap in zip(pickle.loads(sent.stdout), taps, strict=True):
        assert_equal(found, tap(X))


def test_a_pool_runs_a_tap_and_reports_a_missing_file(tmp_path):
    tap = tap_of(from_path(tmp_path))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_equal(pool.apply_async(tap, [X]).get(120), tap(X))
        (tmp_path / "model.onnx").unlink()
        with pytest.raises(gt.ModelError, match=r"model\.onnx"):
            pool.apply_async(tap, [X]).get(120)


@pytest.mark.parametrize("kind", ["path", "external", "cut"])
def test_a_pickle_refuses_files_that_have_changed(kind, tmp_path):
    content = pickle.dumps(tap_of(MODELS[kind](tmp_path)))
    path = tmp_path / ("model.onnx" if kind == "path" else "weights")
    changed = path.read_bytes().replace(A.tobytes(), (A + 1).tobytes())
    path.unlink()
    path.write_bytes(changed)
    with pytest.raises(gt.InputError, match="not the model that was sent or pickled"):
        pickle.loads(content)(X)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_needs_no_file(duplicate, tmp_path):
    model = from_path(tmp_path)
    tap = tap_of(model)
    (tmp_path / "model.onnx").unlink()
    assert_equal(duplicate(tap)(X), tap(X))
    assert_equal(tap_of(duplicate(model))(X), tap(X))
