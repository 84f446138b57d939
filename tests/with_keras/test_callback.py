"""`gt.callbacks.keras`, against Keras's own results and NumPy."""

import csv
import pickle
from pathlib import Path

import keras
import numpy as np
import pytest

import graphtap as gt
from tests.with_keras.helpers import (
    BACKEND,
    COUNT,
    PATHS,
    SIZE,
    Batches,
    ShuffledBatches,
    X,
    Y,
    assert_paired,
    classifier,
    rows,
)

QUIET = {"batch_size": SIZE, "verbose": 0}


def watch(seen, **options):
    return [gt.callbacks.keras(seen.append, **options)]


def joined(batches, get):
    return np.concatenate([get(batch) for batch in batches])


def attributes(model):
    return [set(vars(layer)) for layer in (model, *model.layers)]


@pytest.fixture(scope="module")
def model():
    """A model that tests share and do not train, so that it is compiled once."""
    return classifier()


# As Keras compiles by default; and as it does for TensorFlow on a GPU.
COMPILED = [{}, {"steps_per_execution": 2}] + [{"jit_compile": True}] * (BACKEND == "tensorflow")


@pytest.mark.parametrize("options", COMPILED, ids=str)
def test_fit_gives_every_batch_and_trains_as_without_the_callback(options):
    def fit(callbacks):
        net = classifier(**options)
        data = {"validation_data": (X[:6], Y[:6]), "epochs": 2, **QUIET}
        return net, net.fit(X, Y, callbacks=callbacks, **data).history

    seen, ids = [], {"train": PATHS, "validation": PATHS[:6]}
    (net, history), (plain, expected) = fit(watch(seen, ids=ids, select="drop")), fit([])
    assert history == expected and attributes(net) == attributes(plain)
    for found, wanted in zip(net.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_array_equal(found, wanted)

    one_epoch = [("train", 0, 4), ("train", 1, 4), ("train", 2, 3)]
    one_epoch += [("validation", 0, 4), ("validation", 1, 2)]
    assert [(b.phase, b.index, len(b.ids)) for b in seen] == one_epoch * 2
    assert [batch.epoch for batch in seen] == [0] * 5 + [1] * 5
    assert_paired(seen)
    assert joined(seen[:3], rows).tolist() != list(range(COUNT)), "the epoch is shuffled"
    for batch in seen:
        np.testing.assert_array_equal(batch.labels, Y[rows(batch)])
        right = batch.predictions[np.arange(len(batch.ids)), batch.labels]
        np.testing.assert_allclose(batch.loss, -np.log(right), rtol=1e-4, atol=1e-6)
    # Only the very pass that Keras trained on, with its dropout, has Keras's loss.
    for name, batches in {"loss": seen[5:8], "val_loss": seen[8:]}.items():
        assert joined(batches, lambda b: b.loss).mean() == pytest.approx(history[name][1], 1e-5)
    assert (joined(seen[5:8], lambda b: b.values["drop"]) == 0).any()
    kernel, bias = net.get_layer("scores").get_weights()
    logits = np.exp(seen[-1].forward_output.get_value("drop") @ kernel + bias)
    np.testing.assert_allclose(seen[-1].predictions, logits / logits.sum(1)[:, None], rtol=1e-4)


@pytest.mark.parametrize("together", [1, 2])
def test_evaluate_and_predict_return_what_they_would(together):
    net, seen = classifier(steps_per_execution=together), []
    callbacks = watch(seen, ids=np.array(PATHS), select="op:Dense")
    assert net.evaluate(X, Y, callbacks=callbacks, **QUIET) == net.evaluate(X, Y, **QUIET)
    predicted = net.predict(X, **QUIET)
    np.testing.assert_array_equal(net.predict(X, callbacks=callbacks, **QUIET), predicted)
    assert [(b.phase, b.epoch) for b in seen] == [("test", None)] * 3 + [("predict", None)] * 3
    assert_paired(seen)
    kernel, bias = net.get_layer("hidden").get_weights()
    for batches in (seen[:3], seen[3:]):
        np.testing.assert_allclose(joined(batches, lambda b: b.predictions), predicted, rtol=1e-5)
        hidden = joined(batches, lambda b: b.values["hidden"])
        np.testing.assert_allclose(hidden, X @ kernel + bias, atol=1e-5)
    assert seen[-1].labels is None and seen[-1].loss is None
    assert pickle.loads(pickle.dumps(seen[0])).loss.shape == (SIZE,)


def test_the_model_runs_once_for_each_batch():
    class Counting(keras.layers.Layer):
        def build(self, shape):
            self.count = self.add_weight(shape=(), initializer="zeros", trainable=False)

        def call(self, x):
            self.count.assign_add(1.0)
            return x

    net = keras.Sequential([keras.Input((3,)), counting := Counting(name="counting")])
    net.compile(loss="mse")
    net.evaluate(X, X, callbacks=watch([], select="counting"), **QUIET)
    assert counting.count.numpy() == 3


def test_a_list_of_ids_goes_to_the_data_that_it_fits():
    net, wide = classifier(), X.astype(np.float64)
    for options, ids, phases in [
        ({"validation_data": (X[:6], Y[:6])}, PATHS[:6], {"validation"}),
        ({"validation_data": (X[:6], Y[:6])}, PATHS, {"train"}),
        ({"validation_data": (wide, Y)}, PATHS, {"train", "validation"}),
        ({"validation_split": 0.3}, PATHS, {"train", "validation"}),
        ({"validation_data": Batches(), "shuffle": False}, {"validation": PATHS}, {"validation"}),
        ({"shuffle": False, "steps_per_epoch": 1, "epochs": 2}, PATHS, {"train"}),
    ]:
        seen = []
        net.fit(wide, Y, callbacks=watch(seen, ids=ids), **options, **QUIET)
        assert_paired([batch for batch in seen if batch.phase in phases])
        assert all(batch.ids == rows(batch) for batch in seen if batch.phase not in phases)
    with pytest.raises(gt.InputError, match="Say which"):
        net.fit(X, Y, validation_data=(X + 1, Y), callbacks=watch([], ids=PATHS), **QUIET)


def test_shuffled_samples_that_differ_only_in_weight_keep_their_ids():
    net, seen = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), []
    net.compile("sgd", "mse")
    x, weights = np.zeros((32, 1)), np.arange(32) / 3
    net.fit(x, x + 1, sample_weight=weights, callbacks=watch(seen), verbose=0)
    # Each prediction is 0 and each label 1, so a sample's loss is its weight.
    np.testing.assert_allclose(seen[0].loss, weights[seen[0].ids], rtol=1e-6)


