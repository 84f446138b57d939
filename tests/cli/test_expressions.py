"""Expressions as text on the command line, against NumPy on the model's own weights."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from onnx import numpy_helper

import graphtap as gt
from graphtap.cli import main
from harness.onnx_models import parse, randn

X, W = randn(6, 4, 5), randn(4, 3)
H = np.maximum(X, 0)
LOGITS = H.mean(2) @ W
MARGIN = "logits[:, 0] - logits[:, 2]"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto = parse(
        """g (float[N,4,5] x) => (float[N,3] logits) {
            [act] h = Relu(x)
            [pool] pooled = GlobalAveragePool(h)
            [flat] flat = Flatten(pooled)
            [fc] logits = MatMul(flat, w)
        }"""
    )
    proto.graph.initializer.append(numpy_helper.from_array(W, "w"))
    proto.graph.node[1].output[0] = proto.graph.node[2].input[0] = "/pool/Pool_output_0"
    onnx.save(proto, "model.onnx")
    np.save("x.npy", X)


def run(*arguments, status=0, command="extract"):
    result = CliRunner().invoke(main, [command, "model.onnx", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def rows(*arguments):
    return {row["tensor"]: row for row in json.loads(run(*arguments, "--json"))["tensors"]}


def saved(*arguments, file="out.npz"):
    run("-i", "x.npy", *arguments, "-o", file)
    return gt.open(file)


def close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("file", ["out.npz", "out.safetensors"])
def test_computed_results_are_saved_alone_or_beside_a_selection(file):
    compute = ["--compute", f"margin={MARGIN}", "--compute", "p = `/pool/Pool_output_0` * 2"]
    values = saved(*compute, file=file).values
    assert list(values) == ["margin", "p"]
    close(values["margin"], LOGITS[:, 0] - LOGITS[:, 2])
    close(values["p"], H.mean(2, keepdims=True) * 2)
    assert list(saved(*compute, "-s", "h", file=file).values) == ["h", "margin", "p"]


def test_a_result_can_be_read_by_later_results_and_by_the_objective():
    result = saved(
        *("--compute", f"m={MARGIN}", "--compute", "square=m * m", "--grad", "square / 2"),
        *("-s", "flat"),
    )
    margin = LOGITS[:, 0] - LOGITS[:, 2]
    close(result.values["square"], margin**2)
    close(result.grads["flat"], np.outer(margin, W[:, 0] - W[:, 2]))


def test_a_result_with_a_tensors_name_is_described_as_the_expression():
    row = rows("-i", "x.npy", "--compute", "h=h - 1")["h"]
    assert row["operator"] == "expression"
    close(row["mean"], H.mean() - 1)


def test_small_results_show_their_value():
    compute = ["-i", "x.npy", "--compute", "top=h.max()", "--compute", "best=logits.argmax(1)"]
    found, printed = rows(*compute, "--compute", "bad=log(h).min()"), run(*compute)
    assert found["top"]["value"] == H.max() and found["bad"]["value"] is None
    assert found["best"]["value"] == LOGITS.argmax(1).tolist()
    assert f"top = {H.max():.6g}\nbest = {LOGITS.argmax(1).tolist()}\n" in printed


def test_the_checks_cover_computed_results():
    assert "is 'bad' (expression): it holds NaN" in run("-i", "x.npy", "--compute", "bad=sqrt(x)")


@pytest.mark.parametrize(
    ("patch", "expected"),
    [
        ("h=h*2", H * 2),
        ("h = where(h > 1, 1, h)", np.minimum(H, 1)),
        ("h=x", X),
        ("h=-1.5", np.full_like(H, -1.5)),
        ("h=zero:0,2", H * np.array([0, 1, 0, 1])[:, None]),
        ("h=x.npy", X),
    ],
)
def test_a_patch_is_an_expression_unless_it_is_a_file_a_number_or_channels(patch, expected):
    close(saved("--patch", patch).values["logits"], expected.mean(2) @ W)


def test_a_file_comes_before_the_expression_of_the_same_text():
    with open("x", "wb") as file:
        np.save(file, H + 1)
    close(saved("--patch", "h=x").values["h"], H + 1)


def test_a_placeholder_takes_its_array_from_an_input_argument():
    np.save("v.npy", v := randn(4, 1))
    steer = ["--patch", "h=h + placeholder('steer', (4, 1))", "-s", "logits"]
    close(saved(*steer, "-i", "steer=v.npy").values["logits"], (H + v).mean(2) @ W)
    run(*steer, "-i", "steer=v.npy", "--data", "x.npy", "--batch-size", "4", "-o", "store")
    close(gt.open("store").values["logits"][:], (H + v).mean(2) @ W)
    assert "-i steer=FILE" in run(*steer, status=2)


def test_per_sample_gradients_of_a_weight():
    asked = ["-s", "logits", "--grad", MARGIN, "--grad-parameters", "w", "--per-sample"]
    expected = H.mean(2)[:, :, None] * np.array([1, 0, -1])
    close(saved(*asked).grads["w"], expected)
    for given in (["-i", "x.npy"], ["--data", "x.npy", "--batch-size", "4"]):
        close(rows(*given, *asked)["w"]["grad"]["std"], expected.std())


def test_reductions_differ_by_pattern():
    reduce = ["--reduce", "max", "--reduce", "x=mean", "--reduce", "twice=none"]
    values = saved("-s", "x", "-s", "h", "--compute", "twice=2 * h", *reduce).values
    close(values["x"], X.mean(2))
    close(values["h"], H.max(2))
    close(values["twice"], 2 * H)


def test_statistics_over_a_data_set_equal_those_of_one_run():
    asked = ["--compute", f"m={MARGIN}", "--compute", "a=h", "-s", "x", "--reduce", "x=max"]
    asked += ["--grad", "m ** 2"]
    whole, batched = (
        rows("-i", "x.npy", *asked),
        rows("--data", "x.npy", "--batch-size", "4", *asked),
    )
    close(whole["m"]["std"], (LOGITS[:, 0] - LOGITS[:, 2]).std())
    for name in ("x", "m", "a"):
        assert batched[name]["shape"] == whole[name]["shape"]
        close(batched[name]["mean"], whole[name]["mean"])
        close(batched[name]["grad"]["std"], whole[name]["grad"]["std"])


def test_a_result_without_samples_is_said_to_depend_on_the_batch():
    assert "depend on the batch size" in run("--data", "x.npy", "--compute", "total=h.sum()")


def test_shards_fill_one_store_and_another_formula_cannot_resume_it():
    store = ["--data", "x.npy", "--batch-size", "2", "-o", "store"]
    for shard in ("1/2", "2/2"):
        run(*store, "--compute", f"m={MARGIN}", "--shard", shard)
    close(gt.open("store").values["m"][:], LOGITS[:, 0] - LOGITS[:, 2])
    assert "--overwrite" in run(*store, "--compute", "m=logits[:, 0] - logits[:, 1]", status=2)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("h + hh * 2", "hh"),
        ("`/pool/Pool_output_0` + flatt", "flatt"),
        ("2 * (h + logits)", "h + logits"),
        ("`/pool/Pool_output_0` + * h", "*"),
        ("1 + `é` + h", "`é`"),
        ("h + sofmax(h)", "sofmax(h)"),
    ],
)
def test_an_error_points_at_its_place(text, fault):
    *_, line, carets = run("--compute", f"y={text}", status=2).splitlines()
    assert line.strip() == text
    assert (carets.index("^"), carets.count("^")) == (line.rindex(fault), len(fault))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--compute", "h.sum(axis=1)"], "name the result"),
        (["--compute", "h >= 0"], "name the result"),
        (["--compute", "a="], "NAME=EXPRESSION"),
        (["--compute", "a=h", "--compute", "a=x"], "twice"),
        (["--compute", "a=__import__('os').mkdir('made')"], "no function"),
        (["--patch", "h=missing.npy"], "missing.npy"),
        (["--patch", "h=folder/missing"], "no file or number"),
        (["--reduce", "h=median"], "--compute"),
        (["-s", MARGIN], f"--compute 'NAME={MARGIN}'"),
        (["--per-sample"], "--grad-parameters"),
    ],
)
def test_bad_arguments_name_the_next_step(arguments, message):
    assert message in run(*arguments, status=2)


@pytest.mark.parametrize("as_text", [True, False])
def test_explain_takes_an_expression_as_its_target(as_text):
    model = gt.load("model.onnx")
    target = MARGIN if as_text else model["logits"][:, 0] - model["logits"][:, 2]
    slope = (X > 0) * (W[:, 0] - W[:, 2])[:, None] / 5
    found = gt.explain(model, X, target=target, method="gradient")
    close(found.score, LOGITS[:, 0] - LOGITS[:, 2])
    close(found.attribution, slope)
    close(gt.explain(model, X, target=target, steps=4).attribution, slope * X)
    assert MARGIN in run("-i", "x.npy", "--target", MARGIN, "--layer", "h", command="explain")


def test_grad_cam_of_an_expression_looks_before_the_scores():
    segmenter = parse(
        """g (float[N,3,8,8] x, float[2,3,1,1] w) => (float[N,2,8,8] y) {
            h = Relu(x)
            y = Conv(h, w)
        }"""
    )
    inputs = {"x": randn(1, 3, 8, 8), "w": randn(2, 3, 1, 1)}
    assert gt.explain(segmenter, inputs, target="y[:, 0] - y[:, 1]", method="gradcam").layer == "h"


def test_an_explained_sum_is_not_taken_for_the_top_class():
    close(gt.explain("model.onnx", X, target="logits.sum(axis=1)", steps=2).score, LOGITS.sum(1))
    with pytest.raises(gt.InputError, match="no axis of samples"):
        gt.explain("model.onnx", X, target="logits.sum()")
    with pytest.raises(gt.GraphtapError, match=r"\^\^\^"):
        gt.explain("model.onnx", X, target="logits[:, 0] - logit[:, 1]")


def test_diff_compares_mixed_reductions_only_with_their_like():
    asked = ["-s", "x", "-s", "h", "--compute", f"m={MARGIN}", "--reduce", "h=max"]
    a, b = saved(*asked, file="a.npz"), saved(*asked, file="b.npz")
    found = gt.diff(a, b)
    assert found.match and any("same `reduce`" in note for note in found.notes)
    with pytest.raises(gt.InputError, match="cannot be repeated"):
        gt.diff(a, "model.onnx", X)
    with pytest.raises(gt.InputError, match="not reduced"):
        gt.diff(a, saved())


def test_diff_leaves_a_computed_result_unpaired():
    result = saved("-s", "*", "--compute", "other=exp(h)", "--compute", "total=h.sum()")
    found = gt.diff(result, "model.onnx", X)
    assert found.match and "other" in found.unpaired_a


def test_diff_refuses_a_store():
    run("--data", "x.npy", "-o", "store")
    for side in ("store", gt.open("store")):
        with pytest.raises(gt.InputError, match="store of a data set"):
            gt.diff(side, "model.onnx")
