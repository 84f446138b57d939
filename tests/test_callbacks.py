import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import graphtap as gt
from graphtap.callbacks import SaveMasks, SaveMetrics
from harness.onnx_models import parse, randn, run_plain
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
    read_csv,
    save_image,
    stop_at,
    text_model,
)

DATA = gt.dataset(X, labels=Y, batch_size=4)


def test_labels_give_losses_without_an_objective(cnn):
    expected = -log_softmax(run_plain(CNN, {"image": X})["logits"])[range(len(X)), Y]
    found = np.concatenate([batch.loss for batch in batches(cnn.tap("block"), DATA)])
    assert_allclose(found, expected, atol=1e-5)
    assert batches(cnn.tap("block"), X)[0].loss is None
    assert batches(cnn.tap("block", outputs=False), DATA)[0].loss is None


def test_a_batch_has_paths_inputs_labels_predictions_and_losses(cnn):
    paths, pixels = photos(5)
    logits = run_plain(CNN, {"image": pixels})["logits"]
    tap = cnn.tap("block", grad=gt.CrossEntropy())
    first, last = batches(tap, gt.dataset("photos", batch_size=3))
    assert isinstance(last, gt.Result)
    assert (first.index, last.index, first.ids + last.ids) == (0, 1, paths)
    assert last.labels.tolist() == [1, 1]
    assert_allclose(last.inputs["image"], pixels[3:], atol=1e-6)
    assert_allclose(last.predictions, logits[3:], atol=1e-5)
    assert_allclose(last.loss, -log_softmax(logits)[3:, 1], atol=1e-5)
    assert last.backward_output["block"].get_value().shape == (2, 8, 16, 16)


def test_stop_ends_the_run_for_all_and_return_values_are_ignored(tap):
    events = []
    watcher = SimpleNamespace(
        on_start=lambda info: events.append(info.batches),
        on_batch=lambda batch: events.append(f"batch {batch.index}"),
        on_end=lambda: events.append("end"),
    )
    run = tap.run(DATA, out="run", callbacks=[lambda _: False, lambda _: True, stop_at(1), watcher])
    assert events == [3, "batch 0", "batch 1", "end"]
    assert len(run) == 8


def test_a_callback_cannot_change_the_store_or_the_data(tap):
    def scribble(batch):
        for array in (batch.inputs["image"], batch.values["image"], batch.labels):
            array[...] = 0

    x, y = X.copy(), Y.copy()
    run = tap.run(gt.dataset(x, labels=y, batch_size=4), out="run", callbacks=scribble)
    for found, expected in ((run.values["image"], X), (x, X), (run.labels, Y), (y, Y)):
        assert_array_equal(found, expected)


def metrics(op, x, labels=None, grad=None, **options):
    """The table for a model that applies one operator."""
    shape = ",".join(["N", *map(str, x.shape[1:])])
    model = gt.load(parse(f"g (float[{shape}] x) => (y) {{ y = {op} (x) }}"))
    data = gt.dataset(x, labels=labels, batch_size=2, **options)
    model.tap("y", grad=grad).run(data, callbacks=SaveMetrics("m.csv"))
    return {name: column(name) for name in read_csv()[0]}


