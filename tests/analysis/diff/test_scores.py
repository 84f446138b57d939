"""What is judged, and by which metric, against formulas in NumPy and SciPy."""

import numpy as np
import onnx
import pytest
from scipy import special

import graphtap as gt
from graphtap.analysis.diff.scoring.metrics import ClassScores
from graphtap.errors import InputError, NotFoundError
from graphtap.graph.scores import ScoreKind
from harness.onnx_models import parse, randn, relative_error, run_plain
from tests.analysis.diff.test_ports import MLP, W, X, model, named

MANY = randn(32, 8, seed=9)
BOXES = "p = MatMul (x, w1) q = Sigmoid (p) boxes = Mul (q, size)"
SCORES = "c = MatMul (x, w2) scores = Sigmoid (c)"
HEAD = f"{BOXES} {SCORES} y = Concat <axis = 1> (boxes, scores)"


def head(body=HEAD, **weights):
    return model(body, size=np.float32(640), **weights)


def output(proto, x):
    return run_plain(proto, {"x": x})["y"]


def scored(a, b, **options):
    """The comparison of two recordings of an output."""
    return gt.diff({"y": np.float32(a)}, {"y": np.float32(b)}, **options)


@pytest.mark.parametrize(
    ("ending", "name"),
    [
        ("y = Identity (j)", "y[:, 8:16]"),
        ("u = Unsqueeze (j, last) y = Transpose <perm = [0, 2, 1]> (u)", "y[:, :, 8:16]"),
    ],
)
@pytest.mark.parametrize("x", [X[:1], MANY])
def test_a_branch_of_a_concat_is_judged_alone(ending, name, x):
    body = f"{HEAD.replace('y =', 'j =')} {ending}"
    a, b = head(body), head(body, w2=W["w2"].T)
    found = gt.diff(a, b, x, tolerance=0.01)
    expected, actual = (output(m, x).reshape(len(x), 16) for m in (a, b))
    assert found.output_error == pytest.approx(relative_error(actual, expected), rel=1e-4)
    assert found.output_error < 0.01
    assert found.score == pytest.approx(relative_error(actual[:, 8:], expected[:, 8:]), rel=1e-4)
    assert found.verdict.startswith(f"Drift: {name} differs")


def spoiled(scales, wrong, rows=64):
    a = randn(rows, len(scales)) * np.float32(scales)
    b = a.copy()
    b[:, wrong] = 0
    return a, b


@pytest.mark.parametrize(
    ("scales", "wrong", "name"),
    [
        ([300] * 4 + [0.5] * 4, slice(4, 8), "y[:, 4:8]"),
        ([1e4, 1, 1e4], [1], "y[:, 1]"),
        ([1, 1e3] * 3, [0, 2, 4], "y[:, [0, 2, 4]]"),
        ([1] * 5 + [500] + [1] * 10, [0, 1, 2, 3], "y without [:, [5]]"),
    ],
)
def test_channels_with_a_scale_of_their_own_are_judged_alone(scales, wrong, name):
    found = scored(*spoiled(scales, wrong), tolerance=0.05)
    assert (found.match, found.scores[0].name) == (False, name)


def test_scales_that_fall_without_a_gap_hide_nothing():
    assert not scored(*spoiled(np.geomspace(1e3, 0.1, 40), slice(25, 40)), tolerance=0.05).match


def healthy_outputs(seed):
    random = np.random.default_rng(seed)
    for rows, columns in [(1, 10), (1, 1000), (2, 4), (8, 10), (64, 100)]:
        normal = random.standard_normal((rows, columns))
        yield normal
        yield special.softmax(4 * normal, 1)
        yield special.expit(2 * normal + random.uniform(-9, 1, columns))
        # Samples that are nearly alike, as an untrained network gives them.
        yield random.standard_normal(columns) + normal / 100
        yield np.maximum(normal + random.uniform(-2.5, 1, columns), 0)
        for odd in (0, 1e-6 * normal[:, 0], 0.01 + 1e-6 * normal[:, 0]):
            yield np.column_stack([normal, np.broadcast_to(odd, rows)])


