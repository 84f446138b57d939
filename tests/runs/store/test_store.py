import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import graphtap as gt
from graphtap.runs.store import reading
from harness.onnx_models import parse, randn, run_plain
from tests.runs.helpers import (
    CNN,
    X,
    Y,
    files_in,
    log_softmax,
)

DATA = gt.dataset(X, labels=Y, batch_size=3)
LOGITS = run_plain(CNN, {"image": X})["logits"]
SAMPLE = Path(__file__).parent / "samples" / "v1"


def test_values_gradients_and_losses_are_kept_by_sample(cnn):
    tap = cnn.tap("fc", grad=gt.CrossEntropy(), grad_parameters="fc.bias")
    tap.run(DATA, out="run")
    run, expected = gt.open("run"), np.exp(log_softmax(LOGITS)) - np.eye(10)[Y]
    assert (len(run), run.ids, run.complete) == (11, list(range(11)), True)
    assert_array_equal(run.labels, Y)
    assert_allclose(run.values["logits"], LOGITS, atol=1e-5)
    assert_allclose(run.grads["logits"], expected, atol=1e-5)
    assert_allclose(run.loss, -log_softmax(LOGITS)[range(11), Y], atol=1e-5)
    assert_allclose(np.sum(run.grads["fc.bias"], 0), expected.sum(0), atol=1e-5)
    assert list(run.values.match("fc")) == ["logits"]
    with pytest.raises(KeyError, match="Nearest: logits"):
        run.values["logit"]


def test_a_column_is_indexed_as_numpy_indexes(tap):
    images = tap.run(DATA, out="run").values["image"]
    assert (images.shape, images.dtype, len(images)) == (X.shape, X.dtype, 11)
    s = np.s_
    for index in (
        4,
        -1,
        s[2:9],
        s[::-3],
        s[5:5],
        [7, 0, 7],
        Y > 6,
        s[1:4, 0, -1],
        s[..., 0],
        s[3, 1],
    ):
        assert_array_equal(images[index], X[index], strict=True)
    assert_array_equal(images[[1, 9], [0, 2]], X[[1, 9], [0, 2]])
    assert_array_equal(list(images), X)
    with pytest.raises(IndexError, match="no row 11"):
        images[11]


def test_part_of_every_row_is_read_where_the_whole_would_not_fit(tap, monkeypatch):
    images, sizes = tap.run(DATA, out="run").values["image"], []
    monkeypatch.setattr(reading, "_BLOCK", X[:2].nbytes)
    monkeypatch.setattr(reading, "check_fits", lambda size, *words: sizes.append(size))
    assert_array_equal(images[::-1, 1, 4:6], X[::-1, 1, 4:6])
    assert_array_equal(images[..., 3], X[..., 3])
    assert max(sizes) == X[:2].nbytes


def test_reading_a_row_opens_only_its_shard(tap):
    images = tap.run(DATA, out="run").values["image"]
    os.remove("run/shards/00000000.safetensors")
    assert_array_equal(images[3:], X[3:])
    with pytest.raises(gt.InputError, match="missing or damaged"):
        images[0]


# Every size is that of a batch, so only a second batch size tells the axes apart.
LAYOUTS = parse(
    """g (float[N,3,3] x) => (float[N,3,3] y) {
        y = Neg(x)
        middle = Transpose <perm = [1, 0, 2]> (x)
        last = Transpose <perm = [1, 2, 0]> (x)
        outer = Reshape(x, rows)
        inner = Reshape(middle, rows)
        constant = Neg(w)
        total = ReduceSum <keepdims = 0> (x, zero)
        shape = Shape(x)
        flat = Flatten(x)
        pairs = Gemm <transB = 1> (flat, flat)
    }""",
    weights={"rows": [-1, 3], "zero": [0], "w": randn(3, 3)},
)


@pytest.mark.parametrize("alike", [False, True], ids=["distinct", "same samples first"])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_samples_are_found_on_whichever_axis(batch_size, alike):
    x = randn(7, 3, 3, seed=1)
    x[:3] = 1 if alike else x[:3]
    run = gt.load(LAYOUTS).tap().run(gt.dataset(x, batch_size=batch_size), out="run")
    for name in ("middle", "last", "outer", "inner"):
        assert_array_equal(run.values[name], x, name, strict=True)
    assert_array_equal(run.values["constant"], -randn(3, 3), strict=True)
    parts = [x[start : start + batch_size] for start in range(0, 7, batch_size)]
    assert_allclose(run.values["total"], [part.sum(0) for part in parts], atol=1e-6)
    assert_array_equal(run.values["shape"], [part.shape for part in parts])
    assert [len(pairs) for pairs in run.values["pairs"]] == [len(part) for part in parts]
    assert run.values["total"].by == run.values["pairs"].by == "batch"


def test_a_size_that_depends_on_the_data_is_not_taken_for_samples():
    model = parse("g (float[N,3] x) => (int64[2,K] y) { y = NonZero(x) }")
    x = np.float32([[1, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 0]])
    found = gt.load(model).tap("y").run(gt.dataset(x, batch_size=2), out="run").values["y"]
    assert found.by == "batch"
    assert_array_equal(found[1], np.nonzero(x[2:]))


def test_what_is_picked_by_the_data_and_put_back_has_samples_again():
    model = parse(
        """g (float[N,3] x) => (float[N,3] y) {
            found = NonZero(x)  places = Transpose(found)  picked = GatherND(x, places)
            negated = Neg(picked)  y = ScatterND(x, places, negated) }"""
    )
    x = np.float32([[1, 2, 0], [0, 3, 4], [5, 6, 7], [0, 0, 8]])
    values = gt.load(model).tap().run(gt.dataset(x, batch_size=2), out="run").values
    assert values["picked"][:].tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert_array_equal(values["y"], -x)


