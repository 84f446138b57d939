"""A small model, and data in which each sample holds its own number."""

import keras
import numpy as np

COUNT, SIZE = 11, 4
BACKEND = keras.config.backend()
X = np.random.default_rng(0).normal(size=(COUNT, 3)).astype(np.float32)
X[:, 0] = np.arange(COUNT) / 8
Y = np.arange(COUNT) % 3
PATHS = [f"images/{number}.png" for number in range(COUNT)]


def classifier(**options):
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Dense(5, name="hidden"),
        keras.layers.BatchNormalization(name="norm"),
        keras.layers.Dropout(0.3, name="drop"),
        keras.layers.Dense(3, "softmax", name="scores"),
    ]
    model = keras.Sequential([keras.Input((3,), name="features"), *layers])
    loss = "sparse_categorical_crossentropy"
    model.compile(keras.optimizers.SGD(0.1), loss, metrics=["accuracy"], **options)
    return model


def rows(batch):
    """The true numbers of a batch's samples."""
    return np.rint(batch.inputs["features"][:, 0] * 8).astype(int).tolist()


def assert_paired(batches):
    assert batches
    for batch in batches:
        assert batch.ids == [PATHS[row] for row in rows(batch)]


class Batches(keras.utils.PyDataset):
    def __init__(self, **options):
        super().__init__(**options)
        self.order = np.arange(COUNT)

    def __len__(self):
        return -(-COUNT // SIZE)

    def __getitem__(self, index):
        chosen = self.order[index * SIZE : (index + 1) * SIZE]
        return X[chosen], Y[chosen]


class ShuffledBatches(Batches):
    def on_epoch_end(self):
        np.random.default_rng(0).shuffle(self.order)
