"""Ports that differ in form, with and without a bug, against errors worked out in NumPy."""

import numpy as np
import pytest

import graphtap as gt
from harness.onnx_models import parse, randn, relative_error

X, IMAGE = randn(4, 8), randn(2, 4, 6, 6)
W = {f"w{i}": randn(8, 8, seed=i) / 3 for i in (1, 2, 3)}
W |= {"b": randn(8, seed=4), "g": 1 + randn(8, seed=5) / 5}
K = {f"k{i}": randn(4, 4, 3, 3, seed=i) / 5 for i in (1, 2)}
K |= {name: 1 + randn(4, seed=i) / 5 for i, name in enumerate(("scale", "shift", "mean", "var"))}
MLP = "h = MatMul (x, w1) r = Tanh (h) u = MatMul (r, w2) s = Relu (u) y = MatMul (s, w3)"
SAME = "<pads = [1, 1, 1, 1]>"
CNN = f"c = Conv {SAME} (x, k1) r = Relu (c) d = Conv {SAME} (r, k2) y = Tanh (d)"
NORMED = f"""c = Conv {SAME} (x, k1) n = BatchNormalization (c, scale, shift, mean, var)
    r = Relu (n) y = Conv (r, k2)"""
FACTOR = K["scale"] / np.sqrt(K["var"] + np.float32(1e-5))
FOLDED = {"k1": K["k1"] * FACTOR[:, None, None, None], "shift": K["shift"] - K["mean"] * FACTOR}
GELU = """h = MatMul (x, w1) d = Div (h, root) e = Erf (d) p = Add (e, one) m = Mul (h, p)
    r = Mul (m, half) y = MatMul (r, w2)"""
NORM = """h = MatMul (x, w1) m = ReduceMean (h, last) c = Sub (h, m) q = Mul (c, c)
    v = ReduceMean (q, last) e = Add (v, eps) s = Sqrt (e) n = Div (c, s) a = Mul (n, g)
    r = Add (a, b) y = MatMul (r, w2)"""
NUMBERS = {"root": 2**0.5, "one": 1, "half": 0.5, "eps": 1e-5}
NUMBERS = {name: np.float32(x) for name, x in NUMBERS.items()} | {"last": np.array([-1])}


def model(body, opset=20, ends="(float[N,8] x) => (y)", **weights):
    """Each node is named after its first output."""
    ends = ends.replace("[N,8]", "[N,4,6,6]") if "Conv" in body else ends
    proto = parse(f"g {ends} {{ {body} }}", opset, W | K | NUMBERS | weights)
    for node in proto.graph.node:
        node.name = node.output[0]
    return proto


def inputs(body):
    return IMAGE if "Conv" in body else X


def named(found):
    return [culprit.node for culprit in found.culprits]


FUSED_GELU = "h = MatMul (x, w1) r = Gelu (h) y = MatMul (r, w2)"
FUSED_NORM = "h = MatMul (x, w1) r = LayerNormalization (h, g, b) y = MatMul (r, w2)"
GEMM = MLP.replace("MatMul (r, w2)", "Gemm <transB = 1> (r, w2)")
CASTS = MLP.replace("r = Tanh (h)", "d = Cast <to = 11> (h) t = Tanh (d) r = Cast <to = 1> (t)")
LAST = CNN.replace(
    "r = Relu (c)",
    "t = Transpose <perm = [0, 2, 3, 1]> (c) q = Relu (t) r = Transpose <perm = [0, 3, 1, 2]> (q)",
)
FOLDING = f"c = Conv {SAME} (x, k1, shift) r = Relu (c) y = Conv (r, k2)"
MOVED = "h = MatMul (x, w1) u = MatMul (h, w2) s = Mul (u, half) y = Tanh (s)"
PADDED = CNN.replace(f"c = Conv {SAME} (x,", "p = Pad (x, edges) c = Conv (p,")
JOINED = "h = MatMul (x, w1) r = Tanh (h) d = Sub (r, h) y = MatMul (d, w2)"
EQUAL = {
    "itself": (MLP, MLP, {}),
    "names that mislead": (
        MLP,
        "u = MatMul (x, w1) s = Tanh (u) h = MatMul (s, w2) r = Relu (h) y = MatMul (r, w3)",
        {},
    ),
    "transposed weight": (MLP, GEMM, {"w2": W["w2"].T}),
    "casts": (MLP, CASTS, {}),
    "channels last": (CNN, LAST, {}),
    "folded normalisation": (NORMED, FOLDING, FOLDED),
    "spelled-out Gelu": (FUSED_GELU, GELU, {}),
    "spelled-out normalisation": (FUSED_NORM, NORM, {}),
    "a scale moved into a weight": (
        MOVED,
        "h = MatMul (x, w1) u = MatMul (h, w2) y = Tanh (u)",
        {"w1": W["w1"] / 2},
    ),
    "permuted hidden units": (MLP, MLP, {"w1": W["w1"][:, ::-1], "w2": W["w2"][::-1]}),
}


