"""Taps that run in stages, with their tensors pooled or summarised by NumPy in between."""

import json
import weakref

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import graphtap as gt
from graphtap.cli import main
from graphtap.engines.onnxruntime import choice, staged
from graphtap.engines.onnxruntime.session import Session
from harness.onnx_models import parse, randn
from tests.graph.rewrites.test_reduce import FORMULAS

LAYERS = 6
LAYER = """
    q{i} = MatMul(h{i}, w)  t{i} = Transpose <perm = [0,2,1]> (q{i})  s{i} = MatMul(q{i}, t{i})
    a{i} = Add(s{i}, bias)  p{i} = Softmax(a{i})  c{i} = MatMul(p{i}, q{i})
    r{i} = Relu(c{i})  h{j} = Add(r{i}, h{i})
"""
REAL = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [1, 1, 1, 1, 1]])
FEEDS = {"h0": randn(4, 5, 8) / 2, "mask": REAL}
HIDDEN = [f"{name}{i}" for i in range(LAYERS) for name in "qcr"]
# Of the 48 large tensors, those of the stage that runs and of two that wait to be reduced.
MOST_ALIVE = 3 * 8


def transformer():
    layers = "".join(LAYER.format(i=i, j=i + 1) for i in range(LAYERS))
    return parse(
        f"""g (float[N,T,8] h0, int64[N,T] mask) => (float[N,T,8] h{LAYERS}) {{
            f = Cast <to = 1> (mask)  i = Sub(one, f)  k = Mul(i, low)  bias = Unsqueeze(k, second)
            w = Transpose(stored)  {layers}
        }}""",
        17,
        {"stored": randn(8, 8) / 4, "one": np.float32(1), "low": np.float32(-1e4), "second": [1]},
    )


@pytest.fixture(autouse=True)
def short_stages(monkeypatch):
    monkeypatch.setattr(choice, "_LEAST_SHARE", 0)
    monkeypatch.setattr(staged, "_LEAST_STAGE_BYTES", 1)
    monkeypatch.setattr(staged, "_LARGE_STAGE_BYTES", 0)
    monkeypatch.setattr("graphtap.engines.onnxruntime.output_buffers._LEAST_BYTES", 1)


@pytest.fixture
def runs(monkeypatch):
    """For each run of a session, how many large arrays of earlier runs were still alive."""
    counts, made, run = [], [], Session.run_into

    def counting(session, *arguments):
        counts.append(sum(array() is not None for array in made))
        results = run(session, *arguments)
        made.extend(weakref.ref(x) for x in results.values() if x.ndim == 3)
        return results

    monkeypatch.setattr(Session, "run_into", counting)
    return counts


def expected(how, whole):
    rows = [x[real > 0].T.astype(np.float64) for x, real in zip(whole, REAL, strict=True)]
    return np.stack([FORMULAS[how](row) for row in rows])


@pytest.mark.parametrize("how", ["max", "norm", "stats"])
def test_values_and_gradients_are_pooled_over_the_real_tokens(how, runs):
    model, objective = gt.load(transformer()), f"h{LAYERS}[:, :, 0]"
    tap = model.tap(grad=objective, reduce=how)
    found = tap(FEEDS)
    assert len(runs) > 5 and "_whole" not in vars(tap.runner.program)
    whole = model.tap(HIDDEN, grad=objective)(FEEDS)
    for name in HIDDEN:
        assert_allclose(found.values[name], expected(how, whole.values[name]), 1e-5, 1e-6)
        assert_allclose(found.grads[name], expected(how, whole.grads[name]), 1e-4, 1e-5)
    assert_allclose(found.outputs[f"h{LAYERS}"], whole.outputs[f"h{LAYERS}"], 1e-5)


