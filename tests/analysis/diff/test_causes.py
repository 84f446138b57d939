"""Causes that lie outside the paired tensors: indices, fused attributes and recorded weights."""

import os

import numpy as np
import pytest

import graphtap as gt
from harness.onnx_models import parse, randn, run_plain

X = randn(2, 6, 8)
NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": [3], "last": [-1], "first": [0], "far": 200}
WEIGHTS = {name: np.array(value) for name, value in NUMBERS.items()}
WEIGHTS |= {f"w{i}": randn(8, 8, seed=i) / 2 for i in range(4)}
WEIGHTS |= {
    "table": randn(300, 8),
    "nought": np.float32(0),
    "rates": randn(8) / 3,
    "gain": np.float32(20),
}


def model(body, outputs="y", opset=20, **weights):
    text = f"g (float[N,T,8] x) => ({outputs}) {{ {body} }}"
    proto = parse(text, opset, WEIGHTS | weights, com_microsoft=1)
    for node in proto.graph.node:
        node.name = node.output[0]
    return proto


H, LOOKUP = "h = MatMul (x, w0)", "e = Gather (table, i) y = Tanh (e)"
LENGTH = "s = Shape (x) n = Gather (s, one)"
ARGMAX = f"{H} a = ArgMax <axis = -1> (h) i = Squeeze (a, last) {LOOKUP}"
TOPK = f"{H} v, i = TopK (h, three) {LOOKUP}"
ROUNDED = f"{H} m = Mul (h, gain) r = Round (m) i = Cast <to = 7> (r) {LOOKUP}"
POSITIONS = f"""{H} k = Greater (h, nought) c = Cast <to = 7> (k) t = CumSum (c, one)
    i = Sub (t, one) {LOOKUP}"""
RANGE = f"{LENGTH} r = Range (zero, n, one) i = Add (r, two) e = Gather (table, i) y = Add (x, e)"
ROTARY = f"""{LENGTH} r = Range (zero, n, one) p = Add (r, one) f = Cast <to = 1> (p)
    u = Unsqueeze (f, last) a = Mul (u, rates) c = Cos (a) {H} q = Mul (h, c) y = Mul (q, c)"""
MASK = f"{H} k = Greater (h, nought) j = Not (k) u = Where (j, h, nought) y = Where (j, x, u)"
FIXED = f"r = Range (zero, two, one) i = Add (r, one) {H} y = Gather <axis = 1> (h, i)"
# A, what B has in the place of what, the culprit, and words of its cause.
INDICES = [
    (ARGMAX, "ArgMax", "ArgMin", "a", "is ArgMin where A has ArgMax"),
    (ARGMAX, "i = Squeeze (a,", "b = Add (a, one) i = Squeeze (b,", "b", "has Add, which A does"),
    (TOPK, "TopK", "TopK <largest = 0>", "v", "largest is 0, not 1"),
    (
        ROUNDED,
        "r = Round (m) i = Cast <to = 7> (r)",
        "i = Cast <to = 7> (m)",
        "i",
        "lacks the Round",
    ),
    (
        RANGE.replace("(r, two)", "(r, far)"),
        "e = Gather (table, i)",
        "b = Cast <to = 3> (i) l = Cast <to = 7> (b) e = Gather (table, l)",
        "b",
        "gives [-56, -55",
    ),
    (POSITIONS, "CumSum", "CumSum <exclusive = 1>", "t", "exclusive is 1, not 0"),
    (POSITIONS, "i = Sub (t, one)", "i = Identity (t)", "t", "lacks the Sub"),
    (POSITIONS, "(t, one)", "(one, t)", "i", "inputs in another order"),
    (POSITIONS, "Greater", "Less", "k", "is Less where A has Greater"),
    (
        RANGE,
        "(r, two)",
        "(r, one)",
        "i",
        "constant is 1, not 2; gives [1, 2, 3, 4] where A has [2,",
    ),
    (ROTARY, "(r, one)", "(r, two)", "p", "constant is 2, not 1"),
    (ROTARY, "Cos", "Sin", "c", "is Sin where A has Cos"),
    (MASK, "Not", "Identity", "k", "lacks the Not"),
    (FIXED, "(r, one)", "(r, two)", "i", "constant is 2, not 1"),
]


@pytest.mark.parametrize(
    ("body", "old", "new", "node", "cause"), INDICES, ids=[x[4] for x in INDICES]
)
def test_a_wrong_index_is_blamed_where_it_is_made(body, old, new, node, cause):
    [culprit] = gt.diff(model(body), model(body.replace(old, new)), X).culprits
    assert culprit.node == node
    assert cause in culprit.cause


def test_indices_that_are_an_output_too_give_one_culprit():
    a, b = (model(body, "y, i") for body in (ARGMAX, ARGMAX.replace("ArgMax", "ArgMin")))
    assert [culprit.node for culprit in gt.diff(a, b, X).culprits] == ["a"]