@pytest.mark.parametrize("case", EQUAL)
def test_another_form_of_the_same_model_matches(case):
    first, second, weights = EQUAL[case]
    a, b = model(first), model(second, **weights)
    for found in (gt.diff(a, b, inputs(first)), gt.diff(b, a, inputs(first))):
        assert found.match
        assert not found.culprits


# A, B, B's weights, the culprit, and words of its cause.
WRONG = [
    (MLP, MLP, {"w2": W["w2"].T}, "u", "weight is transposed"),
    (MLP, GEMM, {}, "u", "weight is transposed"),
    (MLP, MLP, {"w1": W["w1"] * 1.001}, "h", "scaled by 1.001"),
    (MLP, CASTS, {"w3": W["w3"].astype(np.float16).astype(np.float32)}, "y", "rounded to float16"),
    (MLP, MLP, {"w2": np.round(W["w2"] * 8) / 8}, "u", "is rounded to"),
    (MLP, MLP, {"w2": W["w2"] * np.nan}, "u", "NaN"),
    (MLP, MLP.replace("Relu", "Elu"), {}, "s", "is Elu where A has Relu"),
    (MLP, MLP.replace("Tanh", "Identity"), {}, "r", "is Identity where A has Tanh"),
    (
        MLP,
        MLP.replace("(s, w3)", "(t, w3)").replace("y =", "t = Softplus (s) y ="),
        {},
        "t",
        "which A does not",
    ),
    (MLP, MLP.replace("r = Tanh (h) u = MatMul (r", "u = MatMul (h"), {}, "u", "lacks the Tanh"),
    (JOINED, JOINED.replace("(r, h)", "(h, r)"), {}, "d", "its inputs in another order"),
    (CNN, LAST, {"k2": K["k2"][:, :, ::-1, ::-1]}, "d", "flipped on axes 2 and 3"),
    (
        CNN,
        LAST.replace("1, 1, 1, 1", "0, 0, 2, 2", 1),
        {},
        "c",
        "pads is [0, 0, 2, 2], not [1, 1, 1, 1]",
    ),
    (
        CNN,
        PADDED,
        {"edges": np.array([0, 0, 2, 2, 0, 0, 0, 0])},
        "c",
        "pads is [2, 2, 0, 0], not [1,",
    ),
    (CNN, CNN.replace(SAME, "", 1), {}, "c", "pads is [0, 0, 0, 0]"),
    (CNN, LAST.replace("0, 3, 1, 2", "0, 3, 2, 1"), {}, "r", "Transpose"),
    (
        NORMED,
        NORMED.replace("tion (", "tion <epsilon = 0.001> ("),
        {},
        "n",
        "epsilon is 0.001, not 1e-05",
    ),
    (NORMED, FOLDING, FOLDED | {"shift": K["shift"]}, "c", "the bias"),
    (NORMED, FOLDING.replace(", shift", ""), FOLDED, "c", "has no bias"),
    (
        FUSED_GELU,
        FUSED_GELU.replace("Gelu", 'Gelu <approximate = "tanh">'),
        {},
        "r",
        "approximate is tanh",
    ),
    (FUSED_GELU, GELU.replace("Erf", "Tanh"), {}, "e", "is Tanh"),
    (FUSED_GELU, GELU, {"root": np.float32(1.5)}, "d", "constant 1.5"),
    (FUSED_GELU, GELU.replace("(h, root)", "(root, h)"), {}, "d", "as its first input"),
    (FUSED_NORM, NORM, {"eps": np.float32(1e-6)}, "e", "epsilon is 1e-06, not 1e-05"),
    (
        MLP.replace("Tanh", "Softmax"),
        MLP.replace("Tanh", "Softmax <axis = 0>"),
        {},
        "r",
        "axis is 0, not 1",
    ),
]


