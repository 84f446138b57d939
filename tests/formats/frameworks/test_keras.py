"""Keras models, on the back end that KERAS_BACKEND names, against Keras's own sub-models."""

import functools

import numpy as np
import pytest
from click.testing import CliRunner

import graphtap as gt
from graphtap.cli import main
from harness.onnx_models import randn, relative_error

keras = pytest.importorskip("keras")
layers = keras.layers
EXPORTER = {"jax": "jax2onnx", "torch": "onnxscript", "tensorflow": "tf2onnx"}
pytest.importorskip(EXPORTER[keras.config.backend()])

both_ways = pytest.mark.parametrize("way", ["load", "record"])
X = randn(3, 8, 8, 3)


def numpy(tensor):
    return keras.ops.convert_to_numpy(tensor)


def scrambled(model):
    random = np.random.default_rng(0)
    for weight in model.weights:
        low = 0.01 if "variance" in weight.name else -0.5
        weight.assign(random.uniform(low, 0.5, weight.shape).astype(np.float32))
    return model


def cnn():
    image = keras.Input((8, 8, 3), name="image")
    block = keras.Sequential([layers.Conv2D(4, 1, activation="relu", name="conv")], name="block")
    shared = layers.Dense(4, name="shared")
    x = layers.Conv2D(4, 3, strides=2, padding="same", name="conv")(image)
    x = layers.BatchNormalization(name="bn")(x)
    x = layers.Add(name="add")([x, block(x)])
    x = layers.Dropout(0.25, name="drop")(layers.GlobalAveragePooling2D(name="pool")(x))
    y = layers.Dense(5, activation="softmax", name="scores")(shared(shared(x)))
    return scrambled(keras.Model(image, y, name="cnn"))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The model, and what `graphtap export` makes of its file."""
    folder, model = tmp_path_factory.mktemp("keras"), cnn()
    model.save(folder / "cnn.keras")
    done = CliRunner().invoke(main, ["export", f"{folder}/cnn.keras", "-o", f"{folder}/cnn.onnx"])
    assert done.exit_code == 0, done.output
    assert "image float32[batch,8,8,3]" in done.output
    return model, gt.load(folder / "cnn.onnx")


@both_ways
def test_layers_and_weights_have_kerass_names_and_values(way, exported):
    model, loaded = exported
    result = loaded.tap()(X) if way == "load" else gt.record(model, X)
    paths = [
        "add",
        "block",
        "block.conv",
        "bn",
        "conv",
        "drop",
        "model",
        "pool",
        "scores",
        "shared",
    ]
    assert result.forward_output.keys() == result.forward_input.keys() == paths
    named = {name: model.get_layer(name).output for name in ("conv", "bn", "add", "drop", "scores")}
    for name, wanted in keras.Model(model.input, named)(X).items():
        assert relative_error(result.forward_output[name].get_value(), numpy(wanted)) < 1e-5
    shared = model.get_layer("shared")
    once = shared(result.values["drop"])
    twice = [numpy(once), numpy(shared(once))]
    assert relative_error(result.forward_output["shared"].get_value(), twice) < 1e-5
    assert len(result.forward_input["add"].get_value()) == 2
    weights = result.parameters.get_dict()
    assert sum(weight.size for weight in weights.values()) == model.count_params()
    assert np.array_equal(weights["conv.kernel"], numpy(model.get_layer("conv").kernel))
    assert {"block.conv.kernel", "bn.moving_variance", "shared.bias"} < weights.keys()
    assert list(result.outputs) == ["scores"]


def test_types_and_settings_survive_the_file(exported):
    text = str(exported[1])
    assert "bn: BatchNormalization(" in text and "0.001" in text
    assert "drop: Dropout(" in text and "conv: Conv2D(" in text


def test_gradients_pass_through_every_layers_own_output(exported):
    model, loaded = exported
    labels = np.array([0, 4, 2])
    tap = loaded.tap(["bn", "add", "drop"], grad=gt.CrossEntropy(), grad_parameters="scores")
    result = tap(X, labels=labels)
    error = numpy(model(X)) - np.eye(5)[labels]
    last, shared, inner = (
        loaded.parameters[f"{path}.kernel"].get_value()
        for path in ("scores", "shared", "block.conv")
    )
    at_drop = error @ last.T @ shared.T @ shared.T
    at_add = np.broadcast_to(at_drop[:, None, None] / 16, (3, 4, 4, 4))
    active = numpy(model.get_layer("block")(result.values["bn"])) > 0
    assert relative_error(result.grads["scores.bias"], error.sum(0)) < 1e-4
    assert relative_error(result.grads["drop"], at_drop) < 1e-4
    assert relative_error(result.grads["bn"], at_add + (at_add * active) @ inner[0, 0].T) < 1e-4
    pooled = loaded.tap("bn", reduce="mean")(X).values["bn"]
    assert relative_error(pooled, result.values["bn"].mean((1, 2))) < 1e-5


@both_ways
def test_masks_named_inputs_and_dict_outputs(way):
    inputs = {
        "ids": keras.Input((5,), dtype="int32", name="ids"),
        "extra": keras.Input((4,), name="extra"),
    }
    x = layers.Embedding(9, 4, mask_zero=True, name="embed")(inputs["ids"])
    x = layers.GlobalAveragePooling1D(name="pool")(x)
    outputs = {"both": layers.Multiply(name="mix")([x, inputs["extra"]]), "text": x}
    model = scrambled(keras.Model(inputs, outputs))
    given = {"ids": np.array([[1, 2, 3, 0, 0], [4, 0, 0, 0, 0]]), "extra": randn(2, 4)}
    result = gt.load(model).tap()(given) if way == "load" else gt.record(model, given)
    table = numpy(model.get_layer("embed").embeddings)
    assert relative_error(result.outputs["text"], [table[1:4].mean(0), table[4]]) < 1e-5
    assert relative_error(result.outputs["both"], result.values["pool"] * given["extra"]) < 1e-5


def test_a_subclassed_model_is_recorded_and_nothing_is_left_behind():
    class Net(keras.Model):
        def __init__(self):
            super().__init__(name="net")
            self.memory = layers.GRU(3, stateful=True, name="memory")
            self.drop = layers.Dropout(0.5, name="drop")

        def call(self, x, training=True):
            return self.drop(self.memory(x), training=training)

    net, x, call = Net(), randn(2, 3, 4), keras.Layer.__call__
    first, second = gt.record(net, x), gt.record(net, x)
    assert first.forward_output.keys() == ["drop", "memory", "model"]
    assert np.array_equal(first.values["memory"], second.outputs["output"])
    assert relative_error(first.outputs["output"], numpy(net(x, training=False))) < 1e-5
    with pytest.raises(gt.ModelError, match="net failed in Keras"):
        gt.record(net, randn(2, 3))
    assert keras.Layer.__call__ is call
    with pytest.raises(gt.GradientError, match="only for PyTorch"):
        gt.record(net, x, grad="output")


def test_a_file_with_python_code_in_it_is_refused(tmp_path):
    keras.Sequential([keras.Input((2,)), layers.Lambda(lambda x: x * 2)]).save(tmp_path / "m.keras")
    with pytest.raises(gt.ModelError, match=r"needs Python code.*If you trust the file"):
        gt.load(tmp_path / "m.keras")


@pytest.mark.parametrize(
    ("content", "message"), [(b"text", "is a zip archive"), (b"PK\3\4 and no more", "truncated")]
)
def test_a_broken_file_is_named(content, message, tmp_path):
    (tmp_path / "m.keras").write_bytes(content)
    with pytest.raises(gt.ModelError, match=message):
        gt.load(tmp_path / "m.keras")


def attention(x):
    attended = layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True)
    return layers.Conv1D(2, 2, padding="causal")(layers.LayerNormalization()(attended))


def chain(*steps):
    return lambda x: functools.reduce(lambda y, step: step(y), steps, x)


KINDS = {
    "windows": (
        (None, None, 2),
        lambda: chain(
            layers.ZeroPadding2D(((0, 1), (1, 0))),
            layers.DepthwiseConv2D(3, 2, "same", activation="relu6"),
            layers.MaxPool2D(3, 2, "same"),
            layers.Conv2DTranspose(3, 3, 2, "same"),
            layers.AveragePooling2D(2),
            layers.Softmax(),
        ),
    ),
    "attention": ((5, 4), lambda: attention),
    "recurrent": ((5, 4), lambda: layers.Bidirectional(layers.GRU(2, return_sequences=True))),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_layer_exports_with_open_sizes(kind):
    shape, make = KINDS[kind]
    if None in shape and keras.config.backend() == "torch":
        pytest.skip("on PyTorch, Keras works out 'same' padding for the traced size")
    given = keras.Input(shape, name="x")
    model = scrambled(keras.Model(given, make()(given)))
    loaded = gt.load(model, shapes={"x": [1, *(size or 8 for size in shape)]})
    x = randn(5, *(size or 11 + axis for axis, size in enumerate(shape)))
    (found,) = loaded.tap([])(x).outputs.values()
    assert relative_error(found, model.predict(x, verbose=0)) < 1e-5
    assert gt.summary(loaded).parameter_count == model.count_params()


def test_an_export_leaves_no_traced_tensor_on_the_model():
    class Keeps(layers.Layer):
        def call(self, x):
            self.last = x
            return x + 1

    layer, x = Keeps(), randn(2, 3)
    layer(x)
    gt.load(layer, x + 1)
    assert np.array_equal(numpy(layer.last), x)