def test_indices_that_differ_are_not_blamed_for_a_wrong_table():
    b = model(RANGE.replace("(r, two)", "(r, one)"), table=2 * np.roll(WEIGHTS["table"], -1, 0))
    assert [culprit.node for culprit in gt.diff(model(RANGE), b, X).culprits] == ["e"]


def test_a_wrong_index_is_found_against_a_recording_that_holds_it():
    recorded = run_plain(model(POSITIONS, "h, t, i, e, y"), {"x": X})
    wrong = model(POSITIONS.replace("CumSum", "CumSum <reverse = 1>"))
    assert [culprit.node for culprit in gt.diff(recorded, wrong, X).culprits] == ["t"]


QKV = "q = MatMul (x, w0) k = MatMul (x, w1) v = MatMul (x, w2)"
ANGLES = np.arange(6)[:, None] * np.float32([1, 0.3])
FUSED_WEIGHTS = {
    "packed": np.concatenate([WEIGHTS[f"w{i}"] for i in range(3)], 1),
    "biases": np.zeros(24, np.float32),
    "lengths": np.int32([5, 5]),
    "total": np.array(6, np.int32),
    "cos": np.cos(ANGLES, dtype=np.float32),
    "sin": np.sin(ANGLES, dtype=np.float32),
    "ones": np.ones(8, np.float32),
    "tiny": np.float32(0.01),
}
FUSED = {
    "Attention": "f = com.microsoft.Attention <%s> (x, packed, biases)",
    "MultiHead": QKV + " f = com.microsoft.MultiHeadAttention <%s> (q, k, v)",
    "GroupQuery": QKV
    + ' f, pk, pv = com.microsoft.GroupQueryAttention <%s> (q, k, v, "", "", lengths, total)',
    "Rotary": H + " f = com.microsoft.RotaryEmbedding <%s> (h, first, cos, sin)",
    "Skip": H + " m = Mul (h, tiny) f = com.microsoft.SkipLayerNormalization <%s> (m, m, ones)",
}


def fused(operator, attributes):
    body = (FUSED[operator] % attributes).replace("<>", "")
    return model(f"{body} y = MatMul (f, w3)", **FUSED_WEIGHTS)


def written_out(heads=2, scale=None):
    """Attention in small operators."""
    body = f"""{QKV} q4 = Reshape (q, split) k4 = Reshape (k, split) v4 = Reshape (v, split)
        qt = Transpose <perm = [0, 2, 1, 3]> (q4) kt = Transpose <perm = [0, 2, 3, 1]> (k4)
        vt = Transpose <perm = [0, 2, 1, 3]> (v4) s = MatMul (qt, kt) z = Mul (s, scale)
        p = Softmax (z) o = MatMul (p, vt) ot = Transpose <perm = [0, 2, 1, 3]> (o)
        f = Reshape (ot, joined) y = MatMul (f, w3)"""
    shapes = {"split": np.array([0, 0, heads, -1]), "joined": np.array([0, 0, 8])}
    return model(body, scale=np.float32(scale or (8 / heads) ** -0.5), **shapes)


TWO, GROUPS = "num_heads = 2", "num_heads = 1, kv_num_heads = 1"
ATTRIBUTES = [
    ("Attention", TWO, "num_heads = 4", "num_heads is 4, not 2"),
    ("Attention", TWO, TWO + ", unidirectional = 1", "unidirectional is 1, not 0"),
    ("MultiHead", TWO, "num_heads = 1", "num_heads is 1, not 2"),
    ("MultiHead", TWO, TWO + ", scale = 1.0", "scale is 1, not its default"),
    ("MultiHead", TWO + ", scale = 1.0", TWO, "scale is its default, not 1"),
    (
        "GroupQuery",
        GROUPS,
        GROUPS + ", local_window_size = 2",
        "local_window_size is 2, not its default",
    ),
    ("Rotary", "", "interleaved = 1", "interleaved is 1, not 0"),
    ("Skip", "epsilon = 1e-5", "", "epsilon is 1e-12, not 1e-05"),
]


@pytest.mark.parametrize(("operator", "right", "wrong", "cause"), ATTRIBUTES)
@pytest.mark.parametrize("recorded", [False, True])
def test_the_wrong_attribute_of_a_fused_operator_is_named(operator, right, wrong, cause, recorded):
    a = fused(operator, right)
    a = gt.extract(a, X) if recorded else a
    [culprit] = gt.diff(a, fused(operator, wrong), X).culprits
    assert culprit.node == "f"
    assert culprit.cause == cause


@pytest.mark.parametrize("operator", ["Attention", "MultiHead"])
def test_the_number_of_heads_is_named_where_a_writes_attention_out(operator):
    assert gt.diff(written_out(), fused(operator, TWO), X).match
    [culprit] = gt.diff(written_out(), fused(operator, "num_heads = 4"), X).culprits
    assert (culprit.node, culprit.cause) == ("f", "num_heads is 4, not 2")