@pytest.mark.parametrize(
    ("first", "second", "weights", "node", "cause"), WRONG, ids=[row[4] for row in WRONG]
)
def test_the_culprit_and_its_cause_are_named(first, second, weights, node, cause):
    found = gt.diff(model(first), model(second, **weights), inputs(first))
    assert not found.match
    assert named(found) == [node]
    assert cause in found.culprits[0].cause


@pytest.mark.parametrize(
    ("body", "weights", "node", "cause"),
    [
        (
            NORMED.replace("tion (", "tion <epsilon = 0.001> ("),
            {},
            "n",
            "epsilon is 0.001, not the 1e-05 that A folded in",
        ),
        (NORMED, {"mean": 0 * K["mean"]}, "n", "shifts its channels by other amounts than A"),
        (NORMED, {"scale": 2 * K["scale"]}, "n", "scales its channels by 2 times as much as A"),
        (NORMED, {"k1": 2 * K["k1"]}, "c", "the weight is scaled by 2"),
        (NORMED, {"k1": K["k1"][:, ::-1]}, "c", "the weight is flipped on axis 1"),
        (
            NORMED.replace("1, 1, 1, 1", "0, 0, 2, 2"),
            {},
            "c",
            "pads is [0, 0, 2, 2], not [1, 1, 1, 1]",
        ),
    ],
)
def test_a_normalisation_that_a_has_folded_is_told_from_its_convolution(body, weights, node, cause):
    found = gt.diff(model(FOLDING, **FOLDED), model(body, **weights), IMAGE)
    assert [(culprit.node, culprit.cause) for culprit in found.culprits] == [(node, cause)]


def test_a_lost_activation_is_not_paired_with_the_convolution_after_it():
    start = f"h = Conv {SAME} (x, k2) p = Relu (h)"
    a = f"{start} c = Conv {SAME} (p, k1, shift) y = Tanh (c)"
    b = f"""{start} c = Conv {SAME} (p, k1) n = BatchNormalization (c, scale, shift, mean, var)
        y = Tanh (n)"""
    assert named(gt.diff(model(a, **FOLDED), model(b.replace("Relu", "Identity")), IMAGE)) == ["p"]


def test_a_lost_activation_with_two_readers_is_one_culprit_whatever_the_pooling_is_called():
    body = f"c = Conv {SAME} (x, k1) r = Relu (c) p = GlobalAveragePool (r) y = Mul (r, p)"
    a = model(body.replace("GlobalAveragePool (r)", "ReduceMean (r, area)"), area=np.array([2, 3]))
    assert named(gt.diff(a, model(body.replace("Relu", "Identity")), IMAGE)) == ["r"]


def test_a_transposed_first_kernel_is_not_hidden_by_transposing_the_image():
    ends = "(float[N,6,6,4] pixels) => (y)"
    b = model(
        f"x = Transpose <perm = [0, 3, 1, 2]> (pixels) {CNN}", ends=ends, k1=K["k1"].swapaxes(2, 3)
    )
    found = gt.diff(model(CNN), b, IMAGE)
    assert named(found) == ["c"]
    assert found.culprits[0].cause == "the weight is transposed on axes 2 and 3"