@pytest.mark.parametrize("seed", range(4))
def test_small_channels_that_say_nothing_raise_no_alarm(seed):
    for a in healthy_outputs(seed):
        step = (a.max() - min(a.min(), 0)) / 255 or 1
        b = np.round(a / step) * step
        assert scored(a, b).score <= max(2 * relative_error(b, a), 0.05), a


def test_scores_that_no_input_sets_off_are_no_evidence():
    body = HEAD.replace("c = MatMul (x, w2)", "c = Gemm (x, w2, low)")
    a, b = (head(body, low=np.full(8, low, "f")) for low in (-12, -30))
    assert gt.diff(a, b, X, tolerance=0.05).verdict.startswith("Inconclusive: these inputs give no")
    assert gt.diff(a, a, X, tolerance=0.05).match
    assert not gt.diff(a, head(body, low=np.zeros(8, "f")), X, tolerance=0.05).match


def kl(a, b):
    return special.rel_entr(special.softmax(a, -1), special.softmax(b, -1)).sum(-1).mean()


def cosine(a, b):
    return np.mean(1 - (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))


def top1(a, b):
    return np.mean(a.argmax(-1) != b.argmax(-1))


def absolute(a, b):
    return np.abs(a - b).mean()


FORMULAS = [("error", lambda a, b: relative_error(b, a)), ("cosine", cosine), ("kl", kl)]
FORMULAS += [("top1", top1), (absolute, absolute)]


@pytest.mark.parametrize(("metric", "formula"), FORMULAS)
@pytest.mark.parametrize("batch", ["N", "5"], ids=["any batch", "fixed batch"])
def test_each_metric_is_its_formula_over_all_samples(metric, formula, batch):
    wrong = {"w2": W["w2"] + randn(8, 8, seed=7) / 6}
    expected = formula(output(model(MLP), MANY), output(model(MLP, **wrong), MANY))
    ends = f"(float[{batch},8] x) => (y)"
    sides = model(MLP, ends=ends), model(MLP, ends=ends, **wrong)
    data = gt.dataset(MANY, batch_size=7)
    found = gt.diff(*sides, data, metric=metric, tolerance=1.01 * expected)
    assert found.match
    assert found.score == pytest.approx(expected, rel=1e-4)
    assert not gt.diff(*sides, data, metric=metric, tolerance=0.99 * expected).match


def test_logits_get_top1_agreement_and_kl_divergence():
    a, b = model(MLP), model(MLP, w2=W["w2"].T)
    expected, actual = output(a, MANY), output(b, MANY)
    [score] = gt.diff(a, b, MANY).scores
    assert score.top1_agreement == pytest.approx(1 - top1(expected, actual))
    assert score.kl_divergence == pytest.approx(kl(expected, actual), rel=1e-4)
    ending = MLP.replace("y =", "z =") + " y = Softmax (z)"
    [score] = gt.diff(model(ending), model(ending, w2=W["w2"].T), MANY).scores
    assert score.kl_divergence == pytest.approx(kl(expected, actual), rel=1e-4)


def test_a_metric_that_a_fault_does_not_move_is_a_match():
    a, b = model(MLP), model(MLP, w3=W["w3"] * 2)
    assert [gt.diff(a, b, X, metric=m).match for m in ("cosine", "top1", "kl")] == [1, 1, 0]


@pytest.mark.parametrize(
    "on",
    ["y[:, :8]", lambda m: m["y"][:, :8], "boxes", ["y[:, 0:4]", "np.log(y[:, 4:8])"]],
    ids=["text", "expression", "inner tensor", "list"],
)
def test_on_decides_the_verdict_and_the_effects(on):
    a = gt.load(head())
    on = on(a) if callable(on) else on
    assert gt.diff(a, head(w2=W["w2"].T), X, on=on).match
    both = head(w1=W["w1"] * np.float32(1.01), w2=W["w2"].T)
    assert named(gt.diff(a, both, X)) == ["c", "p"]
    found = gt.diff(a, both, X, on=on)
    assert [(c.node, c.effect) for c in found.culprits] == [("p", 1), ("c", 0)]
    assert "with 1 culprit" in found.verdict


