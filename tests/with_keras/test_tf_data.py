"""`gt.callbacks.keras` on `tf.data`, which every back end reads where TensorFlow is installed."""

import keras
import numpy as np
import pytest

import graphtap as gt
from tests.with_keras.helpers import BACKEND, PATHS, SIZE, X, Y, assert_paired, classifier

tf = pytest.importorskip("tensorflow", reason="it runs in TensorFlow's own environment")
Dataset = tf.data.Dataset


def samples():
    return Dataset.from_tensor_slices((X, Y))


@pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")
@pytest.mark.parametrize("together", [1, 2])
def test_an_ordered_pipeline(together):
    def fit(callbacks):
        net = classifier(steps_per_execution=together)
        train = samples().shuffle(20, seed=1).batch(SIZE)
        held_out = samples().take(7).map(lambda x, y: (x, y), 2).batch(SIZE).prefetch(1)
        return net.fit(train, validation_data=held_out, epochs=2, callbacks=callbacks, verbose=0)

    seen = []
    assert fit([gt.callbacks.keras(seen.append, ids=PATHS[:7])]).history == fit([]).history
    assert [len(batch.ids) for batch in seen] == [4, 4, 3, 4, 3] * 2
    assert_paired([batch for batch in seen if batch.phase == "validation"])
    assert seen[0].ids == [None] * SIZE


PIPELINES = {
    "shuffled": lambda: samples().shuffle(4).batch(SIZE),
    "shuffled batches": lambda: samples().batch(SIZE).shuffle(4).prefetch(1),
    "shuffled inside": lambda: (
        Dataset.range(1).flat_map(lambda _: samples().shuffle(4)).batch(SIZE)
    ),
    "unordered": lambda: samples().map(lambda x, y: (x, y), 2, deterministic=False).batch(SIZE),
    "filtered": lambda: samples().filter(lambda x, y: y > 0).batch(SIZE),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_ids_are_refused_for_a_pipeline_that_may_reorder(name):
    callback = gt.callbacks.keras(print, ids=PATHS)
    with pytest.raises(gt.InputError, match="Carry them in the data"):
        classifier().evaluate(PIPELINES[name](), callbacks=[callback], verbose=0)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only TensorFlow has tensors of text")
@pytest.mark.filterwarnings("ignore:The structure of `inputs`")
def test_paths_can_be_carried_as_text():
    features = keras.Input((3,), name="features")
    net, seen = keras.Model({"features": features}, keras.layers.Dense(1)(features)), []
    data = Dataset.from_tensor_slices({"features": X, "path": PATHS}).shuffle(20).batch(SIZE)
    found = net.predict(data, callbacks=[gt.callbacks.keras(seen.append, ids="path")], verbose=0)
    assert_paired(seen)
    np.testing.assert_array_equal(found, np.concatenate([batch.predictions for batch in seen]))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="these are TensorFlow's strategies")
def test_a_strategy_with_one_replica_works_and_one_with_two_is_refused():
    seen = []
    callback = gt.callbacks.keras(seen.append, ids=PATHS)
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        net = classifier()
    net.evaluate(X, Y, batch_size=SIZE, callbacks=[callback], verbose=0)
    assert_paired(seen)
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        net = classifier()
    with pytest.raises(gt.ModelError, match="distribution strategy"):
        net.evaluate(X, Y, batch_size=SIZE, callbacks=[callback], verbose=0)
