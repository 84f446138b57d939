"""Which mask belongs to which axis of a tensor, on arrays and inside the graph."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphtap as gt
from graphtap.analysis.statistics import tensors
from graphtap.analysis.statistics.totals import Totals
from harness.onnx_models import parse, randn

pytestmark = pytest.mark.usefixtures("either_pooling")

REAL = np.array([[1, 1, 1, 0], [1, 1, 0, 0], [1, 1, 1, 1]])
OTHER = np.array([[1, 0, 0, 0], [1, 1, 1, 1], [1, 1, 0, 0]])
LOW = np.float32((REAL - 1) * 1e4)
X, Z = randn(3, 4, 6), randn(3, 4, 6, seed=1)
WEIGHTS = {
    **{"w": randn(6, 6), "packed": randn(6, 18), "bias": randn(18), "table": randn(9, 6)},
    **{"vector": randn(6), "kernel": randn(2, 2, 1, 1), "recurrent": randn(1, 6, 6)},
    **{"first": [0], "second": [1], "third": [2], "middle": [1, 2], "end": [2**62]},
    **{"zero": 0, "one": 1, "two": 2, "seven": 7, "rows": [-1, 6], "heads": [0, 0, 2, 3]},
    **{"unit": np.float32(1), "nothing": np.float32(0), "low": np.float32(-1e4)},
    **{"lowest": np.float32(-np.inf), "one32": np.int32(1)},
}
SCORES = "h = MatMul(x, w) t = Transpose <perm = [0,2,1]> (h) s = MatMul(h, t) "
WEIGH = " p = Softmax(masked) y = MatMul(p, h)"
ADD = " masked = Add(s, u)" + WEIGH
KEYS = " u = Unsqueeze(k, second)" + ADD
CHOOSE = " u = Unsqueeze(k, second) masked = Where(u, s, lowest)" + WEIGH
POSITIONS = "n = Shape(x) size = Gather(n, one) r = Range(zero, size, one) "
PAIRS = np.tril(np.ones((4, 4))) * REAL[:, None]
# The mask's type, what is fed to it, and the nodes that use it.
USES = {
    "subtracted": (
        "int64[N,T]",
        REAL,
        "f = Cast <to = 1> (m) i = Sub(unit, f) k = Mul(i, low)" + KEYS,
    ),
    "added": ("float[N,T]", LOW, "k = Identity(m)" + KEYS),
    "infinite": ("float[N,T]", np.where(REAL, 0, -np.inf), "k = Identity(m)" + KEYS),
    "logarithm": ("float[N,T]", REAL, "k = Log(m)" + KEYS),
    "three axes": ("float[N,1,T]", LOW[:, None], "u = Identity(m)" + ADD),
    "four axes": ("float[N,1,1,T]", LOW[:, None, None], "u = Squeeze(m, second)" + ADD),
    "with a causal part": ("float[N,T,T]", (PAIRS - 1) * 1e4, "u = Identity(m)" + ADD),
    "true at tokens": ("bool[N,T]", REAL, "k = Identity(m)" + CHOOSE),
    "true at padding": ("bool[N,T]", 1 - REAL, "k = Where(m, lowest, nothing)" + KEYS),
    "one at padding": ("float[N,T]", 1 - REAL, "k = Mul(m, low)" + KEYS),
    "time-major": ("bool[T,N]", REAL.T, "k = Transpose(m)" + CHOOSE),
    "padding id": ("int64[N,T]", 7 - REAL * 7, "e = Equal(m, seven) k = Not(e)" + CHOOSE),
    "padding id 1": ("int64[N,T]", 1 + REAL * 3, "e = Equal(m, one) k = Not(e)" + CHOOSE),
    "positive ids": ("int64[N,T]", REAL * 5, "k = Greater(m, zero)" + CHOOSE),
    "lengths": (
        "int64[N]",
        REAL.sum(1),
        POSITIONS + "c = Unsqueeze(m, second) k = Less(r, c)" + CHOOSE,
    ),
    "last positions": (
        "int64[N,1]",
        REAL.sum(1)[:, None] - 1,
        POSITIONS + "k = GreaterOrEqual(m, r)" + CHOOSE,
    ),
    "multiplied": (
        "int64[N,T]",
        REAL,
        "f = Cast <to = 1> (m) u = Unsqueeze(f, third) y = Mul(h, u)",
    ),
    "multiplied floats": ("float[N,T]", REAL, "u = Unsqueeze(m, third) y = Mul(h, u)"),
    "maximum": (
        "float[N,T]",
        LOW,
        "u = Unsqueeze(m, third) a = Add(h, u) y = ReduceMax(a, second)",
    ),
    "filled": ("bool[N,T]", 1 - REAL, "u = Unsqueeze(m, third) y = Where(u, nothing, h)"),
    "Attention": (
        "bool[N,1,1,T]",
        REAL[:, None, None],
        "k = Expand(m, shape) y = Attention <q_num_heads = 2, kv_num_heads = 2> (h, h, h, k)",
    ),
    "fused": (
        "int32[N,T]",
        REAL,
        "y = com.microsoft.Attention <num_heads = 2> (h, packed, bias, m)",
    ),
    "fused lengths": (
        "int32[N]",
        REAL.sum(1),
        "y = com.microsoft.Attention <num_heads = 2> (h, packed, bias, m)",
    ),
    "multi-head": (
        "int32[N,T]",
        REAL,
        'y = com.microsoft.MultiHeadAttention <num_heads = 2> (h, h, h, "", m)',
    ),
    "recurrent": (
        "int32[N]",
        REAL.sum(1),
        "u = Transpose <perm = [1,0,2]> (h) "
        'y = RNN <hidden_size = 6> (u, recurrent, recurrent, "", m)',
    ),
}


def model_of(inputs, body, opset=23):
    weights = {k: v for k, v in (WEIGHTS | {"shape": [1, 1, 4, 1]}).items() if k in body}
    return gt.load(
        parse(f"g ({inputs}) => (float[] y) {{ {body} }}", opset, weights, com_microsoft=1)
    )


def means(x, real):
    return np.stack([row[keep == 1].mean(0) for row, keep in zip(x, real, strict=True)])


def pooled(model, feeds, *names):
    feeds = {name: np.asarray(x, model.inputs[name].dtype) for name, x in feeds.items()}
    return model.tap(list(names), reduce="mean")(feeds)


@pytest.mark.parametrize("sizes", [("N", "T"), ("3", "4")])
@pytest.mark.parametrize("use", USES)
def test_a_mask_is_known_by_its_use(use, sizes):
    declared, fed, body = USES[use]
    inputs = f"float[N,T,6] x, {declared} m".replace("N", sizes[0]).replace("T", sizes[1])
    model = model_of(inputs, SCORES + body)
    feeds = {"x": X, "m": np.asarray(fed, model.inputs["m"].dtype)}
    result = pooled(model, feeds, "x", "h")
    assert_allclose(result.values["x"], means(X, REAL), atol=1e-5)
    assert_allclose(result.values["h"], means(X @ WEIGHTS["w"], REAL), atol=1e-5)
    assert result.notes == []
    tap = model.tap("x")
    (row,) = tensors.rows(tap, tap(feeds), feeds)
    assert row.value.mean == pytest.approx(X[REAL == 1].mean(), abs=1e-6)


@pytest.mark.parametrize("name", ["attention_mask", "src_mask", "attention_mask.1", "mask"])
def test_a_mask_that_nothing_reads_is_known_by_its_name(name):
    model = model_of(f'float[N,T,6] x, int64[N,T] "{name}"', "y = Relu(x)")
    assert_allclose(pooled(model, {"x": X, name: REAL}, "x").values["x"], means(X, REAL), atol=1e-6)


@pytest.mark.parametrize(("fed", "real"), [(REAL, REAL), (LOW, REAL), (0 * LOW, REAL * 0 + 1)])
def test_the_entries_of_a_float_mask_that_nothing_reads_say_whether_it_is_additive(fed, real):
    model = model_of("float[N,T,6] x, float[N,T] attention_mask", "y = Relu(x)")
    result = pooled(model, {"x": X, "attention_mask": fed}, "x")
    assert_allclose(result.values["x"], means(X, real), atol=1e-6)
    assert (model.source.axes.padding.masks[0].real(fed) == real).all()


def test_weights_for_each_token_are_no_mask():
    model = model_of("float[N,T,6] x, float[N,T] gate", "u = Unsqueeze(gate, third) y = Mul(x, u)")
    result = pooled(model, {"x": X, "gate": REAL / 2}, "x")
    assert_allclose(result.values["x"], X.mean(1), atol=1e-6)
    assert model.source.axes.padding.masks[0].real(REAL / 2).all()


def test_each_axis_of_cross_attention_has_its_own_mask():
    model = model_of(
        "float[N,T,6] x, float[N,T,6] z, bool[N,T] a, bool[N,T] b",
        """c = Unsqueeze(b, third) q = Where(c, z, nothing) h = MatMul(x, w)
        t = Transpose <perm = [0,2,1]> (h) s = MatMul(q, t) k = Identity(a)"""
        + CHOOSE,
    )
    padding, values = model.source.axes.padding, model.source.values
    assert {axis: m.name for axis, m in padding.masks_of(values["s"]).items()} == {1: "b", 2: "a"}
    feeds = {"x": X, "z": Z, "a": REAL, "b": OTHER}
    result = pooled(model, feeds, "x", "z", "y")
    assert_allclose(result.values["x"], means(X, REAL), atol=1e-6)
    assert_allclose(result.values["z"], means(Z, OTHER), atol=1e-6)
    assert_allclose(result.values["y"], means(result.outputs["y"], OTHER), atol=1e-5)


def test_a_sequence_without_a_mask_does_not_borrow_one_of_its_size():
    body = "h = MatMul(x, w) t = Transpose <perm = [0,2,1]> (h) s = MatMul(z, t) k = Identity(m)"
    model = model_of("float[N,T,6] x, float[N,T,6] z, bool[N,T] m", body + CHOOSE)
    result = pooled(model, {"x": X, "z": Z, "m": REAL}, "z")
    assert_allclose(result.values["z"], Z.mean(1), atol=1e-6)
    assert "padding there is pooled" in result.notes[0]


def test_a_cache_takes_the_start_of_the_mask_and_new_tokens_its_end():
    body = """h = Concat <axis = 1> (past, x) t = Transpose <perm = [0,2,1]> (h) s = MatMul(x, t)
        k = Identity(m)"""
    model = model_of("float[N,T,6] x, float[N,P,6] past, bool[N,L] m", body + CHOOSE)
    real = np.hstack([OTHER, REAL])
    values = pooled(model, {"x": X, "past": Z, "m": real}, "x", "past", "h").values
    assert_allclose(values["x"], means(X, REAL), atol=1e-6)
    assert_allclose(values["past"], means(Z, OTHER), atol=1e-6)
    assert_allclose(values["h"], means(np.hstack([Z, X]), real), atol=1e-6)


def test_a_time_major_model_needs_no_names_for_its_axes():
    body = "x = Transpose <perm = [1,0,2]> (z) " + SCORES + "k = Identity(m)" + CHOOSE
    model = model_of("float[4,3,6] z, bool[3,4] m", body)
    result = pooled(model, {"z": X.transpose(1, 0, 2), "m": REAL}, "z")
    assert_allclose(result.values["z"], means(X, REAL), atol=1e-6)


def test_a_mask_from_computed_lengths_is_read_inside_the_graph():
    body = POSITIONS + "d = Div(m, two) c = Unsqueeze(d, second) k = Less(r, c)" + CHOOSE
    model = model_of("float[N,T,6] x, int64[N] m", SCORES + body)
    feeds = {"x": X, "m": 2 * REAL.sum(1)}
    assert_allclose(pooled(model, feeds, "x").values["x"], means(X, REAL), atol=1e-6)
    tap = model.tap("x")
    (note,) = tensors.warnings(tensors.rows(tap, tap(feeds), feeds))
    assert "Padding is counted" in note


def test_features_that_are_all_zero_can_be_their_own_mask():
    body = """e = Equal(x, nothing) n = Not(e) f = Cast <to = 1> (n) u = ReduceMax(f, third)
        h = MatMul(x, w) y = Mul(h, u)"""
    result = pooled(model_of("float[N,T,6] x", body), {"x": X * REAL[..., None]}, "x")
    assert_allclose(result.values["x"], means(X, REAL), atol=1e-6)


NO_PADDING = {
    "causal": (
        "float[T,T]",
        np.triu(np.full((4, 4), -1e4), 1),
        SCORES + "u = Identity(mask)" + ADD,
    ),
    "causal, fixed": (
        "bool[4,4]",
        np.tril(np.ones((4, 4))),
        SCORES + "masked = Where(mask, s, low)" + WEIGH,
    ),
    "causal, shared": (
        "float[1,T,T]",
        np.triu(np.full((1, 4, 4), -1e4)),
        SCORES + "u = Identity(mask)" + ADD,
    ),
    "pixels": ("float[4,6]", randn(4, 6) > 0, "y = Mul(x, mask)"),
    "pixels of each sample": ("float[N,T,6]", Z > 0, "y = Mul(x, mask)"),
    "channels": (
        "float[N,6]",
        Z[:, 0] > 0,
        "h = MatMul(x, w) u = Unsqueeze(mask, second) y = Mul(h, u)",
    ),
    "pretraining": ("bool[N,T]", REAL, "u = Unsqueeze(mask, third) y = Where(u, vector, x)"),
    "blend": (
        "float[N,T]",
        REAL,
        "u = Unsqueeze(mask, third) v = Sub(unit, u) a = Mul(x, u) "
        "h = Tanh(x) b = Mul(h, v) y = Add(a, b)",
    ),
}


@pytest.mark.parametrize("kind", NO_PADDING)
def test_other_masks_are_not_taken_for_padding(kind):
    declared, fed, body = NO_PADDING[kind]
    result = pooled(model_of(f"float[N,T,6] x, {declared} mask", body), {"x": X, "mask": fed}, "x")
    assert_allclose(result.values["x"], X.mean(1), atol=1e-6)
    assert result.notes == []


@pytest.mark.parametrize(
    ("name", "body", "words"),
    [
        ("key_padding_mask", "y = Relu(x)", "whether or how key_padding_mask"),
        ("attention_mask", "y = Reshape(x, rows)", "each token keeps its row"),
        ("attention_mask", "y = Slice(x, second, end, second)", "No one mask is known to fit y"),
    ],
)
def test_padding_that_stays_is_noted(name, body, words):
    model = model_of(f"float[N,T,6] x, float[N,T] {name}", body)
    (note,) = pooled(model, {"x": X, name: REAL}, "y").notes
    assert words in note


def test_the_mask_outlives_a_patch_and_a_cut():
    model = model_of("float[N,T,6] x, bool[N,T] m", SCORES + "k = Identity(m)" + CHOOSE)
    feeds = {"x": X, "m": REAL == 1}
    values = model.tap(["x", "h"], reduce="mean", patch={"h": Z})(feeds).values
    assert_allclose(values["x"], means(X, REAL), atol=1e-6)
    assert_allclose(values["h"], means(Z, REAL), atol=1e-6)
    headed = model.cut("h", head=2)
    expected = means(X @ WEIGHTS["w"], REAL) @ headed.parameters["head.weight"].get_value().T
    assert_allclose(headed.tap([])(feeds).outputs["logits"], expected, atol=1e-5)


def test_grouped_attention_counts_the_tokens_of_a_mask():
    text = """g (float[N,T,16] x, int32[N,T] m) => (float[] y) {
        n = ReduceSum <keepdims = 0> (m, second) k = Sub(n, one32)
        y, a, b = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 2>
            (x, x, x, "", "", k, four) }"""
    model = gt.load(parse(text, 21, WEIGHTS | {"four": np.int32(4)}, com_microsoft=1))
    result = pooled(model, {"x": randn(3, 4, 16), "m": REAL}, "y")
    assert_allclose(result.values["y"], means(result.outputs["y"], REAL), atol=1e-6)


@pytest.mark.parametrize("use", ["added", "true at padding", "lengths", "four axes"])
def test_a_data_set_is_counted_without_its_padding(use):
    declared, fed, body = USES[use]
    model = model_of(f"float[N,T,6] x, {declared} m", SCORES + body)
    labels = np.random.default_rng(0).integers(0, 6, (3, 4))
    data = gt.dataset({"x": X, "m": np.asarray(fed, model.inputs["m"].dtype)}, labels=labels)
    tap = model.tap("x")
    totals = Totals(tap)
    found = []
    tap.run(data, callbacks=[totals, lambda batch: found.extend(batch.loss)])
    assert totals.rows()[0].value.mean == pytest.approx(X[REAL == 1].mean(), abs=1e-6)
    y = model.tap([])({"x": X, "m": np.asarray(fed, model.inputs["m"].dtype)}).outputs["y"]
    losses = np.log(np.exp(y).sum(-1)) - np.take_along_axis(y, labels[..., None], -1)[..., 0]
    assert_allclose(found, (losses * REAL).sum(1), rtol=1e-4)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_mean_leaves_out_padding_in_every_order_of_axes(order):
    body = f"""k = Cast <to = 9> (m) {SCORES} {CHOOSE}
        moved = Transpose <perm = {list(order)}> (h)  z = Neg(moved)"""
    text = f"g (float[N,T,6] x, int64[N,T] m) => (float[] y, float[] z) {{ {body} }}"
    found = gt.extract(parse(text, 17, WEIGHTS), {"x": X, "m": REAL}, "z", reduce="mean")
    rows = [-(x[real > 0] @ WEIGHTS["w"]).mean(0) for x, real in zip(X, REAL, strict=True)]
    assert_allclose(found.values["z"], rows, 1e-5, 1e-6)
