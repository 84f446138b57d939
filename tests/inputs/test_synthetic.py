"""Made-up inputs fit what a model demands, also where its declared shapes say nothing of it."""

import json

import numpy as np
import pytest

import graphtap as gt
from graphtap.inputs.synthetic import run_on_synthetic
from harness.onnx_models import parse, randn


def made_up(inputs, body, sizes=None, **weights):
    model = gt.load(parse(f"g ({inputs}) => (float[] y) {{ {body} }}", weights=weights))
    tap = model.tap()
    return run_on_synthetic(model.source, tap, tap.inputs, sizes or {})[0]


def test_token_ids_stay_in_their_tables_and_masks_are_on():
    inputs = made_up(
        "int64[batch,length] input_ids, int64[batch,length] attention_mask, "
        "int32[batch,length] token_type_ids",
        "a = Gather (words, input_ids) b = Gather (types, token_type_ids) y = Add (a, b)",
        {"length": 200},
        words=randn(7, 4),
        types=randn(2, 4),
    )
    assert set(inputs["input_ids"].flat) == set(range(7))
    assert inputs["attention_mask"].tolist() == [[1] * 200]
    assert not inputs["token_type_ids"].any()


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Conv (x, k)", (1, 5, 224, 224)),
        ("c = Conv (x, k) f = Flatten (c) y = MatMul (f, w)", (1, 5, 13, 13)),
    ],
)
def test_channels_and_sizes_follow_from_the_weights(body, shape):
    inputs = made_up("float[?,?,?,?] x", body, k=randn(2, 5, 3, 3), w=randn(2 * 11 * 11, 1))
    assert inputs["x"].shape == shape


def test_audio_gets_a_sample_rate_a_state_and_a_length_that_runs():
    inputs = made_up(
        "float[?,?] input, float[2,?,8] state, int64 sr",
        "ok = Equal (sr, rate) u = Unsqueeze (input, one) y = Conv (u, window)",
        rate=22050,
        one=[1],
        window=randn(1, 1, 400),
    )
    assert (inputs["sr"], inputs["state"].shape) == (22050, (2, 1, 8))
    assert inputs["input"].shape[1] >= 400


def test_lengths_and_image_sizes_describe_the_data():
    inputs = made_up("int64[b,t] text, int64[b] text_lengths", "y = Cast <to = 1> (text)")
    assert inputs["text_lengths"].tolist() == [inputs["text"].shape[1]]
    inputs = made_up("float[N,3,20,30] x, int64[N,2] orig_target_sizes", "y = Neg (x)")
    assert inputs["orig_target_sizes"].tolist() == [[20, 30]]


def test_strings_sequences_and_inputs_without_a_shape():
    inputs = made_up(
        "string[N] s, seq(float[2]) q, float[] x", "y = Conv (x, k)", k=randn(1, 3, 1, 1)
    )
    assert isinstance(inputs["s"][0], str)
    assert np.shape(inputs["q"]) == (2, 2)
    assert inputs["x"].shape[:2] == (1, 3)


@pytest.mark.parametrize(
    ("kind", "first", "second"), [("string", ["a", "b"], ["x"]), ("int64", [30, 40], [7])]
)
def test_each_column_gets_a_category_that_its_encoder_knows(kind, first, second):
    def encoder(known):
        return f"ai.onnx.ml.OneHotEncoder <zeros = 0, cats_{kind}s = {json.dumps(known)}>"

    text = f"""g ({kind}[5,2] x) => (p, q) {{
        a = Gather <axis = 1> (x, zero) p = {encoder(first)} (a)
        b = ai.onnx.ml.ArrayFeatureExtractor (x, one) q = {encoder(second)} (b) }}"""
    model = gt.load(parse(text, weights={"zero": [0], "one": [1]}, ai_onnx_ml=1))
    x = run_on_synthetic(model.source, model.tap(), ["x"], {})[0]["x"]
    assert set(x[:, 0]) <= set(first)
    assert set(x[:, 1]) == set(second)


