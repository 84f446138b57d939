"""What the walk says when a gradient is missing or stops, and users' own rules."""

import numpy as np
import onnx
import pytest

import graphtap as gt
from graphtap.autodiff.registry import RULES, STAND_INS
from harness.finite_differences import VARIANTS, check_op
from harness.onnx_models import build, parse, randn

X = randn(2, 3) * 3


@pytest.fixture(autouse=True)
def own_rules():
    saved = dict(RULES), dict(STAND_INS)
    yield
    for table, content in zip((RULES, STAND_INS), saved, strict=True):
        table.clear()
        table.update(content)


def forget(*ops):
    for op in ops:
        RULES.pop(("", op), None)
        STAND_INS.pop(("", op), None)


def model(body, opset=18, **domains):
    return parse(f"g (float[N,3] x) => (float[] y) {{ {body} }}", opset, **domains)


def test_one_error_lists_every_operator_on_the_path_that_has_no_rule():
    forget("Sin", "Cos", "Tan", "Atan")
    text = """a = Sin(x)  aside = Tan(x)  n = Size(aside)
      y = Loop (n, , a) <body = b (int64 i, bool go, float[] h) => (bool on, float[] new) {
        on = Identity(go)  new = Cos(h)  unread = Atan(h) }>"""
    with pytest.raises(gt.GradientError, match=r"for Sin \(at .*\), Cos \(at .*@gt.rule") as error:
        gt.load(model(text)).tap("x", grad="y")
    assert "Tan" not in str(error.value) and "Atan" not in str(error.value)


def test_an_operator_before_the_selection_needs_no_rule():
    forget("Sin")
    result = gt.extract(model("a = Sin(x)  y = Mul(a, a)"), X, select="a", grad="y")
    np.testing.assert_allclose(result.grads["a"], 2 * np.sin(X), rtol=1e-5)


def test_an_operator_of_unknown_type_is_not_taken_for_a_stop():
    with pytest.raises(gt.GradientError, match=r"my.ops::Odd.*domain='my.ops'"):
        gt.load(model("a = my.ops.Odd(x)  y = Cast<to=1>(a)", my_ops=1)).tap("x", grad="y")


@pytest.mark.parametrize(
    ("op", "body"),
    [
        *((op, f"y = {op}(x)") for op in ("Round", "Floor", "Ceil", "Sign", "Hardmax")),
        ("ArgMax", "a = ArgMax(x)  y = Cast<to=1>(a)"),
        ("Cast", "a = Cast<to=6>(x)  y = Cast<to=1>(a)"),
        ("Greater", "z = Constant<value_float=0.0>()  a = Greater(x, z)  y = Cast<to=1>(a)"),
    ],
)
def test_a_note_says_where_the_gradient_stops(op, body):
    result = gt.extract(model(body), X, select="x", grad="y")
    np.testing.assert_array_equal(result.grads["x"], np.zeros_like(X))
    (note,) = result.notes
    assert f"stops at {op} node" in note


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(x)  f = Cast<to=1>(s)  r = Floor(f)  t = Cast<to=7>(r)  y = Reshape(x, t)",
        "aside = Round(x)  y = Identity(x)",
        "bad = IsNaN(x)  n = Neg(x)  y = Where(bad, n, x)",
    ],
)
def test_no_note_is_given_where_nothing_is_lost(body):
    result = gt.extract(model(body), X, grad="y")
    np.testing.assert_array_equal(result.grads["x"], np.ones_like(X))
    assert result.notes == []


def test_a_rule_can_pass_the_gradient_through_a_stop():
    gt.rule("Round")(lambda op, grad: grad)
    result = gt.extract(model("r = Round(x)  y = Mul(r, r)"), X, grad="y")
    np.testing.assert_array_equal(result.grads["x"], 2 * X.round())
    assert result.notes == []


def test_an_input_that_a_rule_leaves_out_gets_a_note():
    gt.rule("Mul")(lambda op, grad: grad * op[1])
    (note,) = gt.extract(model("a = Neg(x)  y = Mul(x, a)"), X, grad="y").notes
    assert "'a' at Mul node" in note


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda op, grad: np.ones(3), "returned ndarray, not a tensor"),
        (lambda op, grad: [1.0], "returned float, not a tensor"),
        (lambda op, grad: [grad, grad], "2 gradients for 1 inputs"),
        (lambda op, grad: grad.sum([0]), r"has shape \[3\]"),
        (lambda op: op.input, "positional argument"),
    ],
)
def test_a_malformed_rule_gets_a_clear_error(function, message):
    gt.rule("Sin")(function)
    with pytest.raises(gt.GradientError, match=f"rule for Sin failed.*{message}"):
        gt.extract(model("y = Sin(x)"), X, grad="y")


def test_a_rule_with_a_wrong_dynamic_size_fails_the_run():
    gt.rule("Sin")(lambda op, grad: grad.sum([0], keepdims=True))
    with pytest.raises(gt.GraphtapError):
        gt.extract(model("a = Sin(x)  y = Add(a, x)"), X, grad="y")


def test_a_rule_must_name_its_operator():
    with pytest.raises(gt.GradientError, match="names its operator"):
        gt.rule(lambda op, grad: grad)


CALLING = """g (float[N,3] x, bool c) => (float[] y) {
  a, b = my.Snap<gain=3.0>(x)  s = Add(a, b)
  y = If (c) <then_branch = t () => (float[] p) { p, unused = my.Snap(s) },
              else_branch = e () => (float[] q) { q = Identity(s) }> }
<domain: "my", opset_import: ["": 18]>
Snap <gain: float = 5.0> (v) => (snapped, same) {
  inner = Sin(v)  snapped = Round(inner)  same = Identity(v) }
"""


@pytest.mark.parametrize(("taken", "expected"), [(True, 25), (False, 5)])
def test_a_rule_takes_the_place_of_a_local_functions_body(taken, expected):
    @gt.rule("Snap", domain="my")
    def snap(op, first, second):
        return first * op.attr("gain") if second is None else first * op.attr("gain") + 2 * second

    result = gt.extract(parse(CALLING, my=1), {"x": X, "c": taken}, grad="y")
    np.testing.assert_array_equal(result.grads["x"], np.full_like(X, expected))
    inner = next(name for name in result.values if name.endswith("/inner"))
    assert inner not in result.grads
    (note,) = result.notes
    assert inner in note


def test_a_local_function_without_a_rule_is_differentiated_through_its_body():
    result = gt.extract(parse(CALLING, my=1), {"x": X, "c": False}, grad="y")
    np.testing.assert_array_equal(result.grads["x"], np.ones_like(X))
    assert "stops at Round" in result.notes[0]


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        ("Softsign", [X], {}),
        ("Elu", [X], {"alpha": 0.5}),
        ("MeanVarianceNormalization", [randn(2, 2, 2, 2)], {}),
        ("LayerNormalization", [X, randn(3)], {}),
        ("SoftmaxCrossEntropyLoss", [X, np.array([0, 2])], {}),
        ("AffineGrid", [randn(2, 2, 3), np.array([2, 1, 2, 3])], {}),
    ],
)
def test_a_standard_function_is_differentiated_through_its_body(op, inputs, options):
    forget(op)
    check_op(op, *inputs, variants=VARIANTS[:1], **options)


def test_a_long_chain_needs_no_recursion():
    nodes = [onnx.helper.make_node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in range(1501)]
    result = gt.extract(build(nodes, {"t0": [2, 3]}, ["t1501"]), X, select="t0", grad="t1501")
    np.testing.assert_array_equal(result.grads["t0"], -np.ones_like(X))