@pytest.mark.parametrize("at_padding", [0.5, np.inf, np.nan])
def test_a_masked_mean_of_most_tensors_is_a_product_and_ignores_the_padding(at_padding):
    body = """f = Cast <to = 9> (mask)  u = Unsqueeze(f, last)  h = MatMul(x, w)  r = Exp(h)
        kept = Where(u, r, zero)  y = ReduceSum <keepdims = 0> (kept, second)"""
    weights = {"w": randn(8, 8) / 4, "last": [2], "second": [1], "zero": np.float32(0)}
    model = gt.load(
        parse(f"g (float[N,T,8] x, int64[N,T] mask) => (float[] y) {{ {body} }}", 17, weights)
    )
    x = np.where(REAL[..., None], FEEDS["h0"], np.float32(at_padding))
    x[3, 0, 0] = np.inf
    feeds, tap = {"x": x, "mask": REAL}, model.tap(["x", "h"], grad="y", reduce="mean")
    found, whole = tap(feeds), model.tap(["x", "h"], grad="y")(feeds)
    with np.errstate(invalid="ignore"):
        for name in ("x", "h"):
            assert_allclose(found.values[name], expected("mean", whole.values[name]), 1e-5, 1e-6)
            assert_allclose(found.grads[name], expected("mean", whole.grads[name]), 1e-5, 1e-6)
    tap.save("tap.onnx")
    assert any(name.endswith("/If") for name in tap.placement)
    assert "If" not in {node.op_type for node in onnx.load("tap.onnx").graph.node}


def test_a_stage_frees_its_tensors(runs):
    gt.load(transformer()).tap(reduce="stats")(FEEDS)
    assert len(runs) > 5 and max(runs) < MOST_ALIVE


def test_the_saved_graph_and_the_device_pool_in_the_graph():
    tap = gt.load(transformer()).tap(HIDDEN, reduce="stats")
    found, kept = tap(FEEDS), tap(FEEDS, keep_on_device=True)
    tap.save("tap.onnx")
    saved = onnxruntime.InferenceSession("tap.onnx").run([f"stats:{n}" for n in HIDDEN], FEEDS)
    for name, array in zip(HIDDEN, saved, strict=True):
        assert_allclose(found.values[name], array, 1e-5, 1e-6)
        assert_array_equal(np.asarray(kept.values[name]), array)


def test_random_numbers_are_drawn_once():
    chain = " ".join(f"y{i + 1} = Neg(y{i})" for i in range(8))
    body = (
        f"noise = RandomUniform <shape = [2,3,4]> () y0 = Add(x, noise) {chain} z = Sub(y8, noise)"
    )
    model = gt.load(parse(f"g (float[2,3,4] x) => (float[2,3,4] z) {{ {body} }}"))
    x = randn(2, 3, 4)
    assert_allclose(model.tap(reduce="stats")(x).outputs["z"], x, atol=1e-6)


def test_each_random_node_draws_its_own_numbers():
    body = " ".join(f"n{i} = RandomNormalLike(y{i}) y{i + 1} = Add(y{i}, n{i})" for i in range(6))
    model = gt.load(parse(f"g (float[N,3,4] y0) => (float[] y6) {{ {body} }}"))
    found = model.tap(reduce="stats")(randn(2, 3, 4)).values
    assert len({found[f"n{i}"].tobytes() for i in range(6)}) == 6


def test_a_weight_can_be_selected_or_be_an_output():
    w, x = randn(2, 3, 4), randn(2, 3, 4) - 1
    body = "a = Add(x, w) b = Neg(a) y = Relu(b)"
    model = gt.load(
        parse(f"g (float[2,3,4] x) => (float[] y, float[] w) {{ {body} }}", 17, {"w": w})
    )
    tap = model.tap(["*", "w"], reduce="stats")
    found = tap(x)
    assert isinstance(tap.runner.program, staged.StagedProgram)
    assert_array_equal(found.outputs["w"], w)
    assert_allclose(found.values["w"], FORMULAS["stats"](w.swapaxes(1, 2)), 1e-5, 1e-6)


def test_a_stage_can_give_a_sequence():
    body = "a = Relu(x) b = Neg(a) s = SplitToSequence(b) y = ConcatFromSequence <axis = 0> (s)"
    model, x = gt.load(parse(f"g (float[N,3,4] x) => (float[] y) {{ {body} }}", 17)), randn(2, 3, 4)
    parts = model.tap(reduce="stats")(x).values["s"]
    assert_array_equal(np.concatenate(parts), -np.maximum(x, 0))


