"""The text form of expressions gives the trees that Python's syntax gives, and runs no code."""

import numpy as np
import pytest
from onnx import helper

import graphtap as gt
from graphtap.compiler.names import ModelNames
from harness.onnx_models import build, parse, randn

NAMES = ["x", "layer1.0.out", "/a/Relu_output_0", "in", "sum", "x.1", "a - b", "y[0]", "x*x"]
MODEL = gt.load(
    build([helper.make_node("Neg", ["x"], [n]) for n in NAMES[1:]], {"x": ["N", 4]}, NAMES[1:])
)
x, dotted, slashed, keyword, shadow, numbered = (MODEL[name] for name in NAMES[:6])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x[:, 3] - x[:, -1]", x[:, 3] - x[:, -1]),
        (" -x ** 2 / (1 + 2e-3) ", -(x**2) / 1.002),
        ("layer1.0.out.sum(axis=1, keepdims=True)", dotted.sum(axis=1, keepdims=True)),
        ("layer1.0.out.T @ x.1", dotted.T @ numbered),
        ("`/a/Relu_output_0` * 2", slashed * 2),
        ("'/a/Relu_output_0'.mean() + \"x\"", slashed.mean() + x),
        ('model["/a/Relu_output_0"][0]', slashed[0]),
        ("in + sum(sum)", keyword + np.sum(shadow)),
        ("np.linalg.norm(abs(x), axis=-1)", np.linalg.norm(abs(x), axis=-1)),
        ("where((x > 0) & ~(x >= 1), x, -inf)", np.where((x > 0) & ~(x >= 1), x, -np.inf)),
        ("einsum('ij,ik->jk', x, '/a/Relu_output_0')", np.einsum("ij,ik->jk", x, slashed)),
        ("softmax(x, 0) + x.log_softmax()", x.softmax(0) + x.log_softmax()),
        ("x.op('LeakyRelu', alpha=0.1)", x.op("LeakyRelu", alpha=0.1)),
        (
            "x.reshape(x.shape[0], 2, -1)[..., None, ::2]",
            x.reshape(x.shape[0], 2, -1)[..., None, ::2],
        ),
        ("concatenate([x, x], 1) / sqrt(4)", np.concatenate([x, x], 1) / 2.0),
        ("x.astype(float16)", x.astype(np.float16)),
        ("gt.grad(in ** 2, x) * x", gt.grad(keyword**2, x) * x),
        ("x - (x - x) - 2 ** -x + (-2) ** (x < 1)", x - (x - x) - 2**-x + (-2) ** (x < 1)),
    ],
)
def test_text_and_printed_formulas_give_the_same_tree(text, expected):
    names = ModelNames(MODEL.source)
    assert names.parse(text).key == expected.tree.key
    assert names.parse(str(expected)).key == expected.tree.key


@pytest.mark.parametrize("name", NAMES)
def test_a_name_is_a_name_before_it_is_a_formula(name):
    grads = gt.extract(MODEL, randn(2, 4), "x", grad=name).grads
    assert (grads["x"] == (1 if name == "x" else -1)).all()


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').mkdir('made')",
        "x.__class__",
        "x.tree",
        "x + open('made', 'w')",
        "[y for y in x]",
        "(lambda: x)()",
        "x if x else x",
        "x + f'{x}'",
        "x + 9 ** 9 ** 9",
        "x + 'a' * 9",
        "x + [0] * 99999999999",
        "x.sum(**{})",
        "x.sum(*[])",
        "x +",
        "x + 1 / 0",
        "x[",
        "1 + 2",
        "x + " + "-" * 5000 + "1",
        "(" * 300 + "x" + ")" * 300,
        "x + \0",
    ],
    ids=lambda text: text[:30].replace("\0", ""),
)
def test_anything_else_is_a_short_error(text, tmp_path):
    with pytest.raises(gt.GraphtapError) as raised:
        MODEL.tap({"result": text})
    assert len(str(raised.value)) < 600
    assert not list(tmp_path.iterdir())


def test_a_star_in_a_named_result_is_a_product_even_if_it_matches_a_tensor():
    model = gt.load(parse("g (float[2] h) => (float[2] h_2) { h_2 = Neg (h) }"))
    assert model.tap({"twice": "h*2"})(np.float32([1, 3])).values["twice"].tolist() == [2, 6]


def test_a_mask_prints_as_its_formula(cnn):
    assert str(cnn["logits"][cnn["logits"] > 0]) == "logits[logits > 0]"


@pytest.mark.parametrize(("text", "hinted"), [("2 * x/a/Relu", True), ("x / missing", False)])
def test_an_unquoted_path_gets_a_hint_on_backticks(text, hinted):
    with pytest.raises(gt.GraphtapError) as error:
        MODEL.tap({"result": text})
    assert ("use backticks: `x/a/Relu`" in str(error.value)) == hinted