def close(cells, expected):
    assert_allclose([float(cell) for cell in cells], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("grad", [None, gt.CrossEntropy()])
@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("op", ["Identity", "Softmax", "LogSoftmax"])
def test_class_metrics_are_the_same_from_logits_and_probabilities(op, one_hot, grad):
    x, y = randn(5, 4), np.array([3, 0, 1, 1, 2])
    found = metrics(op, x, np.eye(4)[y] if one_hot else y, grad)
    close(found["label"], y)
    close(found["prediction"], x.argmax(1))
    close(found["confidence"], np.exp(log_softmax(x)).max(1))
    close(found["loss"], -log_softmax(x)[range(5), y])


@pytest.mark.parametrize("op", ["Identity", "Sigmoid"])
def test_one_score_against_zeros_and_ones_is_a_binary_classifier(op):
    x, y = randn(5, 1), np.array([1, 0, 0, 1, 1])
    found, p = metrics(op, x, y), 1 / (1 + np.exp(-x[:, 0]))
    close(found["prediction"], p > 0.5)
    close(found["confidence"], np.maximum(p, 1 - p))
    close(found["loss"], -np.log(np.where(y, p, 1 - p)))


def test_measurements_get_a_squared_error():
    x, y = randn(5, 1), np.array([0, 1, -2.5, 3, 4])
    found = metrics("Identity", x, y)
    close(found["label"], y)
    close(found["prediction"], x[:, 0])
    close(found["loss"], (x[:, 0] - y) ** 2)
    assert found["confidence"] == [""] * 5


def test_classes_are_named_and_compared_only_if_the_model_has_as_many():
    x, names = np.float32([[0, 1], [1, 0], [0, 1]]), ["dog", "cat", ""]
    found = metrics("Identity", x, names)
    assert (found["label"], found["prediction"]) == (names, ["dog", "cat", "dog"])
    assert found["loss"][2] == ""
    found = metrics("Identity", np.tile(x, 2), names)
    assert (found["prediction"], found["loss"]) == (["1", "0", "1"], [""] * 3)


def test_names_from_an_iterable_are_written_as_they_are(tap):
    tap.run([(X[:2], ["cat", "=dog"])], callbacks=SaveMetrics("m.csv"))
    assert (column("label"), column("loss")) == (["cat", "'=dog"], ["", ""])


def test_a_model_that_gives_class_numbers():
    assert metrics("ArgMax <axis = 1>", x := randn(3, 4))["prediction"] == [
        str(n) for n in x.argmax(1)
    ]


PREDICTED = np.array([[[0, 0, 1], [2, 2, 1]]])
MASK = np.array([[[0, 1, 1], [2, -100, 0]]])


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize("axis", [1, 3])
def test_iou_is_the_mean_over_classes_and_skips_void_pixels(axis, scale):
    x = np.moveaxis(np.eye(4, dtype=np.float32)[PREDICTED], 3, axis)
    found = metrics(f"Softmax <axis = {axis}>", x, MASK.repeat(scale, 1).repeat(scale, 2))
    close(found["iou"], [(1 / 3 + 1 / 3 + 1) / 3])
    close(found["loss"], [5 * np.log(np.e + 3) - 3])
    assert found["prediction"] == ["0 1 2"]


@pytest.mark.parametrize("shape", [(1, 2, 3), (1, 1, 2, 3)])
def test_iou_of_a_binary_mask_is_the_foregrounds(shape):
    x = np.float32(PREDICTED == 1).reshape(shape) - 0.5
    close(metrics("Identity", x, (MASK == 1).astype(int))["iou"], [1 / 3])


def test_padding_is_left_out_of_a_texts_metrics():
    table = text_model()
    gt.load("text.onnx").tap("y").run(["a b c", "c a"], callbacks=SaveMetrics("m.csv"))
    scores = [np.exp(log_softmax(table[tokens])) for tokens in ([1, 2, 3], [3, 1])]
    assert column("prediction") == [" ".join(map(str, rows.argmax(1))) for rows in scores]
    close(column("confidence"), [rows.max(1).mean() for rows in scores])


def test_text_stays_text_in_a_spreadsheet():
    changed = ["=1+1", "@cmd", "-2", " +a", "007", "1e5", "3-4", "'a"]
    kept = ['a,"b"\nc', "é.jpg", "12"]
    found = metrics("Identity", randn(11, 2), ["=a", "b"] * 5 + ["b"], ids=changed + kept)
    assert found["id"] == [f"'{own}" for own in changed] + kept
    assert set(found["label"]) == {"'=a", "b"}


@pytest.mark.parametrize("lost", [0, 3, 30])
def test_a_resumed_table_has_each_sample_once(tap, lost):
    tap.run(DATA, callbacks=SaveMetrics("whole.csv"))
    with pytest.raises(KeyboardInterrupt):
        tap.run(DATA, out="run", callbacks=[SaveMetrics("m.csv"), fail_at(1)])
    os.truncate("m.csv", os.path.getsize("m.csv") - lost)
    for out in ("run", "run", None):
        tap.run(DATA, out=out, callbacks=SaveMetrics("m.csv"))
        assert Path("m.csv").read_bytes() == Path("whole.csv").read_bytes()


def test_a_table_may_lie_in_a_new_store_and_replaces_no_other_file(tap, cnn):
    tap.run(DATA, out="run", callbacks=SaveMetrics("run/m.csv"))
    assert len(read_csv("run/m.csv")) == 11
    Path("mine.csv").write_text("a,b\n")
    with pytest.raises(gt.InputError, match="not a file of metrics"):
        tap.run(DATA, callbacks=SaveMetrics("mine.csv"))
    assert Path("mine.csv").read_text() == "a,b\n"
    with pytest.raises(gt.InputError, match="need the model's output"):
        cnn.tap("stem", outputs=False).run(DATA, callbacks=SaveMetrics("m.csv"))


# Its class is the brightest colour: red is the background.
BRIGHTEST = parse("g (float[N,3,4,4] x) => (float[N,3,4,4] y) { y = Softmax <axis = 1> (x) }")
HALVES = np.repeat([[[200, 0, 0], [0, 100, 0]]], 8, 1).repeat(8, 0)
# Class 1 is red.
PAINTED = np.repeat([[[200, 0, 0], [128, 50, 0]]], 8, 1).repeat(8, 0)


def test_masks_are_painted_over_their_images_at_full_size():
    for name in ("p/a/x.png", "p/a/x.bmp", "p/b/x.png"):
        save_image(name, HALVES)
    tap, before = gt.load(BRIGHTEST).tap("y"), files_in("p")
    tap.run("p", callbacks=SaveMasks("out"))
    assert set(files_in("out")) == {f"{name}.overlay.png" for name in before}
    assert_allclose(np.asarray(Image.open("out/b/x.png.overlay.png")), PAINTED, atol=1)
    with pytest.raises(gt.InputError, match="part of the data set"):
        tap.run("p", callbacks=SaveMasks("p/out"))
    assert files_in("p") == before


def test_a_mask_covers_only_the_crop_that_the_model_saw():
    save_image("p/x.png", np.pad(HALVES[:, 4:12], [(0, 0), (8, 8), (0, 0)], "edge"))
    data = gt.dataset("p", preprocess="imagenet")
    gt.load(BRIGHTEST).tap("y").run(data, callbacks=SaveMasks("out"))
    assert_allclose(np.asarray(Image.open("out/x.png.overlay.png")), PAINTED[:, 4:12], atol=1)


def test_masks_of_arrays_stay_in_their_folder_whatever_the_ids(tap):
    x = np.float32(HALVES[::2, ::4].transpose(2, 0, 1)[None])
    gt.load(BRIGHTEST).tap("y").run(gt.dataset(x, ids=["../up"]), callbacks=SaveMasks("out", 1))
    assert list(files_in(".")) == ["out/..%2Fup.overlay.png"]
    assert (np.asarray(Image.open("out/..%2Fup.overlay.png")) == [255, 0, 0]).all()
    with pytest.raises(gt.InputError, match="not a mask"):
        tap.run(DATA, callbacks=SaveMasks("out"))
