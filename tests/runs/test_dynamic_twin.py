"""A model with a fixed batch gives what its dynamic twin gives, and both give what NumPy does."""

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import graphtap as gt
from graphtap.cli import main
from harness.onnx_models import parse, randn
from tests.runs.helpers import batches, log_softmax

X, W, TABLE, TOKEN = randn(5, 5, 5), randn(5, 5, seed=1), randn(1, 5, 5, seed=2), randn(1, 1, 5)
SIZES = pytest.mark.parametrize("size", ["N", 1, 2, 5])


def dense(size):
    """Every axis has length 5, so that no size can tell which holds the samples."""
    return gt.load(
        parse(
            f"""g (float[{size},5,5] x) => (float[{size},5,5] y, float[5,{size},5] by_time) {{
                positions = Neg(table)
                moved = Add(x, positions)
                h = MatMul(moved, w)
                y = Tanh(h)
                by_time = Transpose <perm = [1, 0, 2]> (h) }}""",
            weights={"w": W, "table": TABLE},
        )
    )


H = (X - TABLE) @ W


def one_batch(tap, labels=None):
    (batch,) = batches(tap, gt.dataset(X, labels=labels, batch_size=len(X)))
    return batch


@SIZES
@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("0, 2", np.s_[0, 2]),
        ("4", np.s_[4]),
        ("-1, :, 1", np.s_[-1, :, 1]),
        ("1:4", np.s_[1:4]),
        ("::-2, ..., 3", np.s_[::-2, ..., 3]),
        ("[0, 3, 3], 1", np.s_[[0, 3, 3], 1]),
        ("..., 2, 1, 0", np.s_[..., 2, 1, 0]),
    ],
)
@pytest.mark.parametrize("name", ["h", "by_time"])
def test_an_index_counts_over_all_samples(size, text, index, name):
    seed = np.zeros_like(H)
    np.add.at(seed, index, 1)
    seed = seed if name == "h" else seed.transpose(1, 0, 2)
    tap = dense(size).tap(["x", "positions"], grad=f"{name}[{text}]", grad_parameters="w")
    grads = one_batch(tap).grads
    assert_allclose(grads["x"], seed @ W.T, atol=1e-5)
    assert_allclose(grads["positions"], (seed @ W.T).sum(0, keepdims=True), atol=1e-5)
    assert_allclose(grads["w"], np.einsum("ntc,ntd->cd", X - TABLE, seed), atol=1e-4)


def test_an_index_past_the_samples_is_an_error():
    with pytest.raises(gt.GradientError, match=r"index 5 is out of range .* size 5"):
        dense(1).tap("x", grad="y[5]")(X)


def test_a_saved_tap_takes_no_input_for_its_index():
    dense(2).tap("h", grad="h[1]").save("tap.onnx")
    (grad,) = onnxruntime.InferenceSession("tap.onnx").run(["grad:h"], {"x": X[:2]})
    assert grad.mean((1, 2)).tolist() == [0, 1]


NEW = randn(5, 5, 5, seed=3)


@SIZES
@pytest.mark.parametrize(
    ("patch", "expected"),
    [
        ({"w": W.T}, (X - TABLE) @ W.T),
        ({"table": NEW[:1]}, (X - NEW[:1]) @ W),
        ({"positions": NEW[:1]}, (X + NEW[:1]) @ W),
        ({"x": NEW}, (NEW - TABLE) @ W),
        ({"h": NEW}, NEW),
        ({"h": NEW[0]}, np.broadcast_to(NEW[0], X.shape)),
        ({"h": NEW[:1]}, np.broadcast_to(NEW[:1], X.shape)),
        ({"h": NEW[:, :1]}, np.broadcast_to(NEW[:, :1], X.shape)),
        ({"moved": NEW, "w": W.T}, NEW @ W.T),
    ],
)
def test_patches(size, patch, expected):
    assert_allclose(
        one_batch(dense(size).tap([], patch=patch)).outputs["y"], np.tanh(expected), atol=1e-5
    )


@SIZES
def test_a_patch_and_a_cotangent_of_a_time_major_tensor(size):
    tap = dense(size).tap(["x", "by_time"], grad={"by_time": NEW})
    assert_allclose(one_batch(tap).grads["x"], NEW.transpose(1, 0, 2) @ W.T, atol=1e-5)
    tap = dense(size).tap([], patch={"by_time": NEW})
    assert_allclose(one_batch(tap).outputs["by_time"], NEW)


@pytest.mark.parametrize("size", ["N", 1])
def test_a_patch_alone_gives_the_number_of_samples(size):
    assert_allclose(dense(size).tap([], patch={"h": NEW})().outputs["y"], np.tanh(NEW), atol=1e-5)


