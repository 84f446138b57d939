import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import graphtap as gt
from graphtap.formats.mxnet.attributes import Attributes
from graphtap.formats.mxnet.ops import RULES
from graphtap.formats.mxnet.params import plain_name
from graphtap.formats.mxnet.reading import SymbolReader
from graphtap.formats.mxnet.symbol import parse_symbol
from graphtap.formats.mxnet.writing import symbol_json
from harness.mxnet_files import IMAGES, WEIGHTS, checkpoint, classified, classifier, symbol
from tests.formats.mxnet.test_params import seeded


@pytest.mark.parametrize("key", ["param", "attr", "attrs"])
def test_every_generation_is_read(key, tmp_path):
    result = gt.extract(checkpoint(tmp_path, classifier(key), WEIGHTS), IMAGES)
    names = ["data", *(f"{n}_output" for n in ("conv", "bn", "relu", "fc", "prob"))]
    assert list(result.values) == names
    assert_allclose(result.outputs["prob_output"], classified(IMAGES), 1e-5)


def test_nodes_that_repeat_a_name_are_all_shown(tmp_path):
    document = symbol(("exp", "step", "data"), ("negative", "step", "step"))
    result = gt.extract(checkpoint(tmp_path, document), IMAGES)
    _, first, second = result.values.values()
    assert_allclose([first, second], [np.exp(IMAGES), -np.exp(IMAGES)], 1e-6)
    assert "renamed" in result.notes[0]


def test_a_long_chain_needs_no_recursion():
    steps = [("relu", f"n{i + 1}", f"n{i}") for i in range(5000)]
    assert len(parse_symbol(json.dumps(symbol(*steps)), "file").nodes) == 5000


@pytest.mark.parametrize("text", ["(3, 3)", "(3,3)", "[3, 3]", "(3L, 3L)", " (3, 3,) ", "3,3"])
def test_tuples_are_read_in_every_spelling(text):
    assert Attributes({"kernel": text}).integers("kernel") == [3, 3]


def changed(node, **fields):
    document = classifier()
    raw = next(raw for raw in document["nodes"] if raw["name"] == node)
    raw["attrs"] |= fields.pop("attrs", {})
    raw |= fields
    return json.dumps(document)


MALFORMED = {
    "is not valid JSON": json.dumps(classifier())[:-20],
    "not valid JSON": "[" * 100_000,
    "no list of nodes": '{"model_type": "bert"}',
    "is empty": "",
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1",
    "has no outputs": json.dumps(classifier() | {"heads": []}),
    "lacks an operator": changed("relu", op=None),
    "cycle through": changed("conv", inputs=[[9, 0, 0]]),
    "does not exist": changed("relu", inputs=[[99, 0, 0]]),
    "has no output 1": changed("relu", inputs=[[0, 1, 0]]),
    "declares 1,000,000,001 outputs": changed("relu", inputs=[[3, 10**9, 0]]),
    "are not text": changed("conv", attrs={"kernel": [1, 1]}),
    "'conv' has kernel=.*not made of whole numbers": changed("conv", attrs={"kernel": "(1+0, 1)"}),
    "'conv' has stride=.*not at least 1": changed("conv", attrs={"stride": "(0, 0)"}),
    "'relu' has act_type='swoosh'": changed("relu", attrs={"act_type": "swoosh"}),
    "'fc' lacks the attribute 'num_hidden'": changed("fc", attrs={"num_hidden": "None"}),
}


@pytest.mark.parametrize("words", MALFORMED)
def test_a_malformed_symbol_is_explained(words, tmp_path):
    path = checkpoint(tmp_path, {}, WEIGHTS)
    path.write_text(MALFORMED[words])
    with pytest.raises(gt.ModelError, match=words):
        gt.load(path)


@st.composite
def shuffled_graphs(draw):
    """Sums and differences of earlier nodes in any order, and the multiple of x that they give."""
    nodes, multiples = [{"op": "null", "name": "x", "inputs": []}], [1]
    for index in range(1, draw(st.integers(2, 8))):
        a, b = (draw(st.integers(0, index - 1)) for _ in range(2))
        op, sign = draw(st.sampled_from([("_Plus", 1), ("elemwise_add", 1), ("_sub", -1)]))
        nodes.append({"op": op, "name": draw(st.text("ab_", max_size=2)), "inputs": [a, b]})
        multiples.append(multiples[a] + sign * multiples[b])
    order = draw(st.permutations(range(len(nodes))))
    for node in nodes:
        node["inputs"] = [[order.index(i), 0, 0] for i in node["inputs"]]
    heads = [[order.index(len(nodes) - 1), 0, 0]]
    return json.dumps({"nodes": [nodes[i] for i in order], "heads": heads}), multiples[-1]


@seeded
@given(shuffled_graphs())
def test_order_and_names_do_not_change_a_graph(drawn):
    text, expected = drawn
    parsed = parse_symbol(text, "file")
    multiples = {"x": 1}
    for node in parsed.nodes:
        a, b = (multiples[name] for name in node.inputs)
        assert node.outputs[0] not in multiples
        multiples[node.outputs[0]] = {"elemwise_add": a + b, "elemwise_sub": a - b}[node.op]
    assert multiples[parsed.heads[0]] == expected
    assert parse_symbol(symbol_json(parsed), "file").nodes == parsed.nodes


KEYS = "kernel stride pad axis axes dim shape num_filter num_outputs begin end __dtype__ __shape__"
TEXTS = ["0", "-1", "2", "(2, 2)", "(0,)", "()", "None", "1e99", "nan", "99999999999", "(-4, -3)"]
CHANGES = st.one_of(
    st.tuples(st.just("op"), st.sampled_from([*sorted(RULES), "null", "Unknown"])),
    st.tuples(st.just("name"), st.sampled_from(["", "data", "fc_output", "a/b", 7])),
    st.tuples(st.just("inputs"), st.lists(st.tuples(st.integers(-1, 13), st.integers(0, 1)))),
    st.tuples(st.sampled_from(KEYS.split()), st.sampled_from(TEXTS)),
)


@settings(seeded, max_examples=120)
@given(st.lists(st.tuples(st.integers(0, 13), CHANGES), min_size=1, max_size=3), st.booleans())
def test_a_changed_symbol_gives_a_model_or_an_error(changes, weighted):
    document = classifier()
    for index, (key, value) in changes:
        raw = document["nodes"][index]
        (raw if key in raw else raw.setdefault("attrs", {}))[key] = value
    weights = {plain_name(name): array for name, array in WEIGHTS.items()} if weighted else None
    with contextlib.suppress(gt.GraphtapError):
        source = SymbolReader(parse_symbol(json.dumps(document), "file"), weights).read({})
        assert set(source.outline.tensors) <= set(source.values)
