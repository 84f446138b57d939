"""Formulas that are written out in small operators, matched exactly and nearly."""

import numpy as np
import pytest

import graphtap as gt
from graphtap.graph import patterns, topology
from harness.onnx_models import parse

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "root": 2**0.5, "eps": 0.125}
WEIGHTS = {name: np.float32(n) for name, n in NUMBERS.items()} | {"last": np.array([-1])}
GELU = "t = Div(x, root) e = Erf(t) g = Add(one, e) p = Mul(g, x) y = Mul(p, half)"
RMS = "q = Pow(d, two) v = ReduceMean(q, last) w = Add(v, eps) s = Sqrt(w) y = Div(d, s)"
NORM = f"m = ReduceMean(x, last) d = Sub(x, m) {RMS}"


def values(body):
    text = f"g (float[n,4] x, float[n,4] z) => (y) {{ {body} }}"
    return gt.load(parse(text, 21, WEIGHTS)).source.values


def nodes(body):
    return [value.producer() for value in values(body).values() if value.producer()]


def test_a_match_names_its_tensors_and_numbers_whatever_the_order_of_operands():
    found = values(GELU)
    match = next(patterns.matches(patterns.SCALED_GELU, found["p"]))
    assert [match[name].name for name in ("x", "argument", "gate")] == ["x", "t", "g"]
    assert [node.op_type for node in match.nodes] == ["Mul", "Add", "Erf", "Div"]
    assert (match.factor("slope"), match.factor("outer")) == pytest.approx((0.5**0.5, 1))
    assert next(patterns.matches(patterns.LAYER_NORM, values(NORM)["y"])).number("epsilon") == 0.125


@pytest.mark.parametrize(
    ("pattern", "body", "expected"),
    [
        (patterns.SILU, "s = Sigmoid(x) y = Mul(s, x)", True),
        (patterns.SILU, "s = Sigmoid(z) y = Mul(s, x)", False),
        (patterns.LAYER_NORM, NORM.replace("Sub(x, m)", "Sub(m, x)"), False),
        (patterns.SELF_GATED, "p = Softplus(x) t = Tanh(p) y = Mul(x, t)", True),
        (patterns.SELF_GATED, "t = Tanh(x) g = Add(t, one) h = Mul(x, half) y = Mul(h, g)", True),
        (patterns.SELF_GATED, "t = Tanh(z) y = Mul(x, t)", False),
    ],
)
def test_a_name_in_a_formula_stands_for_one_tensor(pattern, body, expected):
    assert any(patterns.matches(pattern, values(body)["y"])) is expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (GELU, "GELU"),
        (NORM, "LAYER_NORM"),
        (RMS.replace("(d", "(x"), "RMS_NORM"),
        ("y = Erf(x)", ""),
    ],
)
def test_a_layer_resembles_only_its_own_formula(body, expected):
    names, ops = ("GELU", "TANH_GELU", "LAYER_NORM", "RMS_NORM"), [n.op_type for n in nodes(body)]
    assert [n for n in names if patterns.resembles(getattr(patterns, n), ops)] == expected.split()


@pytest.mark.parametrize(
    ("pattern", "body", "expected"),
    [
        (patterns.GELU, GELU, []),
        (patterns.LAYER_NORM, NORM, []),
        (patterns.GELU, GELU.replace("(one, e)", "(two, e)"), ["has the constant 2"]),
        (patterns.GELU, GELU.replace("Erf", "Tanh"), ["is Tanh"]),
        (patterns.RMS_NORM, NORM, ["is Sub"]),
        (
            patterns.LAYER_NORM,
            NORM.replace("(d, two)", "(two, d)"),
            ["has the constant 2 as its first input"],
        ),
    ],
)
def test_deviations_name_what_the_formula_lacks(pattern, body, expected):
    found = [patterns.deviations(pattern, n, topology.inputs_of(n)) for n in nodes(body)]
    assert [text for texts in found for text in texts] == expected