def test_ragged_batches():
    model = parse("g (float[N,T] x) => (float[N,T] y) { y = Neg(x) }")
    parts = [randn(2, 3), randn(1, 5), randn(2, 4)]
    y = gt.load(model).tap("y").run(parts, out="run").values["y"]
    assert y.shape == (5, None)
    for found, row in zip(y[:], (row for part in parts for row in part), strict=True):
        assert_array_equal(found, -row)
    with pytest.raises(gt.InputError, match="differ in shape"):
        np.asarray(y)


def test_branches_loops_and_strings():
    model = parse(
        """g (float[N,2] x) => (float[N,2] y, float[N,2] z) {
            total = ReduceSum <keepdims = 0> (x)
            up = Greater(total, zero)
            y = If(up) <then_branch = a () => (float[N,2] p) { p = Relu(x) },
                        else_branch = b () => (float[N,2] n) { n = Neg(x) }>
            z = Loop(three, on, x) <body = c (int64 i, bool go, float[N,2] v) => (
                bool more, float[N,2] twice) { more = Identity(go)  twice = Add(v, v) }>
            whole = Cast <to = 7> (x)
            __metadata__ = Cast <to = 8> (whole)
        }""",
        weights={"zero": np.float32(0), "three": 3, "on": True},
    )
    x = np.float32([[1, 2], [3, 4], [5, 6], [-1, -2], [-3, -4]])
    values = gt.load(model).tap().run(gt.dataset(x, batch_size=3), out="run").values
    assert_array_equal(values["p"][:3], x[:3])
    assert_array_equal(values["n"][3:], -x[3:])
    assert values["p"][4] is values["n"][0] is None
    assert_array_equal(values["twice"], np.stack([2 * x, 4 * x, 8 * x], 1))
    assert values["__metadata__"][3].tolist() == ["-1", "-2"]


def test_float16_halves_the_size_that_was_stated_and_loses_no_range(tap):
    stated = []
    watch = type("Watch", (), {"on_start": lambda _, info: stated.append(info.expected_bytes)})()
    tap.run(DATA, out="full", callbacks=watch)
    half = tap.run(DATA, out="half", dtype="float16", callbacks=watch)
    sizes = [sum(map(len, files_in(folder).values())) for folder in ("full", "half")]
    assert sizes[1] < 0.52 * sizes[0]
    assert_allclose(stated, sizes, rtol=0.03)
    assert_array_equal(half.values["image"], X.astype(np.float16), strict=True)
    huge = tap.run(X * 1e6, out="huge", dtype=np.float16)
    assert_array_equal(huge.values["image"], X * 1e6)
    assert "kept wider" in huge.notes[0]


def test_a_store_is_readable_without_graphtap(tap):
    tap.run(DATA, out="run")
    manifest = json.loads(Path("run/manifest.json").read_text())
    assert (manifest["version"], manifest["samples"], manifest["batches"]) == (1, 11, 4)
    paths = sorted(Path("run/shards").glob("[0-9]*.safetensors"))
    shards = [safetensors.numpy.load_file(path) for path in paths]
    assert_array_equal(np.concatenate([shard["image"] for shard in shards]), X)
    assert_array_equal(np.concatenate([shard["labels"] for shard in shards]), Y)
    with safetensors.safe_open(paths[1], "numpy") as file:
        assert json.loads(file.metadata()["graphtap"])["ids"] == [3, 4, 5]


def sample_run(out, **options):
    """The call that made the committed sample, which was stopped after two batches."""
    model = parse(
        "g (float[N,2] x) => (float[N,2] y) { c = Neg(w)  y = Mul(x, c)  s = Shape(x) }",
        weights={"w": np.float32([1, 2])},
    )
    x = np.arange(10, dtype=np.float32).reshape(5, 2)
    data = gt.dataset(x, labels=["b", "a", "b", "a", "a"], ids=list("vwxyz"), batch_size=2)
    return gt.load(model).tap(["c", "y", "s"], grad="y[:, 0]").run(data, out=out, **options)


def test_a_store_of_version_1_still_opens_and_resumes():
    run = gt.open(shutil.copytree(SAMPLE, "run"))
    assert (run.ids, run.classes, run.complete) == (list("vwxy"), ("a", "b"), False)
    assert run.labels.tolist() == [1, 0, 1, 0]
    assert run.values["c"].tolist() == [-1, -2]
    assert run.values["s"][:].tolist() == [[2, 2], [2, 2]]
    assert run.grads["y"][3].tolist() == [1, 0]
    seen = []
    y = sample_run("run", callbacks=seen.append).values["y"]
    assert [batch.index for batch in seen] == [2]
    assert_array_equal(y, np.arange(10).reshape(5, 2) * [-1, -2])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade graphtap"),
        (lambda text: text[:50], "cannot be read"),
        (lambda text: text.replace('"survey"', '"other"'), "damaged"),
        (lambda text: "{}", "not graphtap's"),
    ],
)
def test_a_manifest_that_cannot_be_used_is_refused(edit, message):
    manifest = Path(shutil.copytree(SAMPLE, "run"), "manifest.json")
    manifest.write_text(edit(manifest.read_text()))
    for call in (gt.open, sample_run):
        with pytest.raises(gt.InputError, match=message):
            call("run")
