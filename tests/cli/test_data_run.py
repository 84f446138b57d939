import json
import os

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import graphtap as gt
from graphtap.cli import main
from graphtap.render import progress
from harness.onnx_models import parse, randn, run_plain
from tests.runs.helpers import CNN, column, fail_at, photos, text_model


def extract(model, arguments, status=0):
    words = ["extract", str(model), *arguments.split()]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def rows(model, arguments):
    found = json.loads(extract(model, f"{arguments} --json").stdout)
    return {row["tensor"]: row for row in found["tensors"]}


def check(row, x):
    expected = [x.mean(), x.std(), x.min(), x.max(), np.mean(x == 0)]
    assert_allclose([row[key] for key in ("mean", "std", "min", "max", "zeros")], expected, 1e-5)


def test_a_folder_goes_into_a_store_that_resumes(monkeypatch):
    paths, pixels = photos()
    call = "--data photos -s fc --batch-size 2 -o run --dtype float16 --save-metrics m.csv"
    with monkeypatch.context() as patched:
        patched.setattr(progress.Progress, "on_batch", staticmethod(fail_at(1)))
        stopped = extract(CNN, call, 130).stderr
    assert "6 samples will take about" in stopped
    assert "the same command resumes" in stopped
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    result = extract(CNN, call)
    assert "1 of 3 batches are stored" in result.stderr
    assert "3/3 batches" in result.stderr and "samples/s, 0:00:00 left" in result.stderr
    assert result.stdout.startswith("Stored 4 samples") and "run is complete" in result.stdout
    logits = run_plain(CNN, {"image": pixels})["logits"]
    assert_allclose(gt.open("run").values["logits"], logits, atol=2e-3)
    assert column("id") == paths
    assert "Nothing was left" in extract(CNN, call).stdout
    assert json.loads(extract(CNN, f"{call} --overwrite --json").stdout)["samples"] == 6


@pytest.mark.parametrize("reduce", ["", "--reduce mean", "--reduce stats"])
def test_statistics_and_dead_channels_are_over_the_whole_data_set(reduce):
    model = parse(
        """g (float[N,4,3,3] x) => (float[N,2,3,3] y) {
            r = Relu(x)  t = Transpose <perm = [2, 0, 3, 1]> (r)  y = Conv(r, w) }""",
        weights={"w": randn(2, 4, 1, 1)},
    )
    onnx.save(model, "model.onnx")
    x = randn(7, 4, 3, 3)
    x[:, 1], x[:, 2], x[3, 2, 1, 1] = -1, -1, 5
    np.save("x.npy", x)
    call = f"--data x.npy --batch-size 3 {reduce}"
    found = rows("model.onnx", f"{call} --grad y --grad-parameters *")
    assert [(found[n]["channels"], found[n]["dead_channels"]) for n in "rt"] == [(4, [1])] * 2
    assert found["x"]["dead_channels"] == []
    check(found["w"]["grad"], np.maximum(x, 0).sum((0, 2, 3)))
    if not reduce:
        check(found["t"], np.maximum(x, 0))
        assert found["t"]["shape"] == [7, 3, 3, 4]
    assert " 1/4" in extract("model.onnx", call).stdout


def test_padding_is_left_out_of_the_statistics():
    table = text_model()
    with open("t.txt", "w") as file:
        file.write("a b c\nc\nb a\n")
    check(rows("text.onnx", "--data t.txt --batch-size 2")["y"], table[[1, 2, 3, 3, 2, 1]])


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e6, 1), (0, 1e37), (3, 0)])
def test_statistics_keep_their_digits_whatever_the_size_of_the_numbers(offset, scale):
    onnx.save(parse("g (float[N,K] x) => (float[N,K] y) { y = Neg(x) }"), "model.onnx")
    x = np.float32(offset + scale * np.maximum(randn(3, 50_001), 0))
    np.save("x.npy", x)
    check(rows("model.onnx", "--data x.npy --batch-size 2")["y"], -x.astype(float))


def test_max_memory_splits_a_batch_into_passes_with_the_same_numbers():
    _, pixels = photos()
    assert "passes" in extract(CNN, "--dim batch=6 --max-memory 250kB").stdout
    extract(CNN, "--data photos -o run --max-memory 250kB")
    logits = run_plain(CNN, {"image": pixels})["logits"]
    assert_allclose(gt.open("run").values["logits"], logits, atol=1e-5)
    assert "Nothing was left" in extract(CNN, "--data photos -o run").stdout


@pytest.mark.parametrize("source", ["--input", "--data"])
def test_the_huge_gradient_of_an_attention_mask_is_no_warning(source):
    model = parse(
        """g (float[N,3,4] x, float[N,1,3] keep) => (float[N,3,4] y) {
            barred = Sub(one, keep)  penalty = Mul(barred, lowest)
            keys = Transpose <perm = [0, 2, 1]> (x)  scores = MatMul(x, keys)
            both = Add(scores, penalty)  weights = Softmax(both)  y = MatMul(weights, x) }""",
        weights={"one": np.float32(1), "lowest": np.float32(-1e30)},
    )
    onnx.save(model, "model.onnx")
    np.savez("in.npz", x=randn(2, 3, 4), keep=np.ones((2, 1, 3), np.float32))
    found = rows("model.onnx", f"{source} in.npz --grad y")
    assert found["barred"]["grad"]["max"] > 1e20
    assert not any(row["grad"]["trouble"] for row in found.values())


def test_skipped_samples_are_reported():
    paths, _ = photos()
    os.truncate(paths[2], 0)
    assert paths[2] in extract(CNN, "--data photos", 2).stderr
    assert "Skipped 1 unreadable sample" in extract(CNN, "--data photos --skip-bad").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--workers 2", "--workers is for a data set"),
        ("--data photos -o a.npz", "Try `-o a/`"),
        ("--data photos -i photos/cat/00.png", "not both"),
        ("--data photos --workers 2 --scheduler x", "not both"),
        ("--data photos --labels 1,2", "6 samples, and 2 labels"),
    ],
)
def test_options_that_do_not_go_together(arguments, message):
    photos()
    assert message in extract(CNN, arguments, 2).stderr
    assert os.listdir() == ["photos"]


@pytest.mark.parametrize("state_shape", [(2, 1, 3), (2, 3)])
def test_inputs_beside_the_data_are_the_same_for_every_sample(state_shape):
    text = """g (float[N,3] x, float[2,N,3] state, float gain) => (float[N,3] y)
        <int64[1] first = {0}> {
        kept = ReduceSum<keepdims=0>(state, first)
        both = Add(x, kept)
        y = Mul(both, gain)
    }"""
    onnx.save(parse(text), "model.onnx")
    x, state = randn(5, 3), randn(*state_shape, seed=1)
    np.save("x.npy", x)
    np.savez("state.npz", state=state)
    call = "--data x.npy -i state=state.npz -s y --batch-size 2 -o run -i gain="
    extract("model.onnx", f"{call}3")
    assert_allclose(gt.open("run").values["y"], 3 * (x + state.sum(0)), 1e-6)
    assert "--overwrite" in extract("model.onnx", f"{call}4", 2).stderr
    assert "not both" in extract("model.onnx", f"{call}3 -i x=x.npy", 2).stderr