def test_local_and_total_errors_and_effects_are_what_numpy_gives():
    w1, w2, w3 = W["w1"], W["w2"], W["w3"]
    v1, v3 = w1 + randn(8, 8, seed=8) / 1000, w3 + randn(8, 8, seed=9) / 2000

    def hidden(w):
        return np.maximum(np.tanh(X @ w) @ w2, 0)

    found = gt.diff(model(MLP), model(MLP, w1=v1, w3=v3), X)
    pairs, y = {pair.tensor: pair for pair in found.pairs}, hidden(w1) @ w3
    assert pairs["y"].local_error == pytest.approx(relative_error(hidden(w1) @ v3, y), rel=1e-2)
    assert pairs["s"].total_error == pytest.approx(relative_error(hidden(v1), hidden(w1)), rel=1e-2)
    assert pairs["s"].local_error < 1e-6
    miss = hidden(v1) @ v3 - y
    assert found.output_error == pytest.approx(relative_error(y + miss, y), rel=1e-2)
    shares = {"h": hidden(v1) @ w3 - y, "y": hidden(w1) @ v3 - y}
    shares = {node: np.vdot(part, miss) / np.vdot(miss, miss) for node, part in shares.items()}
    assert {c.node: c.effect for c in found.culprits} == pytest.approx(shares, abs=0.01)
    assert named(found) == sorted(shares, key=shares.get, reverse=True)


def test_a_large_error_that_the_outputs_hardly_feel_is_found_and_ranked_last():
    body = """p = MatMul (x, w1) q = MatMul (x, w2) f = Mul (p, eps) y = Add (f, q)"""
    found = gt.diff(model(body), model(body, w1=-W["w1"], w2=W["w2"] * 1.01), X)
    assert named(found) == ["q", "p"]
    assert found.culprits[1].local_error > 100 * found.culprits[0].local_error


def test_inputs_and_outputs_may_be_renamed_and_laid_out_anew():
    ends = "(float[N,6,6,4] pixels) => (scores)"
    body = f"""x = Transpose <perm = [0, 3, 1, 2]> (pixels) {CNN}
        scores = Transpose <perm = [0, 2, 3, 1]> (y)"""
    assert gt.diff(model(CNN), model(body, ends=ends), IMAGE).match
    assert named(gt.diff(model(CNN), model(body, ends=ends, k2=-K["k2"]), {"x": IMAGE})) == ["d"]


def test_half_precision_is_held_to_its_own_noise():
    halves = {name: w.astype(np.float16) for name, w in W.items()}
    ends = "(float16[N,8] x) => (y)"
    assert gt.diff(model(MLP), model(MLP, ends=ends, **halves), X).match
    halves["w2"] = halves["w2"] * np.float16(1.05)
    assert named(gt.diff(model(MLP), model(MLP, ends=ends, **halves), X)) == ["u"]


def test_the_fused_form_matches_and_has_fewer_tensors():
    found = gt.diff(model(NORMED), model(NORMED), IMAGE, fused=True)
    assert found.match
    assert found.unpaired_a == ["c", "n"]


def test_a_lost_node_with_two_readers_is_one_culprit():
    body = "h = MatMul (x, w1) r = Tanh (h) u = MatMul (r, w2) y = Add (u, r)"
    [culprit] = gt.diff(
        model(body), model("h = MatMul (x, w1) u = MatMul (h, w2) y = Add (u, h)"), X
    ).culprits
    assert "lacks the Tanh" in culprit.cause


def test_a_lost_output_is_drift():
    found = gt.diff(model(MLP + " z = Exp (y)", ends="(float[N,8] x) => (y, z)"), model(MLP), X)
    assert not found.match
    assert "'z'" in found.verdict


def test_the_verdict_says_when_little_pairs_up():
    other = """a = Sin (x) c = Concat <axis = 0> (a, x) d = Cos (c) e = Exp (d) f = Abs (e)
        y = ReduceMax (f, last)"""
    found = gt.diff(model(MLP), model(other), X)
    assert not found.match
    assert "Too little pairs up" in found.verdict