def test_a_result_does_not_change_with_the_callers_array():
    feeds = {**FEEDS, "mask": REAL.copy()}
    found = gt.load(transformer()).tap(reduce={"*": "stats", "mask": None})(feeds)
    feeds["mask"][:] = 0
    assert_array_equal(found.values["mask"], REAL)


def test_an_input_may_be_an_array_that_stayed_on_the_device():
    model = gt.load(transformer())
    kept = model.tap("h1")(FEEDS, keep_on_device=True).values["h1"]
    found = model.tap(reduce="stats")({**FEEDS, "h0": kept})
    assert_allclose(found.values["h0"], expected("stats", np.asarray(kept)), 1e-5, 1e-6)


def test_a_tap_works_in_a_thread_that_outlives_the_main_one(monkeypatch):
    tap = gt.load(transformer()).tap(HIDDEN, reduce="stats")
    before = tap(FEEDS).values["r5"]
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert_array_equal(tap(FEEDS).values["r5"], before)


def test_the_stages_share_a_limit_on_threads(monkeypatch):
    monkeypatch.setattr(staged, "_MOST_THREADS", 60)
    model, before = gt.load(transformer()).with_runtime(threads=16), psutil.Process().num_threads()
    tap = model.tap(reduce="stats")
    assert isinstance(tap.runner.program, staged.StagedProgram)
    assert psutil.Process().num_threads() - before <= 60


def test_halves_are_not_rounded_between_stages():
    chain = " ".join(f"y{i + 1} = Add(y{i}, small)" for i in range(40))
    weights = {"small": np.float16(4e-4)}
    model = gt.load(parse(f"g (float16[1,2,2] y0) => (float16[] y40) {{ {chain} }}", 17, weights))
    x = np.ones((1, 2, 2), np.float16)
    assert_array_equal(model.tap(reduce="stats")(x).outputs["y40"], model.tap()(x).outputs["y40"])


def test_an_error_names_the_models_inputs():
    body = "a = Relu(x) b = Neg(a) c = Neg(b) y = Reshape(c, size)"
    model = gt.load(parse(f"g (float[N,3,4] x) => (float[] y) {{ {body} }}", 17, {"size": [24]}))
    with pytest.raises(gt.GraphtapError) as staged_error:
        model.tap(reduce="stats")(randn(1, 3, 4))
    with pytest.raises(gt.GraphtapError) as plain_error:
        model.tap()(randn(1, 3, 4))
    assert str(staged_error.value) == str(plain_error.value)


def test_long_sums_keep_their_digits():
    model = gt.load(parse("g (float[N,T,2] x) => (float[N,T,2] y) { y = Relu(x) }"))
    x = 100 + randn(1, 300_007, 2)
    found = model.tap("y", reduce="stats")(x).values["y"]
    assert_allclose(found, FORMULAS["stats"](np.float64(x).swapaxes(1, 2)), 1e-5)


@pytest.mark.parametrize("threads", [1, 2])
def test_an_engine_that_summarises_gives_what_the_function_returns(threads):
    tap = gt.load(transformer()).with_runtime(summarises=True, threads=threads).tap()
    whole, found = tap(FEEDS), tap.runner.run(FEEDS, summarise=lambda name, x: (name, x.sum()))
    assert all(found.values[name] == (name, whole.values[name].sum()) for name in HIDDEN)


def test_the_commands_table_holds_few_tensors_at_a_time(runs, tmp_path):
    (tmp_path / "m.onnx").write_bytes(transformer().SerializeToString())
    np.savez("x.npz", **FEEDS)
    printed = CliRunner().invoke(main, ["extract", "m.onnx", "-i", "x.npz", "--json"]).output
    assert len(runs) > 5 and max(runs) < MOST_ALIVE
    rows = {row["tensor"]: row for row in json.loads(printed)["tensors"]}
    for name, x in gt.extract("m.onnx", FEEDS, HIDDEN).values.items():
        assert rows[name]["shape"] == [4, 5, 8]
        assert rows[name]["std"] == pytest.approx(x[REAL > 0].std(), 1e-5)