def test_a_list_of_labels_goes_to_a_dict_of_outputs_as_in_the_loss():
    given, seen = keras.Input((1,)), []
    net = keras.Model(given, {"z": keras.layers.Identity()(given), "a": given * 2})
    net.compile("sgd", "mse")
    x = np.ones((2, 1))
    logs = net.evaluate(x, [x * 10, x * 20], callbacks=watch(seen), return_dict=True, verbose=0)
    for name in "za":
        error = seen[0].outputs[name] - seen[0].labels[name]
        assert np.mean(error**2) == logs[f"{name}_loss"]


def test_ids_are_refused_where_the_order_is_not_known(model):
    seen = []
    model.evaluate(Batches(), callbacks=watch(seen, ids=PATHS), verbose=0)
    assert_paired(seen)
    callbacks = watch(seen := [], ids=PATHS)
    with pytest.raises(gt.InputError, match="`fit` shuffles it"):
        model.fit(Batches(), callbacks=callbacks, verbose=0)
    with pytest.raises(gt.InputError, match="`on_epoch_end` may shuffle it"):
        model.evaluate(ShuffledBatches(), callbacks=callbacks, verbose=0)
    with pytest.raises(gt.InputError, match="workers may start anywhere"):
        model.evaluate(Batches(workers=2), callbacks=callbacks, verbose=0)
    with pytest.raises(gt.InputError, match="cannot be checked"):
        model.evaluate((batch for batch in Batches()), callbacks=callbacks, verbose=0)
    with pytest.raises(gt.InputError, match="11 ids, and the test data has 6 samples"):
        model.evaluate(X[:6], Y[:6], callbacks=callbacks, **QUIET)
    with pytest.raises(gt.InputError, match="3 batches of 4"):
        model.evaluate(Batches(), callbacks=watch(seen, ids=PATHS[:5]), verbose=0)
    assert not seen
    model.evaluate(ShuffledBatches(), callbacks=watch(seen), verbose=0)
    assert seen[0].ids == [None] * SIZE