@pytest.mark.parametrize(
    ("port", "node", "cause"),
    [({"heads": 4}, "q4", "num_heads were 4, not 2"), ({"scale": 1}, "z", "scale were 1, not its")],
)
def test_the_attribute_is_named_where_b_writes_attention_out(port, node, cause):
    [culprit] = gt.diff(fused("MultiHead", TWO), written_out(**port), X).culprits
    assert culprit.node == node
    assert cause in culprit.cause


def test_a_rotary_embedding_is_held_to_one_that_is_written_out():
    body = f"""{H} g = Reshape (h, split) l, r = Split <axis = -1, num_outputs = 2> (g) n = Neg (r)
        t = Concat <axis = -1> (n, l) c = Mul (g, cosines) s = Mul (t, sines) o = Add (c, s)
        f = Reshape (o, joined) y = MatMul (f, w3)"""
    angles = np.tile(ANGLES, 2)[:, None].astype(np.float32)
    shapes = {"split": np.array([0, 0, 2, 4]), "joined": np.array([0, 0, 8])}
    a = model(body, cosines=np.cos(angles), sines=np.sin(angles), **shapes)
    assert gt.diff(a, fused("Rotary", ""), X).match
    [culprit] = gt.diff(a, fused("Rotary", "interleaved = 1"), X).culprits
    assert (culprit.node, culprit.cause) == ("f", "interleaved is 1, not 0")


def test_the_heads_of_the_standard_attention_are_named():
    body = f"{QKV} f = Attention <q_num_heads = 4, kv_num_heads = 4> (q, k, v) y = MatMul (f, w3)"
    [culprit] = gt.diff(written_out(), model(body, opset=23), X).culprits
    assert culprit.cause == "q_num_heads is 4, not 2; kv_num_heads is 4, not 2"


def network(channels_last=False, flatten_module=True, change=None):
    """A recording of a small CNN. `change` is a layer's name, and a function of its weight."""
    torch = pytest.importorskip("torch")

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.flatten = torch.nn.Conv2d(3, 3, 3), torch.nn.Flatten()
            self.fc1, self.fc2 = torch.nn.Linear(60, 8), torch.nn.Linear(8, 8)

        def forward(self, x):
            x = self.conv(x)
            x = x.permute(0, 2, 3, 1) if channels_last else x
            x = self.flatten(x) if flatten_module else x.flatten(1)
            return self.fc2(torch.tanh(self.fc1(x)))

    torch.manual_seed(0)
    module = Network()
    if change:
        weight = getattr(module, change[0]).weight
        weight.data = change[1](weight.data).contiguous()
    return gt.record(module, randn(2, 3, 6, 7))


def for_channels_last(weight):
    return weight.reshape(8, 3, 4, 5).permute(0, 2, 3, 1).reshape(8, 60)


@pytest.mark.parametrize(
    ("port", "layer", "cause"),
    [
        ({"change": ("fc2", lambda w: w.T)}, "fc2", "the weight is transposed"),
        ({"change": ("fc1", lambda w: w.T.reshape(8, 60))}, "fc1", "was reshaped where it should"),
        ({"change": ("conv", lambda w: w.mT)}, "conv", "its rows and columns are swapped"),
        ({"change": ("conv", lambda w: w.transpose(0, 1))}, "conv", "input and output channels"),
        ({"change": ("fc1", for_channels_last)}, "fc1", "has its inputs in another order"),
        (
            {"channels_last": True},
            "fc1",
            "from [4, 5, 3], and its weight is A's, made for the order [3, 4, 5]",
        ),
        ({"channels_last": True, "flatten_module": False}, "fc1", "flattened from [4, 5, 3]"),
    ],
)
def test_the_weights_of_two_recordings_give_the_cause(port, layer, cause):
    [culprit] = gt.diff(network(), network(**port)).culprits
    assert culprit.layer == layer
    assert cause in culprit.cause


def test_a_weight_that_keras_got_without_its_transpose_is_named(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", os.environ.get("KERAS_BACKEND", "jax"))
    torch, keras = pytest.importorskip("torch"), pytest.importorskip("keras")
    module, x = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(8, 8)), randn(4, 8)
    port = keras.Sequential(
        [keras.Input((8,)), keras.layers.Activation("tanh"), keras.layers.Dense(8)]
    )
    port.set_weights([weight.detach().numpy() for weight in module.parameters()])
    [culprit] = gt.diff(gt.record(module, x), gt.record(port, x)).culprits
    assert culprit.cause == "the weight is transposed"


def test_flattening_in_another_order_is_right_if_the_weight_follows():
    assert gt.diff(network(), network(True, change=("fc1", for_channels_last))).match
