import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import graphtap as gt
from tests.helpers import parse, randn, run_plain
from tests.runs.helpers import (
    CNN,
    X,
    Y,
    batches,
    column,
    fail_at,
    files_in,
    log_softmax,
    photos,
    save_image,
    stop_at,
)

DATA = gt.dataset(X, labels=Y, batch_size=3)
LOGITS = run_plain(CNN, {"image": X})["logits"]
SAMPLE = Path(__file__).parents[1] / "data" / "store" / "v1"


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


SOURCES = {
    "arrays": lambda: DATA,
    "files": lambda: gt.dataset("photos", batch_size=2),
    "iterable": lambda: (X[start : start + 3] for start in range(0, 11, 3)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_an_interrupted_run_resumes_to_the_same_bytes(tap, source):
    photos(8)
    data = SOURCES[source]
    tap.run(data(), out="whole")
    assert not tap.run(data(), out="run", callbacks=stop_at(0)).complete
    with pytest.raises(KeyboardInterrupt):
        tap.run(data(), out="run", callbacks=fail_at(2))
    assert "unfinished: 2" in gt.open("run").notes[-1]
    assert [batch.index for batch in batches(tap, data(), out="run")] == [2, 3]
    assert batches(tap, data(), out="run") == []
    assert files_in("run") == files_in("whole")


def test_a_lost_or_damaged_shard_is_made_again(tap):
    tap.run(DATA, out="run")
    whole = files_in("run")
    os.remove("run/shards/00000001.safetensors")
    os.truncate("run/shards/00000003.safetensors", 2000)
    assert [batch.index for batch in batches(tap, DATA, out="run")] == [1, 3]
    assert files_in("run") == whole


KILLED = """
import os, signal, sys
import graphtap as gt
from tests.runs.helpers import CNN, X, Y

def die(batch):
    if batch.index == 2:
        os.kill(os.getpid(), signal.SIGKILL)

tap = gt.load(CNN).tap(["image", "relu1", "logits"])
metrics = gt.callbacks.SaveMetrics(sys.argv[1] + "/m.csv")
tap.run(gt.dataset(X, labels=Y, batch_size=3), out=sys.argv[1] + "/run", callbacks=[metrics, die])
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_kill_9_between_a_callback_and_the_store_repeats_nothing(tap, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=CNN.parents[1])
    assert killed.returncode == -signal.SIGKILL
    assert (len(column("id")), len(gt.open("run"))) == (9, 6)
    tap.run(DATA, out="run", callbacks=gt.callbacks.SaveMetrics("m.csv"))
    tap.run(DATA, out="whole", callbacks=gt.callbacks.SaveMetrics("whole.csv"))
    assert files_in("run") == files_in("whole")
    assert Path("m.csv").read_bytes() == Path("whole.csv").read_bytes()


def test_a_full_disk_is_an_error_and_the_run_resumes(tap):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(batch):
        if batch.index == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))

    try:
        with pytest.raises(gt.GraphtapError, match="cannot write"):
            tap.run(DATA, out="run", callbacks=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [batch.index for batch in batches(tap, DATA, out="run")] == [2, 3]
    tap.run(DATA, out="whole")
    assert files_in("run") == files_in("whole")


def test_another_run_is_refused_until_it_is_told_to_overwrite(cnn):
    retrained = onnx.load(CNN)
    bias = retrained.graph.initializer[-1]
    bias.raw_data = bytes(len(bias.raw_data))
    tap, changed = cnn.tap("fc"), X.copy()
    changed[-1, -1, -1, -1] += 1
    tap.run(DATA, out="run", callbacks=stop_at(1))
    Path("run/mine.txt").write_text("kept")
    before = files_in("run")
    others = [
        ("model", gt.load(retrained).tap("fc"), DATA, {}),
        ("plan", cnn.tap("fc", grad="logits"), DATA, {}),
        ("plan", cnn.tap("fc", patch={"relu1": gt.ZeroChannels([1])}), DATA, {}),
        ("data set", tap, gt.dataset(changed, labels=Y, batch_size=3), {}),
        ("data set", tap, gt.dataset(X, labels=Y[::-1], batch_size=3), {}),
        ("batch size", tap, gt.dataset(DATA, batch_size=4), {}),
        ("dtype", tap, DATA, {"dtype": "float16"}),
    ]
    for what, other, data, options in others:
        with pytest.raises(gt.InputError, match=f"another {what}.*--overwrite"):
            other.run(data, out="run", **options)
        assert files_in("run") == before
    with pytest.raises(gt.InputError, match="does not fit"):
        tap.run(X[:, :2], out="run", overwrite=True)
    assert files_in("run") == before
    assert len(tap.run(X[:2], out="run", overwrite=True)) == 2
    assert Path("run/mine.txt").exists()


def test_changed_files_and_preprocessing_are_refused_and_touched_files_are_not(tap):
    paths, _ = photos()
    tap.run("photos", out="run")
    os.utime(paths[0], (0, 0))
    assert batches(tap, "photos", out="run") == []
    with pytest.raises(gt.InputError, match="another preprocessing"):
        tap.run(gt.dataset("photos", preprocess="imagenet"), out="run")
    save_image(paths[1], np.zeros((32, 32, 3)))
    with pytest.raises(gt.InputError, match="files have changed"):
        tap.run("photos", out="run")


@pytest.mark.parametrize("starts", [(3, 0, 6), (0, 6, 3), (0,)])
def test_an_iterable_resumes_only_with_the_same_batches(tap, starts):
    tap.run([X[0:3], X[3:6], X[6:9]], out="run", callbacks=stop_at(1))
    before = files_in("run")
    with pytest.raises(gt.InputError, match="another data set"):
        tap.run([X[start : start + 3] for start in starts], out="run")
    assert files_in("run") == before


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("source", ["arrays", "iterable"])
def test_the_jobs_of_an_array_fill_one_store_and_one_table(tap, first, source):
    data, seen = SOURCES[source], []
    for job in reversed(range(first, first + 3)):
        callbacks = [gt.callbacks.SaveMetrics("m.csv"), seen.append]
        run = tap.run(data(), out="run", shard=f"{job}/3", callbacks=callbacks)
        assert run.complete == (job == first)
    tap.run(data(), out="whole")
    assert files_in("run") == files_in("whole")
    assert sorted(batch.index for batch in seen) == [0, 1, 2, 3]
    assert sorted(map(int, column("id"))) == list(range(11))


def test_two_processes_cannot_do_the_same_job(tap):
    def intrude(batch):
        for overwrite in (False, True):
            with pytest.raises(gt.InputError, match="another process"):
                tap.run(DATA, out="run", overwrite=overwrite)

    assert_array_equal(tap.run(DATA, out="run", callbacks=intrude).values["image"], X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "run", "shard": "5/4"}, "like 3/16"),
        ({"out": "run", "shard": "1/2", "overwrite": True}, "cannot overwrite"),
        ({"out": "run", "dtype": "int8"}, "float16 or float32"),
        ({"out": CNN}, "it is a file"),
        ({"dtype": "float16"}, "for a store"),
        ({"callbacks": [3]}, "a callback is"),
        ({"workers": 0}, "from 1 up"),
    ],
)
def test_bad_options_are_named(tap, options, message):
    with pytest.raises(gt.InputError, match=message):
        tap.run(DATA, **options)
    assert not os.listdir()
