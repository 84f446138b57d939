"""A symbol's input shape is worked out from its weights, where no usual size fits."""

import json
import math

import numpy as np
import pytest

import graphtap as gt

CONV = ("Convolution", {"kernel": "(3,3)", "num_filter": "2", "no_bias": "True"}, (2, 3, 3, 3))


def dense(width):
    return "FullyConnected", {"num_hidden": "2", "no_bias": "True"}, (2, width)


def split(count, **more):
    return "SliceChannel", {"num_outputs": str(count), **more}, None


def reshape(*shape):
    return "Reshape", {"shape": str(shape)}, None


def load_chain(folder, layers):
    """A symbol of layers in a row, each an operator, its attributes and the shape of its weight."""
    nodes, weights = [{"op": "null", "name": "data", "inputs": []}], {}
    for index, (op, attrs, shape) in enumerate(layers):
        inputs = [[len(nodes) - 1, 0, 0]]
        if shape:
            inputs.append([len(nodes), 0, 0])
            nodes.append({"op": "null", "name": f"l{index}_weight", "inputs": []})
            weights[f"l{index}_weight"] = np.ones(shape, np.float32)
        nodes.append({"op": op, "name": f"l{index}", "attrs": attrs, "inputs": inputs})
    path = folder / "net-symbol.json"
    path.write_text(json.dumps({"nodes": nodes, "heads": [[len(nodes) - 1, 0, 0]]}))
    return gt.load(path, weights=weights)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([split(5), CONV, dense(2 * 22 * 22)], (1, 15, 24, 24)),
        ([split(2), CONV], (1, 6, 224, 224)),
        ([split(4, squeeze_axis="True"), CONV, dense(2 * 22 * 22)], (1, 4, 3, 24, 24)),
        ([("transpose", {"axes": "(0,3,1,2)"}, None), split(2), CONV, dense(968)], (1, 24, 24, 6)),
        (
            [reshape(0, -4, 5, 3, 0, 0), split(5, squeeze_axis="1"), CONV, dense(968)],
            (1, 15, 24, 24),
        ),
        ([reshape(-1, 784), dense(784)], (1, 784)),
        ([split(80), dense(30)], (1, 2400)),
        ([reshape(-1, 3, 32, 32), CONV, dense(2 * 30 * 30)], (1, 3072)),
        ([reshape(0, 3, 224, 224), CONV], (1, 150528)),
        ([reshape(-1, 5000), dense(5000)], (1, 5000)),
        ([split(3, axis="2"), split(5), CONV, dense(2 * 22 * 22)], None),
        ([CONV, reshape(0, 0, 30, 278), dense(2 * 30 * 278)], None),
        ([CONV, reshape(0, -1, 997), dense(2 * 3 * 997)], None),
    ],
)
def test_shapes_that_a_split_or_a_reshape_fixes(layers, shape, tmp_path):
    model = load_chain(tmp_path, layers)
    found = gt.summary(model).inputs[0].shape
    assert found == (shape or found)
    assert math.prod(found) < 10**6
    assert len(*gt.extract(model, np.ones(found, np.float32), []).outputs.values()) == 1


def test_a_failed_search_does_not_blame_the_weights(tmp_path):
    with pytest.raises(gt.ModelError, match=r"^no input shape was found.*--shape"):
        load_chain(tmp_path, [split(5), CONV, dense(7)])