def test_on_reaches_a_port_with_other_names_and_layout():
    port = HEAD.replace("y =", "j =") + " out = Transpose (j)"
    b = model(port, ends="(float[N,8] x) => (out)", size=np.float32(640), w2=W["w2"].T)
    expected, actual = output(head(), X), run_plain(b, {"x": X})["out"].T
    error = relative_error(actual[:, 8:], expected[:, 8:])
    for a in (head(), {"x": X, "y": expected}):
        for on in ("y[:, 8:]", "out[8:]"):
            assert gt.diff(a, b, X, on=on).output_error == pytest.approx(error, rel=1e-4)


def test_effects_follow_the_metric():
    body = "h = MatMul (x, w1) u = Add (h, b) y = Add (u, g)"
    # A shift of all logits is the larger error, and changes no probability.
    a, b = model(body), model(body, b=W["b"] + 3, g=W["g"] + randn(8) / 2)
    assert named(gt.diff(a, b, MANY)) == ["u", "y"]
    for metric in ("kl", "top1", lambda a, b: np.abs(np.diff(a - b)).mean()):
        found = gt.diff(a, b, MANY, metric=metric)
        assert (named(found), found.culprits[0].effect) == (["y", "u"], pytest.approx(1, abs=1e-3))


@pytest.mark.parametrize("how", ["arrays", "generator"])
def test_effects_are_from_all_samples(how):
    body = "p = MatMul (x, first) q = MatMul (x, second) y = Add (p, q)"
    first, second = (np.diag(np.float32(x)) for x in ([1] + [0] * 7, [0] + [1] * 7))
    a, b = (
        model(body, first=first, second=second),
        model(body, first=first * 2, second=second * 1.5),
    )
    # Only the worst batch sets off the first fault, and only the others the second.
    x = np.concatenate([np.ones((2, 8)) @ first, np.ones((12, 8)) @ second]).astype("f")
    data = gt.dataset(x, batch_size=2) if how == "arrays" else iter(np.split(x, 7))
    squares = {"q": 0.25 * 12 * 7, "p": 2.0}
    effects = {culprit.node: culprit.effect for culprit in gt.diff(a, b, data).culprits}
    assert effects == pytest.approx({n: x / sum(squares.values()) for n, x in squares.items()})
    assert list(effects) == ["q", "p"]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"on": "nothing"}, NotFoundError, "nothing"),
        ({"on": 3}, InputError, "an output's name"),
        ({"on": "w1 * 2"}, InputError, "constant"),
        ({"metric": "psnr"}, InputError, "cosine"),
        ({"metric": lambda a, b: None}, InputError, "must return a number"),
        ({"metric": "kl"}, InputError, "Name the scores"),
    ],
)
def test_a_bad_choice_is_an_error(options, error, words):
    with pytest.raises(error, match=words):
        gt.diff(head(), head(), X, **options)


DECODER = """g (float[N,T,8] x, float[N,1,P,8] past_0) => (logits, present_0) <int64[1] one = {1}> {
    k = MatMul (x, w1) u = Unsqueeze (k, one) present_0 = Concat <axis = 2> (past_0, u)
    logits = MatMul (x, w2) }"""


def decoded(tolerance, **changes):
    feeds = {"x": randn(1, 3, 8), "past_0": np.zeros((1, 1, 0, 8), "f")}
    sides = (parse(DECODER, weights=W | own) for own in ({}, changes))
    return gt.diff(*sides, feeds, tolerance=tolerance)


def test_a_cache_is_no_headline():
    found = decoded(0.1, w1=W["w1"] * np.float32(1.3), w2=W["w2"] * np.float32(1.01))
    assert (found.match, found.caches) == (True, ["present_0"])
    assert found.verdict.startswith("Match: logits differs by 1%")
    assert found.output_error == pytest.approx(0.01, rel=1e-3)
    assert decoded(3, w2=-W["w2"]).verdict.endswith("The next token changes.")
    assert "next step will be wrong" in decoded(0.1, w1=-W["w1"]).verdict


