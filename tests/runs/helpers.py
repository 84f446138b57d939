"""Small data sets, and what a run made of them."""

import csv
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import graphtap as gt
from harness.onnx_models import parse, randn

CNN = Path(__file__).parents[2] / "models" / "cnn.onnx"
X, Y = randn(11, 3, 32, 32), np.arange(11) % 10


def save_image(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path, **options)


def photos(count=6, folder="photos"):
    """Writes PNG files in two classes. Gives their paths, and their pixels as `CNN` takes them."""
    pixels = np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3))
    paths = [f"{folder}/{'cat' if i < count / 2 else 'dog'}/{i:02d}.png" for i in range(count)]
    for path, image in zip(paths, pixels, strict=True):
        save_image(path, image)
    return paths, (pixels.transpose(0, 3, 1, 2) / 255).astype(np.float32)


def text_model(folder="."):
    """Saves a model that looks tokens up, beside its tokenizer. Gives its table."""
    tokenizers = pytest.importorskip("tokenizers")
    words = {word: n for n, word in enumerate(["[UNK]", "a", "b", "c", "[PAD]"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(f"{folder}/tokenizer.json")
    model = parse(
        """g (int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T,3] y, float[N,T] m) {
            y = Gather(table, input_ids)  m = Cast <to = 1> (attention_mask) }""",
        weights={"table": (table := randn(5, 3))},
    )
    onnx.save(model, f"{folder}/text.onnx")
    return table


def batches(tap, data, **options):
    seen = []
    tap.run(data, callbacks=[seen.append], **options)
    return seen


def stop_at(index):
    def callback(batch):
        if batch.index == index:
            raise gt.Stop

    return callback


def fail_at(index, error=KeyboardInterrupt):
    def callback(batch):
        if batch.index == index:
            raise error

    return callback


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def read_csv(path="m.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def column(name, path="m.csv"):
    return [row[name] for row in read_csv(path)]


def log_softmax(x, axis=-1):
    return x - np.log(np.exp(x).sum(axis, keepdims=True))
