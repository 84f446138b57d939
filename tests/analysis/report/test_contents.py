"""What a report knows of each tensor, against NumPy and PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphtap as gt
from graphtap.analysis.report.contents import ReportContents
from graphtap.analysis.report.thumbnails import feature_maps
from harness.onnx_models import parse, randn


def gathered(model, *batches, grad=None):
    contents = ReportContents(gt.load(model), grad)
    for batch in batches:
        contents.run(batch if isinstance(batch, dict) else {"x": batch})
    return contents


def warnings(contents):
    return {alert.title: list(alert.found) for alert in contents.alerts(contents.weights())}


def chain(body, **weights):
    return parse(f"g (float[N,16] x) => (y) {{ {body} }}", weights=weights)


def test_figures_and_histograms_are_those_of_all_batches_together():
    batches = [1e-3 * randn(2, 16), 3 + randn(5, 16, seed=1), 90 * randn(1, 16, seed=2)]
    contents = gathered(chain("y = Mul(x, x)"), *batches, grad="y")
    found, x = contents.tensors["x"].statistics, np.concatenate(batches).astype(np.float64)
    assert contents.samples == 8
    for accumulator, numbers in ((found.values, x), (found.grads, 2 * x)):
        s, histogram = accumulator.stats, accumulator.histogram
        expected = numbers.mean(), numbers.std(), numbers.min(), numbers.max()
        assert_allclose((s.mean, s.std, s.min, s.max), expected, rtol=1e-5)
        assert_allclose(accumulator.rms, np.sqrt(np.mean(numbers**2)), rtol=1e-5)
        assert_array_equal(histogram.counts, np.histogram(numbers, histogram.edges)[0])
        assert histogram.counts.sum() == numbers.size
        assert 16 <= len(histogram.counts) <= 64


HALF_OFF = np.float32([-100] * 8 + [0] * 8)


@pytest.mark.parametrize(
    ("model", "grad", "expected"),
    [
        (chain("h = Relu(x) y = Tanh(h)"), "y", {}),
        (chain("h = Sqrt(x) y = Neg(h)"), None, {"NaN": ["h", "y"]}),
        (chain("y = Div(x, k)", k=np.float32(0)), None, {"Infinity": ["y"]}),
        (chain("h = Add(x, b) y = Relu(h)", b=HALF_OFF), None, {"Dead units": ["y"]}),
        (chain("h = Add(x, b) y = Sigmoid(h)", b=HALF_OFF), None, {"Saturated units": ["y"]}),
        (chain("h = Add(x, b) s = Sigmoid(h) y = Mul(h, s)", b=HALF_OFF), None, {}),
        (
            chain("h = Mul(x, k) y = Mul(h, k)", k=np.float32(1e3)),
            None,
            {"Beyond float16's range": ["y"]},
        ),
        (chain("y = Mul(x, k)", k=np.float32(1e-12)), "y", {"Vanishing gradients": ["x"]}),
        (
            chain("h = Sub(x, x) s = Mul(h, k) y = Mul(s, k)", k=np.float32(1e4)),
            "y",
            {"Beyond float16's range": ["h"], "Exploding gradients": ["h"]},
        ),
        (
            chain("h = Sub(x, x) y = Sqrt(h)"),
            "y",
            {"NaN or infinite gradients": ["h", "x"]},
        ),
    ],
)
def test_warnings_name_the_tensors_from_where_the_trouble_starts(model, grad, expected):
    assert warnings(gathered(model, randn(64, 16), grad=grad)) == expected


def test_a_broken_weight_comes_before_what_it_breaks():
    weight = randn(16, 4)
    weight[3, 1] = np.nan
    contents = gathered(chain("y = MatMul(x, w)", w=weight), randn(2, 16))
    (alert,) = contents.alerts(contents.weights())
    assert list(alert.found.values()) == ["1 value is NaN", "2 values are NaN"]


def spoiled(number):
    weight = randn(16, 16)
    weight[3, 1] = number
    return weight


BIG, ZERO = np.float32(1e3), np.float32(0)
LOOP = """n = Constant<value_int=9>() y = Loop(n, , x) <body = b (int64 i, bool go, float[N,16] c)
    => (bool on, float[N,16] e) { on = Identity(go) a = Abs(c) e = Exp(a) }>"""


@pytest.mark.parametrize(
    ("body", "weights", "first", "reason"),
    [
        (
            "h = Mul(x, k) e = Exp(h) y = Sub(e, e)",
            {"k": BIG},
            "Infinity e",
            "Exp overflows float32",
        ),
        (
            "s = Mul(x, k) h = Cast<to=10>(s) f = Cast<to=1>(h) y = Sub(f, f)",
            {"k": BIG * BIG},
            "Infinity h",
            "Cast overflows float16",
        ),
        (
            "h = MatMul(x, w) y = Sub(h, h)",
            {"w": spoiled(np.inf)},
            "Infinity MatMul_0.w",
            "this weight",
        ),
        ("y = Add(x, k)", {"k": np.float32("nan")}, "NaN Add_0.k", "this weight"),
        ("k = Constant<value_float=-1.0>() r = Log(k) y = Pow(x, r)", {}, "NaN r", "reaches 'y'"),
        ("r = Sqrt(w) y = MatMul(x, r)", {"w": randn(16, 16)}, "NaN r", "Sqrt gets negative"),
        ("d = Div(x, k) y = Mul(d, k)", {"k": ZERO}, "Infinity d", "Div divides by zero"),
        (
            "d = Div(x, k) t = Tanh(d) y = Sqrt(t)",
            {"k": ZERO},
            "NaN y",
            "in 'd', does not lead to it",
        ),
        ("d = Div(x, k) y = Tanh(d)", {"k": ZERO}, "Infinity d", "outputs are finite"),
        ("c = Clip(x, , k) y = Log(c)", {"k": np.float32("inf")}, "NaN y", "Log gets negative"),
        (LOOP, {}, "Infinity e", "Exp overflows"),
    ],
)
def test_the_first_warning_names_the_cause(body, weights, first, reason):
    contents = gathered(chain(body, **weights), randn(4, 16))
    alert, *_ = contents.alerts(contents.weights())
    assert f"{alert.title} {next(iter(alert.found))}" == first
    assert reason in alert.reason


def test_the_earliest_cause_in_any_batch_counts():
    model, x = chain("e = Exp(x) s = Sub(e, e) a = Add(s, x) y = Sqrt(a)"), randn(2, 16)
    contents = gathered(model, x, x + 100, x)
    first, second, *_ = contents.alerts({})
    assert (list(first.found), second.reason) == (["e"], "This follows from 'e'.")


def test_a_row_that_a_mask_hides_is_named_as_the_cause():
    text = """g (float[N,4,4] x, float[N,4,4] m) => (y) {
        s = MatMul(x, x) t = Add(s, m) p = Softmax(t) y = MatMul(p, x) }"""
    mask = np.triu(np.full((1, 4, 4), -np.inf, np.float32))
    (alert,) = gathered(parse(text), {"x": randn(1, 4, 4), "m": mask}).alerts({})
    assert list(alert.found) == ["p", "y"] and "hides a whole row" in alert.reason


@pytest.mark.parametrize("shape", [(20, 120, 120), (200, 300), (20, 5, 6, 6)])
def test_one_nan_or_infinity_survives_in_a_thumbnail(shape):
    x = randn(*shape)
    x[13].flat[7], x[17].flat[:2] = np.nan, (np.inf, -np.inf)
    maps = feature_maps(x).maps
    assert (np.isnan(maps).sum(), np.isinf(maps).any()) == (1, True)


def test_a_unit_is_dead_only_if_it_is_silent_for_long_and_on_every_sample():
    model, x = chain("y = Relu(x)"), randn(64, 16)
    assert warnings(gathered(model, x[:1])) == {}
    assert warnings(gathered(model, -np.abs(x))) == {"Dead units": ["y"]}
    assert warnings(gathered(model, -np.abs(x), np.abs(x[:1]))) == {}


def test_feature_maps_are_the_first_samples_most_varied_channels():
    x = randn(2, 12, 6, 5) * np.float32([1] * 8 + [0.01] * 4)[::-1, None, None]
    model = parse("g (float[N,12,6,5] x) => (y) { y = MaxPool<kernel_shape=[1,1]>(x) }")
    tiles = gathered(model, x).tensors["y"].tiles
    assert (tiles.kind, tiles.numbers, tiles.count) == ("features", tuple(range(4, 12)), 12)
    assert_array_equal(tiles.maps, x[0, 4:])


def attention_maps(contents):
    tiles = (entry.tiles for entry in contents.tensors.values())
    return [t.maps for t in tiles if t is not None and t.kind == "attention"]


def test_attention_maps_are_pytorchs_and_a_mask_raises_no_alarm():
    pytest.importorskip("torch")
    from tests.analysis import networks

    net, (ids, mask) = networks.network("text")
    ids, mask = ids.flip(0), mask.flip(0)
    inputs = {"input_ids": ids.numpy(), "attention_mask": mask.numpy()}
    contents, block = gathered(networks.exported("text"), inputs, grad="logits"), net.layers[0]
    expected = block.attention.maps(block.norm(net.words(ids)), (mask[:, None, None] - 1) * 1e9)
    assert len(attention_maps(contents)) == 3
    assert_allclose(attention_maps(contents)[0], expected[0].detach(), atol=1e-6)
    assert warnings(contents) == {}


def test_a_fused_attention_gives_up_its_maps():
    shape = "float[N,2,5,3]"
    text = f"g ({shape} q, {shape} k, {shape} v) => (y) {{ y = Attention<is_causal=1>(q, k, v) }}"
    q, k, v = (randn(2, 2, 5, 3, seed=seed) for seed in range(3))
    (maps,) = attention_maps(gathered(parse(text, 23), {"q": q, "k": k, "v": v}))
    weights = np.tril(np.exp(q[0] @ k[0].swapaxes(1, 2) / np.sqrt(3)))
    assert_allclose(maps, weights / weights.sum(-1, keepdims=True), atol=1e-6)


def test_packed_queries_keys_and_values_give_up_their_maps():
    text = """g (float[N,11,32] qkv, int32[N] last, int32 total) => (float[N,11,16] y) {
        y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
            qkv, , , , , last, total) }"""
    model, qkv = parse(text), randn(1, 11, 32)
    if not any(opset.domain == "com.microsoft" for opset in model.opset_import):
        model.opset_import.add(domain="com.microsoft", version=1)
    inputs = {"qkv": qkv, "last": np.int32([10]), "total": np.array(11, np.int32)}
    (maps,) = attention_maps(gathered(model, inputs))
    q, k = qkv[0, :, :16].reshape(11, 2, 8).swapaxes(0, 1), qkv[0, :, 16:24]
    weights = np.tril(np.exp(q @ k.T / np.sqrt(8)))
    assert_allclose(maps, weights / weights.sum(-1, keepdims=True), atol=1e-6)


def test_cross_attention_has_one_text_on_each_axis_even_if_they_are_as_long():
    text = """g (int64[N,S] input_ids, int64[N,T] decoder_input_ids) => (y) {
        e = Gather(w, input_ids) d = Gather(w, decoder_input_ids) k = Transpose<perm=[0,2,1]>(e)
        s = MatMul(d, k) p = Softmax(s) y = MatMul(p, e) }"""
    inputs = {"input_ids": np.array([[1, 2]]), "decoder_input_ids": np.array([[3, 4]])}
    contents = gathered(parse(text, weights={"w": randn(9, 4)}), inputs)
    assert contents.tensors["p"].tiles.labels == (("id 3", "id 4"), ("id 1", "id 2"))


def test_a_cache_comes_before_the_new_tokens():
    text = """g (int64[N,T] input_ids, float[N,1,P,4] past_key) => (y, present_key) {
        e = Gather(w, input_ids) one = Constant<value_ints=[1]>() q = Unsqueeze(e, one)
        present_key = Concat<axis=2>(past_key, q) k = Transpose<perm=[0,1,3,2]>(present_key)
        s = MatMul(q, k) p = Softmax(s) y = MatMul(p, present_key) }"""
    inputs = {"input_ids": np.array([[5]]), "past_key": randn(1, 1, 2, 4)}
    contents = gathered(parse(text, weights={"w": randn(9, 4)}), inputs)
    assert contents.tensors["p"].tiles.labels == (("id 5",), ("(cached)", "(cached)", "id 5"))


def test_a_float16_overflow_spreads_as_on_a_gpu():
    text = "g (float16[N,16] x) => (y) { h = Mul(x, x) r = Sqrt(h) y = Sub(r, r) }"
    x = np.full((1, 16), 300, np.float16)
    contents = gathered(parse(text), x, grad="y")
    assert warnings(contents)["NaN"][-1] == "y"
    first = contents.alerts({})[0]
    assert (list(first.found)[:1], "outputs are finite" in first.reason) == (["h"], False)
    assert contents.tensors["r"].statistics.values.infinities == x.size
    assert any("rounded after every node" in note for note in contents.notes)