def test_padding_is_not_judged():
    text = """g (float[N,T,8] x, float[N,T] attention_mask) => (y) <int64[1] last = {-1}> {
        m = Unsqueeze (attention_mask, last) k = Mul (x, m) %s }"""
    a, b = (parse(text % end) for end in ("y = Identity (x)", "y = Identity (k)"))
    feeds = {"x": randn(2, 3, 8), "attention_mask": np.float32([[1, 1, 1], [1, 0, 0]])}
    found = gt.diff(b, a, feeds, tolerance=0)
    assert found.match
    assert found.output_error > 0.1


LOG = "l = Log (x) h = MatMul (l, w1) y = Tanh (h)"


@pytest.mark.parametrize("tolerance", [None, 0.1])
@pytest.mark.parametrize(
    ("x", "words"), [(-np.ones((2, 8), "f"), "NaN"), (np.ones((0, 8), "f"), "empty")]
)
def test_no_evidence_is_no_match(x, words, tolerance):
    found = gt.diff(model(LOG), model(LOG, w1=W["w1"].T), x, tolerance=tolerance)
    assert not found.match
    assert found.verdict.startswith("Inconclusive") and words in found.verdict


def test_thin_evidence_shows_in_the_verdict():
    found = gt.diff(model(LOG), model(LOG), np.float32([[1] * 8, [2] * 8, [3] * 8, [-1] * 8]))
    assert found.match
    assert "25% of y is NaN" in found.verdict


@pytest.mark.parametrize("op", ["Log", "Acosh", "Asin"])
def test_other_synthetic_inputs_are_tried_first(op):
    body = LOG.replace("Log", op)
    assert gt.diff(model(body), model(body)).verdict.endswith("more than rounding.")
    assert named(gt.diff(model(body), model(body, w1=W["w1"].T))) == ["h"]


def test_the_dicts_of_a_zipmap_are_scores_of_classes():
    def classifier(weight):
        text = """<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
            g (float[N,8] x) => (seq(map(int64, float)) y) { h = MatMul (x, w) p = Softmax (h)
            y = ai.onnx.ml.ZipMap <classlabels_int64s = [5, 6, 7]> (p) }"""
        proto = onnx.parser.parse_model(text)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
        return proto

    weights = randn(8, 3), randn(8, 3) + randn(8, 3, seed=4) / 2
    p, q = (special.softmax(MANY @ weight, 1) for weight in weights)
    top1, kl = (gt.diff(*map(classifier, weights), MANY, metric=x).score for x in ("top1", "kl"))
    assert top1 == np.mean(p.argmax(1) != q.argmax(1)) > 0
    assert kl == pytest.approx(special.rel_entr(p, q).sum(1).mean(), rel=1e-3)


def test_class_numbers_have_no_kl_divergence():
    a = parse("g (float[N,8] x) => (int64[N,1] y) { y = ArgMax <axis = 1> (x) }", 18, {})
    with pytest.raises(InputError, match="y holds no scores"):
        gt.diff(a, a, MANY, metric="kl")


def test_rows_that_were_picked_in_another_order_get_advice_that_works():
    text = """g (float[N,8] x) => (float[N,3] y) { scores = Mul (x, w)
        top, places = TopK (scores, k) y = GatherElements <axis = 1> (x, places) }"""
    x = np.arange(1, 9, dtype=np.float32)[None]
    a, b = (
        parse(text, 18, {"k": np.array([3]), "w": (1 + randn(8, seed=seed) / 1000) / x})
        for seed in (1, 2)
    )
    found = gt.diff(a, b, x, tolerance=0.01)
    assert not found.match and found.verdict.endswith("give `--on scores`.")
    assert gt.diff(a, b, x, tolerance=0.01, on="scores").match


def test_a_score_that_overflows_does_not_count_as_agreement():
    reference = np.array([[2.0, 1.0], [2.0, 1.0]])
    scores = ClassScores(reference, np.array([[np.inf, np.inf], [3, 1]]), ScoreKind.LOGITS)
    assert scores.changed.tolist() == [True, False]