def test_a_map_overrides_the_alignment(tmp_path):
    a, b = model(MLP), model(MLP)
    (tmp_path / "map.txt").write_text("# A, B\nh u\n")
    found = gt.diff(a, b, X, map=tmp_path / "map.txt")
    assert ("h", "u") in [(pair.reference, pair.tensor) for pair in found.pairs]
    assert not found.match
    assert gt.diff(a, b, X, map={"r": None}).unpaired_a == ["r"]
    with pytest.raises(gt.NotFoundError, match="'nope'"):
        gt.diff(a, b, X, map={"h": "nope"})


def test_a_data_set_is_searched_for_the_batch_that_shows_the_bug():
    data = randn(40, 8)
    data[29] *= 100
    body = "h = MatMul (x, w1) r = Relu (h) y = MatMul (r, w2)"
    clipped = model(
        body.replace("Relu (h)", "Clip (h, low, high)"), low=np.float32(0), high=np.float32(6)
    )
    assert gt.diff(model(body), clipped, data[:8]).match
    found = gt.diff(model(body), clipped, gt.dataset(data))
    assert named(found) == ["r"]
    hidden = np.maximum(data @ W["w1"], 0)
    expected = relative_error(np.minimum(hidden, 6) @ W["w2"], hidden @ W["w2"])
    assert found.output_error == pytest.approx(expected, rel=1e-4)


def test_a_fixed_batch_of_one_takes_several_samples():
    body = "f = Reshape (x, size) " + MLP.replace("(x,", "(f,")
    b = model(body, ends="(float[1,8] x) => (y)", size=np.array([1, 8]), w2=-W["w2"])
    assert named(gt.diff(model(MLP), b, X)) == ["u"]
    assert named(gt.diff(model(MLP), b)) == ["u"]


def twins(batch):
    """A network and a port of it with two bugs, which take `batch` samples."""
    ends = f"(float[{batch},8] x) => (y)"
    return model(MLP, ends=ends), model(MLP, ends=ends, w1=W["w1"].T, w3=W["w3"] * 1.5)


@pytest.mark.parametrize("count", [3, 5, 9])
@pytest.mark.parametrize(("size_a", "size_b"), [(4, 4), ("N", 4), (4, "N")])
def test_the_padding_of_a_fixed_batch_is_not_in_the_output_error(count, size_a, size_b):
    x = randn(count, 8, seed=7)
    expected = np.maximum(np.tanh(x @ W["w1"]) @ W["w2"], 0) @ W["w3"]
    ported = np.maximum(np.tanh(x @ W["w1"].T) @ W["w2"], 0) @ W["w3"] * 1.5
    found = gt.diff(twins(size_a)[0], twins(size_b)[1], gt.dataset(x))
    error = np.linalg.norm(ported - expected) / np.linalg.norm(expected)
    assert found.output_error == pytest.approx(error, rel=1e-4)


def test_a_fixed_batch_gives_the_errors_and_effects_of_its_dynamic_twin():
    def figures(found):
        errors = [(pair.total_error, pair.local_error) for pair in found.pairs + found.outputs]
        return [*np.ravel(errors), *(culprit.effect for culprit in found.culprits)]

    fixed, dynamic = (gt.diff(*twins(batch), gt.dataset(X[:3])) for batch in (8, "N"))
    assert named(fixed) == named(dynamic)
    assert sorted(named(fixed)) == ["h", "y"]
    assert figures(fixed) == pytest.approx(figures(dynamic), rel=1e-4, abs=1e-6)
    assert fixed.notes == dynamic.notes


def test_a_note_names_the_tensors_whose_padding_cannot_be_left_out():
    body = "h = MatMul (x, w1) y = ReduceMean (h, first)"
    ends, first = "(float[4,8] x) => (y)", np.array([0])
    a, b = (model(body, ends=ends, first=first, w1=w) for w in (W["w1"], W["w2"]))
    assert any(note.endswith("the copies: y.") for note in gt.diff(a, b, gt.dataset(X[:3])).notes)