@pytest.mark.parametrize(
    ("inputs", "body", "shape"),
    [
        ("float[?,2] x", "t = Transpose (x) u = Unsqueeze (t, zero) y = Conv (u, k)", (16, 2)),
        ("float[?] x", "u = Unsqueeze (x, both) y = Conv (u, long)", (512,)),
        ("float[T,1,2] x", "t = Transpose <perm = [1, 2, 0]> (x) y = Conv (t, k)", (16, 1, 2)),
        ("float[N,T] x", 'y = Pad <mode = "reflect"> (x, pads)', (1, 512)),
        ("float[?,2] x", "y = Reshape (x, whole)", (35, 2)),
        ("float[N,T] x", "y = Reshape (x, frames)", (1, 4099)),
        ("float[N,T] x", "a = Reshape (x, sevens) y = Reshape (a, fives)", (1, 1120)),
        (
            "float[N,1,H,W] x",
            "p = MaxPool <kernel_shape = [64, 64], strides = [64, 64]> (x) "
            "u = Resize (p, , up) y = Add (u, x)",
            (1, 1, 256, 256),
        ),
    ],
)
def test_a_summary_has_the_sizes_that_run(inputs, body, shape):
    weights = {"k": randn(1, 2, 3), "long": randn(1, 1, 400), "zero": [0], "both": [0, 1]}
    weights |= {"whole": [7, 10], "frames": [-1, 4099], "sevens": [-1, 7], "fives": [-1, 5]}
    weights |= {"up": np.float32([1, 1, 64, 64]), "pads": [0, 0, 0, 64]}
    model = gt.load(parse(f"g ({inputs}) => (float[] y) {{ {body} }}", weights=weights))
    assert run_on_synthetic(model.source, model.tap(), ["x"], {})[0]["x"].shape == shape
    assert gt.summary(model).inputs[0].shape == shape


@pytest.mark.parametrize("hidden", [False, True])
def test_sizes_that_need_much_memory_are_not_tried(hidden):
    lookup = (
        "e = Gather (table, ids) x = Reshape (e, shape)" if hidden else "x = Gather (table, ids)"
    )
    text = f"""g (int64[batch,length] ids, int64[3] shape) => (float[] y) {{
        {lookup} k = Transpose <perm = [0, 2, 1]> (x) y = MatMul (x, k) }}"""
    tried = []

    def fail(inputs):
        tried.append(inputs["ids"].shape)
        raise gt.ModelError("no")

    source = gt.load(parse(text, weights={"table": randn(3, 2)})).source
    with pytest.raises(gt.ModelError, match="larger ones were not tried"):
        run_on_synthetic(source, fail, ["ids"], {})
    assert (1, 512) in tried
    assert max(4 * batch * length**2 for batch, length in tried) < 200e6


@pytest.mark.parametrize("name", ["lengths", "valid"])
def test_a_mask_made_from_lengths_hides_no_macs(name):
    text = f"""g (float[1,2,T] x, int64[1] {name}) => (float[] y) {{
        n = ReduceMax <keepdims = 0> ({name}) steps = Range (zero, n, one)
        inside = Less (steps, {name}) mask = Cast <to = 1> (inside) masked = Mul (x, mask)
        y = Conv <pads = [1, 1]> (masked, w) }}"""
    found = gt.summary(
        parse(text, weights={"zero": 0, "one": 1, "w": randn(4, 2, 3)}), dims={"T": 9}
    )
    assert (found.macs, found.macs_exact) == (4 * 2 * 3 * 9, True)
    assert found.outputs[0].shape == (1, 4, 9)


def test_a_usual_size_that_needs_gigabytes_gives_way():
    body = "x = Unsqueeze (audio, two) k = Transpose <perm = [0, 2, 1]> (x) y = MatMul (x, k)"
    assert made_up("float[N,T] audio", body, two=[2])["audio"].shape == (1, 512)