@pytest.mark.parametrize("size", ["N", 1, 2])
@pytest.mark.parametrize("name", ["h", "x", "moved"])
def test_a_patch_of_another_batch_size_is_an_error_and_completes_no_store(size, name):
    tap = dense(size).tap("y", patch={name: NEW[:2]})
    with pytest.raises(gt.InputError, match=rf"patch of '{name}' has shape \[2, 5, 5\]"):
        tap.run(gt.dataset(X[:4], batch_size=4), out="run")


@pytest.mark.parametrize("size", ["N", 1])
def test_two_patches_must_agree_on_the_number_of_samples(size):
    with pytest.raises(gt.InputError, match="patch of"):
        dense(size).tap([], patch={"y": NEW, "by_time": NEW[:, :3]})()


def test_a_tap_keeps_copies_of_its_arrays():
    patch, cotangent, channels = NEW.copy(), NEW.copy(), [0]
    given = {"moved": patch, "y": gt.ZeroChannels(channels)}
    tap = dense("N").tap("h", patch=given, grad={"h": cotangent})
    patch[:], cotangent[:], channels[0] = 0, 0, 1
    given.clear()
    result = tap(X)
    assert_allclose(result.outputs["y"], np.tanh(NEW @ W) * [0, 1, 1, 1, 1], atol=1e-5)
    assert_allclose(result.grads["h"], NEW)


CLASSES = np.random.default_rng(0).integers(0, 5, (5, 5))
SHARES = np.exp(log_softmax(NEW))


@SIZES
@pytest.mark.parametrize("batch_size", [5, 3])
@pytest.mark.parametrize(
    ("loss", "labels", "expected"),
    [
        (gt.CrossEntropy, CLASSES, -(np.eye(5)[CLASSES] * log_softmax(H)).sum((1, 2))),
        (gt.CrossEntropy, SHARES, -(SHARES * log_softmax(H)).sum((1, 2))),
        (gt.MeanSquaredError, NEW, np.square(H - NEW).mean((1, 2))),
    ],
    ids=["classes", "probabilities", "targets"],
)
def test_labels_of_a_time_major_output_follow_their_samples(
    size, batch_size, loss, labels, expected
):
    tap = dense(size).tap("x", grad=loss("by_time"))
    run = tap.run(gt.dataset(X, labels=labels, batch_size=batch_size), out="run")
    assert_allclose(run.loss, expected, rtol=1e-4)
    assert_allclose(run.labels[:], labels)


@pytest.mark.parametrize("size", ["N", 1])
def test_the_labels_of_one_call_are_laid_out_like_the_tensor(size):
    loss = dense(size).tap([], grad=gt.CrossEntropy("by_time"))(X, labels=CLASSES.T).loss
    assert_allclose(loss, -(np.eye(5)[CLASSES] * log_softmax(H)).sum((1, 2)), rtol=1e-4)


@pytest.mark.parametrize("size", [1, 2])
def test_a_class_token_is_one_weight_and_its_copies_are_by_sample(size):
    model = parse(
        f"""g (float[{size},5,5] x) => (float[{size},6,5] y) {{
            copies = Expand(token, shape)  y = Concat <axis = 1> (copies, x) }}""",
        weights={"token": TOKEN, "shape": np.array([size, 1, 5])},
    )
    batch = one_batch(gt.load(model).tap(["copies", "token"], grad="y"))
    assert_allclose(batch.values["copies"], np.repeat(TOKEN, 5, 0))
    assert_allclose(batch.values["token"], TOKEN)
    assert_allclose(batch.grads["token"], np.full((1, 1, 5), 5))


def test_finetune_and_report_lay_labels_over_a_time_major_output():
    model = parse(
        """g (float[batch,5,5] x) => (float[5,batch,5] y) {
            t = Transpose <perm = [1, 0, 2]> (x)  y = MatMul(t, w) }""",
        weights={"w": W},
    )
    x = randn(40, 5, 5)
    labels, losses = (x @ W).argmax(-1), []
    expected = -np.take_along_axis(log_softmax(x @ W), labels[..., None], -1).mean((1, 2))

    def record(batch):
        if batch.phase == "train":
            losses.append((batch.loss, expected[batch.ids]))

    data = gt.dataset(x, labels=labels, batch_size=5)
    gt.finetune(model, data, train="w", epochs=1, lr=1e-9, callbacks=[record])
    assert_allclose(*map(np.concatenate, zip(*losses, strict=True)), rtol=1e-4)
    onnx.save(model, "m.onnx")
    np.savez("data.npz", x=x, labels=labels)
    command = "report m.onnx --data data.npz --loss cross-entropy --batch-size 3 -o report.html"
    assert CliRunner().invoke(main, command).exit_code == 0