def test_assert_same_names_the_culprit_unless_a_tolerance_allows_it():
    a, b = model(MLP), model(MLP, w3=W["w3"] * 1.01)
    assert gt.testing.assert_same(a, a, X).match
    with pytest.raises(AssertionError, match=r"scaled by 1\.01"):
        gt.testing.assert_same(a, b, X)
    assert gt.testing.assert_same(a, b, X, tolerance=0.011).culprits
    with pytest.raises(AssertionError, match="beyond the tolerance"):
        gt.testing.assert_same(a, b, X, tolerance=0.009)


def channels_last():
    """A network as Keras writes it: each bias is a node, and only Conv has channels first."""
    there, back = "Transpose <perm = [0, 3, 1, 2]>", "Transpose <perm = [0, 2, 3, 1]>"
    return f"""t = {there} (x) c = Conv <pads = [0, 0, 2, 2]> (t, k1) u = {back} (c)
        a = Add (u, shift) n = Mul (a, scale) r = Relu (n) v = {there} (r)
        d = Conv {SAME} (v, k2) w = {back} (d) m = Add (w, mean) f = Flatten (m)
        p = MatMul (f, wide) y = Add (p, b)"""


@pytest.mark.parametrize(
    ("pads", "reordered", "culprits"),
    [("0, 0, 2, 2", True, []), ("1, 1, 1, 1", True, ["c"]), ("0, 0, 2, 2", False, ["y"])],
)
def test_a_port_from_channels_last_is_followed_where_all_sizes_are_equal(pads, reordered, culprits):
    wide, x = randn(64, 8, seed=7), randn(2, 4, 4, 4)
    a = model(channels_last(), ends="(float[N,4,4,4] x) => (y)", wide=wide)
    if reordered:
        wide = wide.reshape(4, 4, 4, 8).transpose(2, 0, 1, 3).reshape(64, 8)
    body = f"""t = Transpose <perm = [0, 3, 1, 2]> (x) c = Conv <pads = [{pads}]> (t, k1, shift)
        n = Mul (c, column) r = Relu (n) d = Conv {SAME} (r, k2, mean) f = Flatten (d)
        y = Gemm (f, wide, b)"""
    column = K["scale"][:, None, None]
    b = model(body, ends="(float[N,4,4,4] x) => (y)", wide=wide, column=column)
    found = gt.diff(a, b, x)
    assert named(found) == culprits
    assert all(("pads" if reordered else "another order") in c.cause for c in found.culprits)


def branched(condition, inner):
    """MLP with its middle in a branch of a branch."""
    return f"""h = MatMul (x, w1) {condition} s = If (c) <
        then_branch = outer () => (o) {{ r = Tanh (h) o = If (c) <
            then_branch = inner () => (i) {{ u = MatMul (r, w2) i = {inner} (u) }},
            else_branch = never () => (n) {{ n = Neg (r) }}> }},
        else_branch = other () => (e) {{ e = Abs (h) }}> y = MatMul (s, w3)"""


def test_the_steps_of_the_branch_that_runs_are_compared_one_by_one():
    condition, limit = "size = Size (x) c = Greater (size, few)", np.array(16)
    right = model(branched(condition, "Relu"), few=limit)
    wrong = model(branched(condition, "Elu"), few=limit, w2=W["w2"].T)
    assert gt.diff(model(MLP), right, X).unpaired_a == []
    for reference in (model(MLP), right):
        assert {c.tensor for c in gt.diff(reference, wrong, X).culprits} == {"u", "i"}
    assert gt.diff(right, wrong, X[:1]).match


def test_a_branch_that_an_earlier_error_leads_into_is_not_blamed():
    body = branched("sum = ReduceSum <keepdims = 0> (h) c = Greater (sum, eps)", "Relu")
    assert named(gt.diff(model(body), model(body, w1=-W["w1"]), X)) == ["h"]