@pytest.mark.filterwarnings("ignore:The structure of `inputs`")
def test_ids_that_the_data_carries_follow_any_shuffle():
    class Numbered(ShuffledBatches):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return {"features": x, "row": self.order[index * SIZE : (index + 1) * SIZE]}, y

    features = keras.Input((3,), name="features")
    net = keras.Model({"features": features}, keras.layers.Dense(1)(features))
    net.compile("sgd", "mse")
    named, numbered = [], []
    callbacks = watch(named, ids=lambda inputs: [PATHS[row] for row in inputs["row"]])
    net.fit(Numbered(), epochs=2, callbacks=callbacks + watch(numbered, ids="row"), verbose=0)
    assert_paired(named)
    assert len(numbered) == 6 and all(batch.ids == rows(batch) for batch in numbered)


def test_losses_with_several_outputs_weights_masks_and_dice():
    keras.utils.set_random_seed(0)
    tokens = keras.Input((4,), dtype="int32")
    embedded = keras.layers.Embedding(5, 3, mask_zero=True)(tokens)
    tags = keras.layers.Dense(1, name="tags")(embedded)
    pooled = keras.layers.GlobalAveragePooling1D()(embedded)
    net = keras.Model(tokens, [tags, keras.layers.Dense(2, "sigmoid", name="area")(pooled)])
    net.compile(loss=["mse", keras.losses.Dice()], loss_weights=[2.0, 0.5])
    x, weights = np.array([[1, 2, 0, 0], [3, 4, 1, 2], [2, 0, 0, 0]]), np.float32([1, 2, 3])
    y = [np.ones((3, 4, 1), np.float32), np.float32([[1, 0], [1, 1], [0, 1]])]
    by_token = np.repeat(weights[:, None], 4, 1)
    net.evaluate(x, y, sample_weight=[by_token, weights], callbacks=watch(seen := []), verbose=0)
    (batch,) = seen
    assert list(batch.outputs) == list(batch.labels) == ["tags", "area"]
    errors = np.square(batch.outputs["tags"][..., 0] - 1).mean(1, where=x > 0)
    area = batch.outputs["area"]
    dice = 1 - 2 * (area * y[1]).sum(1) / (area + y[1]).sum(1)
    np.testing.assert_allclose(batch.loss, weights * (2 * errors + 0.5 * dice), rtol=1e-4)


def test_a_subclass_with_a_shared_layer_a_loop_and_a_dict_of_outputs():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.twice = keras.layers.Dense(3, name="twice")
            self.rnn = keras.layers.RNN(keras.layers.SimpleRNNCell(2, name="cell"), name="rnn")

        def call(self, x):
            h = self.twice(x)
            h += 1.0
            return {"z": self.rnn(self.twice(h)[:, None]), "a": h}

    net, seen = Net(), []
    net.compile(keras.optimizers.SGD(0.0), {"z": "mse", "a": "mae"})
    y = {"z": X[:, :2], "a": X}
    net.fit(X, y, callbacks=watch(seen, select="*"), batch_size=COUNT, shuffle=False, verbose=0)
    (batch,), (kernel, bias) = seen, net.twice.get_weights()
    first, second = batch.forward_output.get_value("twice")
    np.testing.assert_allclose(first, X @ kernel + bias, atol=1e-5)
    np.testing.assert_allclose(second, (first + 1) @ kernel + bias, atol=1e-5)
    np.testing.assert_array_equal(batch.predictions, batch.values["rnn"])
    expected = np.square(batch.predictions - y["z"]).mean(1) + np.abs(first + 1 - X).mean(1)
    np.testing.assert_allclose(batch.loss, expected, rtol=1e-4)
    assert list(batch.values) == ["twice/0", "twice/1", "rnn"]


