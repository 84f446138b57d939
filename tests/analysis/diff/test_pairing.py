"""Pairing where the values mislead or are many: overflows, dead branches and large graphs."""

import numpy as np
import pytest

import graphtap as gt
from harness import large_graphs
from harness.onnx_models import parse, randn
from harness.planting import scrambled

BLOCK = """s# = Mul (h#, h#) v# = ReduceMean (s#, last) r# = Sqrt (v#) d# = Div (h#, r#)
    p# = MatMul (d#, w#) a# = Relu (p#) q# = MatMul (a#, u#) h@ = Add (h#, q#) """


def blocks(dtype, gains):
    """Residual blocks with a normalisation each. Block `i` scales its branch by `gains[i]`."""
    weights = {"last": np.array([-1])}
    for i, gain in enumerate(gains):
        weights[f"w{i}"] = randn(8, 8, seed=2 * i).astype(dtype)
        weights[f"u{i}"] = (randn(8, 8, seed=2 * i + 1) * gain).astype(dtype)
    body = "".join(BLOCK.replace("#", str(i)).replace("@", str(i + 1)) for i in range(len(gains)))
    kind = {np.float16: 10, np.float32: 1, np.float64: 11}[dtype]
    text = f"h0 = Cast <to = {kind}> (x) {body} y = Tanh (h{len(gains)})"
    model = parse(f"g (float[2,8] x) => (y) {{ {text} }}", weights=weights)
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def compared(a, b, inputs):
    """The result for a scrambled B, and the old name of each of its nodes."""
    b, names = scrambled(b, np.random.default_rng(0))
    return gt.diff(a, b, inputs), {new: old for old, new in names.items()}


@pytest.mark.parametrize(
    ("wide", "narrow", "gain"),
    [
        (np.float64, np.float32, 1e20),
        (np.float64, np.float32, 6e37),
        (np.float32, np.float16, 200),
        (np.float32, np.float16, 15000),
    ],
)
def test_every_tensor_keeps_its_partner_after_an_overflow(wide, narrow, gain):
    found, old = compared(blocks(wide, [gain] * 4), blocks(narrow, [gain] * 4), randn(2, 8))
    assert found.unpaired_a == found.unpaired_b == []
    assert all(old[pair.node] == pair.reference for pair in found.pairs)


def test_residual_branches_that_give_only_zeros_do_not_shift_the_later_pairs():
    a, b = blocks(np.float32, [1, 1, 1, 1]), blocks(np.float32, [1, 0, 0, 1])
    found, old = compared(a, b, randn(2, 8))
    assert sorted(old[culprit.node] for culprit in found.culprits) == ["q1", "q2"]


def test_an_output_that_overflows_is_paired_under_another_name():
    a = parse("g (double[4] x) => (y) { y = Exp (x) }")
    b = parse("g (float[4] x) => (z, more) { z = Exp (x) more = Concat <axis = 0> (x, x) }")
    found = gt.diff(a, b, np.float64([1, 2, 100, 3]))
    assert [(pair.reference, pair.tensor) for pair in found.outputs] == [("y", "z")]


@pytest.mark.parametrize("shape", large_graphs.SHAPES)
def test_a_wrong_layer_is_found_among_more_tensors_than_are_compared_all_with_all(shape):
    count = 600 if shape == "residual" else 300
    a, b = (large_graphs.graph(shape, count, wrong) for wrong in (None, 40))
    found, old = compared(a, b, large_graphs.X)
    assert [old[culprit.node] for culprit in found.culprits] == ["p40"]
    assert found.unpaired_a == found.unpaired_b == []


def test_a_wrong_layer_is_found_between_long_recordings():
    a, b = (large_graphs.recorded(large_graphs.graph("residual", 900, i)) for i in (None, 70))
    found = gt.diff(a, {f"port/{name}": value for name, value in b.items()})
    assert [culprit.node for culprit in found.culprits] == ["port/p70"]


def test_identical_layers_are_told_apart_by_name_in_a_recording():
    recorded = large_graphs.recorded(large_graphs.graph("identical", 150))
    found = gt.diff(recorded, large_graphs.graph("identical", 150, wrong=20), large_graphs.X)
    assert [culprit.node for culprit in found.culprits] == ["p20"]


def test_many_renamed_outputs_are_paired_by_their_values():
    a, b = large_graphs.graph("wide", 150), large_graphs.graph("wide", 150, wrong=7)
    for model, prefix, order in ((a, "", range(50)), (b, "port/", range(49, -1, -1))):
        del model.graph.output[:], model.graph.node[-1]
        for i in order:
            model.graph.node[3 * i + 2].output[0] = model.graph.output.add(
                name=f"{prefix}a{i}"
            ).name
    found = gt.diff(a, b, large_graphs.X)
    assert {x.tensor: x.reference for x in found.outputs} == {
        f"port/a{i}": f"a{i}" for i in range(50)
    }
