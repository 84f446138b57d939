"""`extract`, on one input and on a data set, and `report` give NumPy's statistics."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import graphtap as gt
from graphtap.analysis.report.contents import ReportContents
from graphtap.analysis.statistics import tensors
from graphtap.cli import main
from harness.onnx_models import parse, randn

TABLE, W = randn(9, 4), randn(4, 4, seed=1)
IDS = np.random.default_rng(0).integers(1, 9, (5, 6))
LENGTHS = {"no padding": [6] * 5, "equal padding": [4] * 5, "ragged": [6, 2, 4, 1, 3]}
FIGURES = ("mean", "std", "min", "max", "zeros")


def model(batch, table=TABLE):
    """`t` is time-major, and `s` has two token axes."""
    text = f"""g (int64[{batch},seq] input_ids, int64[{batch},seq] attention_mask) => (y) {{
        e = Gather(table, input_ids) m = MatMul(e, w) h = Relu(m)
        t = Transpose<perm=[1,0,2]>(h) k = Transpose<perm=[0,2,1]>(h) s = MatMul(h, k)
        f = Cast<to=1>(attention_mask) u = Unsqueeze(f, two) p = Mul(h, h) y = Mul(p, u) }}"""
    return parse(text, weights={"table": table, "w": W, "two": np.array([2])})


def feeds(lengths):
    mask = np.arange(6) < np.array(lengths)[:, None]
    return {"input_ids": IDS * mask, "attention_mask": mask.astype(np.int64)}


def by_numpy(lengths):
    texts = [np.maximum(TABLE[ids[:n]] @ W, 0) for ids, n in zip(IDS, lengths, strict=True)]
    h = np.concatenate(texts).astype(np.float64)
    scores = np.concatenate([(text @ text.T).ravel() for text in texts])
    arrays = {"h": h, "t": h, "s": scores, "grad h": 2 * h}
    return {k: [x.mean(), x.std(), x.min(), x.max(), (x == 0).mean()] for k, x in arrays.items()}


def by_one_input(path, inputs):
    tap = gt.load(path).tap(["h", "t", "s"], grad="y")
    rows = tensors.rows(tap, tap.runner.run(inputs, any_batch=True), inputs)
    found = {row.tensor: vars(row.value) for row in rows}
    return found | {"grad h": vars(next(row.grad for row in rows if row.tensor == "h"))}


def by_data_set(path, inputs):
    np.savez("data.npz", **inputs)
    arguments = f"extract {path} --data data.npz --batch-size 2 --grad y --json"
    result = CliRunner().invoke(main, arguments.split(), catch_exceptions=False)
    found = {row["tensor"]: row for row in json.loads(result.stdout)["tensors"]}
    return found | {"grad h": found["h"]["grad"]}


def by_report(path, inputs):
    contents = ReportContents(gt.load(path), "y")
    for rows in (slice(3), slice(3, None)):
        contents.run({name: array[rows] for name, array in inputs.items()})
    found = {name: vars(contents.tensors[name].statistics.values.finite) for name in "hts"}
    return found | {"grad h": vars(contents.tensors["h"].statistics.grads.finite)}


@pytest.mark.parametrize("way", [by_one_input, by_data_set, by_report])
@pytest.mark.parametrize("padding", LENGTHS)
@pytest.mark.parametrize("batch", ["batch", 2])
def test_statistics_are_numpys_over_the_real_tokens(batch, padding, way):
    onnx.save(model(batch), "model.onnx")
    found = way("model.onnx", feeds(LENGTHS[padding]))
    for name, expected in by_numpy(LENGTHS[padding]).items():
        assert_allclose([found[name][key] for key in FIGURES], expected, rtol=1e-5, err_msg=name)


def test_nan_at_padding_is_still_reported():
    table = TABLE.copy()
    table[0] = np.nan
    loaded, inputs = gt.load(model("batch", table)), feeds(LENGTHS["ragged"])
    contents = ReportContents(loaded)
    contents.run(inputs)
    assert list(contents.alerts({})[0].found.items())[:2] == [
        ("Gather_0.table", "4 values are NaN"),
        ("e", "56 values are NaN at padding"),
    ]
    tap = loaded.tap()
    assert tensors.first_fault(tensors.rows(tap, tap(inputs), inputs)).tensor == "e"


@pytest.mark.parametrize(("scale", "first"), [(1, "masked"), (1e3, "y")])
def test_a_masks_infinity_does_not_hide_an_overflow(scale, first):
    body = """t = Transpose <perm = [0,2,1]> (x)  s = MatMul(x, t)  masked = Where(keep, s, lowest)
        p = Softmax(masked)  c = MatMul(p, x)  y = Exp(c)"""
    weights = {"keep": np.tri(3, dtype=bool), "lowest": np.float32(-np.inf)}
    tap = gt.load(parse(f"g (float[N,3,4] x) => (float[] y) {{ {body} }}", 17, weights)).tap()
    rows = tensors.rows(tap, tap(randn(2, 3, 4) * scale))
    (warning,) = tensors.warnings(rows)
    assert f"{first!r}" in warning and ("which is usual" in warning) == (first == "masked")
