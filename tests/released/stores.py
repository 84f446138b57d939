"""Runs that cover everything in a store's fingerprints. `fingerprints.json` has a release's."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

import graphtap as gt
from harness.onnx_models import CNN

X = np.linspace(0, 1, 4 * 3 * 32 * 32, dtype=np.float32).reshape(4, 3, 32, 32).round(2)
LABELS = np.array([0, 1, 2, 3])
NEURON = CNN.with_name("neuron-symbol.json")


def photos():
    Path("photos/a").mkdir(parents=True, exist_ok=True)
    for index, x in enumerate(X):
        Image.fromarray((x.transpose(1, 2, 0) * 255).astype(np.uint8)).save(f"photos/a/{index}.bmp")
    return [f"photos/a/{index}.bmp" for index in range(len(X))]


CASES = {
    "everything": lambda: (gt.load(CNN).tap(), gt.dataset(X)),
    "reduced": lambda: (
        gt.load(CNN).tap("block*", reduce="stats", channel_axis=1, outputs=False),
        gt.dataset(X, ids=list("abcd")),
    ),
    "cross-entropy": lambda: (
        gt.load(CNN).tap("relu1", grad=gt.CrossEntropy("logits", 1), grad_parameters="*weight"),
        gt.dataset(X, labels=LABELS),
    ),
    "squared error": lambda: (
        gt.load(CNN).tap("relu1", grad=gt.MeanSquaredError()),
        gt.dataset(X, labels=np.eye(10, dtype=np.float32)[LABELS]),
    ),
    "top class": lambda: (gt.load(CNN).tap("relu1", grad=gt.TopClass()), gt.dataset(X)),
    "index": lambda: (gt.load(CNN).tap("relu1", grad="logits[..., [1, 3]]"), gt.dataset(X)),
    "slice": lambda: (gt.load(CNN).tap("relu1", grad="logits[:, 2]"), gt.dataset(X)),
    "cotangent": lambda: (
        gt.load(CNN).tap("relu1", grad={"logits": np.arange(10, dtype=np.float32)}),
        gt.dataset(X),
    ),
    "patches": lambda: (
        gt.load(CNN).tap("logits", patch={"relu1": gt.ZeroChannels([1]), "image": np.float32(1)}),
        gt.dataset(X),
    ),
    "images": lambda: (gt.load(CNN).tap("logits"), gt.dataset(photos())),
    "preset": lambda: (gt.load(CNN).tap("logits"), gt.dataset(photos(), preprocess="imagenet")),
    "function": lambda: (gt.load(CNN).tap("logits"), gt.dataset(X, preprocess=np.negative)),
    "iterable": lambda: (gt.load(CNN).tap("logits"), gt.dataset(iter([X[:2], X[2:]]))),
    "mxnet": lambda: (
        gt.load(NEURON).tap(),
        gt.dataset(dict.fromkeys(gt.load(NEURON).inputs, X[:, 0, 0, :1])),
    ),
}


def fingerprints(case, folder):
    tap, data = CASES[case]()
    tap.run(data, out=folder)
    return json.loads(Path(folder, "manifest.json").read_text())["fingerprints"]
