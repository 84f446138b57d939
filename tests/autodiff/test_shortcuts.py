"""Written-out formulas, which the walk differentiates whole unless their parts are asked for."""

import re

import numpy as np
import onnx
import pytest

import graphtap as gt
from graphtap.autodiff.registry import RULES
from harness.finite_differences import VARIANTS, check_model
from harness.onnx_models import parse, randn

X = randn(2, 3, 3)
NUMBERS = {"half": 0.5, "one": 1, "two": 2, "root": 2**0.5, "eps": 0.1}
WEIGHTS = {name: np.float32(n) for name, n in NUMBERS.items()} | {"last": np.array([-1])}
GATE = "t = Div(x, root) inner = Erf(t) g = Add(inner, one)"
NORM = """m = ReduceMean(x, last) d = Sub(x, m) inner = {square} v = ReduceMean(inner, last)
  w = Add(v, eps) s = Sqrt(w) y = Div(d, s)"""
WHOLE = {
    "gelu": f"{GATE} p = Mul(x, g) y = Mul(p, half)",
    "gelu of half x": f"{GATE} h = Mul(x, half) y = Mul(h, g)",
    "gelu of half the gate": f"{GATE} h = Mul(half, g) y = Mul(h, x)",
    "norm": NORM.format(square="Pow(d, two)"),
    "norm by product": NORM.format(square="Mul(d, d)"),
    "attention": "v = Tanh(x) inner = Softmax(x) y = MatMul(inner, v)",
}
OTHERS = {
    "another gate": "t = Div(x, root) e = Erf(t) g = Add(e, two) y = Mul(x, g)",
    "another tensor": f"{GATE} z = Tanh(x) y = Mul(z, g)",
    "a divided number": "t = Div(root, x) e = Erf(t) g = Add(e, one) y = Mul(x, g)",
    "a gate that is read twice": f"{GATE} p = Mul(x, g) y = Sub(p, g)",
    "fourth powers": "four = Add(two, two) " + NORM.format(square="Pow(d, four)"),
    "another axis": "v = Tanh(x) p = Softmax<axis=1>(x) y = MatMul(p, v)",
    "values of the logits": "p = Softmax(x) y = MatMul(p, x)",
    "values of more axes": "u = Tanh(x) first = Constant<value_ints=[1]>() v = Unsqueeze(u, first)"
    " p = Softmax(x) y = MatMul(p, v)",
}


def model(body):
    proto = parse(f"g (float[n,3,3] x) => (float[] y) {{ {body} }}", 21, WEIGHTS)
    # As layers of their own, the readers of x would each have to send back their own part.
    for k, node in enumerate(proto.graph.node):
        node.name = f"/layer/{node.op_type}_{k}"
    return proto


@pytest.mark.parametrize("name", [*WHOLE, *OTHERS])
def test_gradients_match_differences(name):
    check_model(model((WHOLE | OTHERS)[name]), {"x": X}, variants=VARIANTS[1:3])


@pytest.mark.parametrize("name", WHOLE)
def test_a_part_that_is_selected_has_its_gradient_and_only_then(name, tmp_path):
    grads, walked = [], []
    for select in (["x"], ["x", "inner"]):
        tap = gt.load(model(WHOLE[name])).tap(select, grad={"y": X[::-1]})
        tap.save(path := tmp_path / f"{len(select)}.onnx")
        names = [node.name for node in onnx.load(path).graph.node]
        walked.append(any(re.match("grad//layer/(Erf|Sqrt|Softmax)", n) for n in names))
        grads.append(tap(X).grads)
    assert walked == [False, True]
    assert grads[1]["inner"].any()
    np.testing.assert_allclose(grads[0]["x"], grads[1]["x"], atol=1e-5)


def test_a_constant_that_is_selected_has_its_gradient():
    grads = gt.extract(model(WHOLE["gelu"]), X, select=["x", "one"], grad="y").grads
    np.testing.assert_allclose(grads["one"], X.sum() / 2, 1e-5)


def test_a_users_rule_for_a_part_is_followed(monkeypatch):
    monkeypatch.setitem(RULES, ("", "Erf"), RULES["", "Erf"])
    gt.rule("Erf")(lambda op, grad: grad * 0)
    result = gt.extract(model(WHOLE["gelu"]), X, select="x", grad="y")
    np.testing.assert_allclose(result.grads["x"], result.outputs["y"] / X, atol=1e-6)