def test_the_shipped_callbacks_read_channels_last_probabilities():
    keras.utils.set_random_seed(0)
    images = np.random.default_rng(0).random((3, 6, 6, 3), np.float32)
    masks = images.argmax(-1)
    net = keras.Sequential([keras.Input((6, 6, 3)), keras.layers.Dense(3, "softmax")])
    net.compile("sgd", "categorical_crossentropy")
    labels = np.eye(3, dtype=np.float32)[masks]
    shipped = gt.callbacks.SaveMetrics("m.csv"), gt.callbacks.SaveMasks("masks")
    callback = gt.callbacks.keras(*shipped, ids=["a", "b", "c"], phases="validation")
    history = net.fit(
        images, labels, validation_data=(images, labels), callbacks=callback, verbose=0
    )
    with open("m.csv", encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    assert [(row["id"], row["phase"], row["epoch"]) for row in table] == [
        (name, "validation", "0") for name in "abc"
    ]
    scores = net.predict(images, verbose=0)
    found = {name: [float(row[name]) for row in table] for name in ("loss", "confidence", "iou")}
    assert np.mean(found["loss"]) == pytest.approx(history.history["val_loss"][0], 1e-5)
    np.testing.assert_allclose(found["confidence"], scores.max(-1).mean((1, 2)), rtol=1e-5)
    a, b = (np.eye(3, dtype=bool)[classes] for classes in (scores.argmax(-1), masks))
    ious = (a & b).sum((1, 2)) / (a | b).sum((1, 2))
    np.testing.assert_allclose(found["iou"], ious.mean(1), rtol=1e-5)
    assert len(list(Path("masks/validation-0").glob("?.overlay.png"))) == 3


def test_events_and_stop():
    events = []

    class Log:
        def on_start(self):
            events.append("start")

        def on_epoch_start(self, epoch):
            events.append(epoch)

        def on_batch(self, batch):
            events.append(batch.phase)
            if (batch.epoch, batch.index) == (1, 0):
                raise gt.Stop

        def on_epoch_end(self, epoch):
            events.append(epoch.train_loss)

        def on_end(self, info):
            events.append((info.samples_done, info.stopped))

    callback = gt.callbacks.keras(Log())
    losses = classifier().fit(X[:8], Y[:8], epochs=5, callbacks=callback, **QUIET).history["loss"]
    assert events == ["start", 0, "train", "train", losses[0], 1, "train", losses[1], (12, True)]


def test_an_error_in_a_callback_leaves_the_model_as_it_was(model):
    expected, before = model.evaluate(X, Y, **QUIET), attributes(model)
    function = model.test_function
    with pytest.raises(ZeroDivisionError):
        model.evaluate(X, Y, callbacks=[gt.callbacks.keras(lambda batch: 1 / 0)], **QUIET)
    assert model.test_function is function and attributes(model) == before
    assert model.evaluate(X, Y, **QUIET) == expected
    model.save("model.keras")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": "hiden"}, "no layer matches 'hiden'"),
        ({"ids": "path"}, "no input 'path' holds the ids"),
        ({"ids": {"val": PATHS}}, "no phase 'val'"),
        ({"ids": iter(PATHS)}, "`ids` is a list"),
        ({"ids": lambda inputs: [1]}, "gave 1 ids for a batch of 4"),
        ({"phases": "fit"}, "no phase 'fit'"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(gt.GraphtapError, match=message):
        model.evaluate(X, Y, callbacks=watch([], **options), **QUIET)
    assert model.get_weights()


@pytest.mark.skipif(BACKEND != "jax", reason="`keras.distribution` is tested on JAX")
def test_data_parallelism_gives_whole_batches():
    seen = []
    with keras.distribution.DataParallel().scope():
        net = classifier()
        callbacks = watch(seen, ids=PATHS[:8])
        loss, _ = net.evaluate(X[:8], Y[:8], callbacks=callbacks, **QUIET)
    assert_paired(seen)
    assert joined(seen, lambda batch: batch.loss).mean() == pytest.approx(loss, 1e-5)


def test_a_model_under_remat_and_a_step_of_its_own():
    class Net(keras.Sequential):
        def test_step(self, *arguments):
            *state, (x, y) = arguments
            return super().test_step(*state, (2 * x, y))

    # On TensorFlow, Keras itself cannot compile a whole model under `remat`.
    with keras.RematScope(None if BACKEND == "tensorflow" else "full"):
        net = Net([keras.Input((3,)), keras.layers.Dense(3)])
    net.compile(loss="mse")
    net.evaluate(X, X, callbacks=watch(seen := []), batch_size=COUNT, verbose=0)
    kernel, bias = net.get_weights()
    np.testing.assert_allclose(seen[0].predictions, 2 * X @ kernel + bias, atol=1e-5)
