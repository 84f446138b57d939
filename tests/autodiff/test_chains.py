"""Random chains of operators, on random shapes and attributes.

The runtime optimises a backward graph across rules, so a fault can show only in a chain.
"""

import numpy as np
import pytest
from onnx import helper

from harness.finite_differences import VARIANTS, check_model
from harness.onnx_models import build, run_plain
from tests.autodiff.drawing import Draw


def axis(draw, shape):
    return draw.int(-len(shape), len(shape) - 1)


def axes(draw, shape):
    picked = draw.rng.permutation(len(shape))[: draw.int(1, len(shape))]
    return picked - len(shape) * draw.int(0, 1)


def partner(draw, shape):
    """A tensor that broadcasts to `shape`."""
    return draw.normal(*[draw.pick(n, 1) for n in shape[draw.int(0, len(shape)) :]])


def arithmetic(draw, shape):
    return draw.pick("Add", "Sub", "Mul", "Max", "PRelu"), [partner(draw, shape)], {}


def scale(draw, shape):
    return draw.pick("Mul", "Div"), [np.asarray(1 + abs(partner(draw, shape)))], {}


def activation(draw, shape):
    return draw.pick("Tanh", "Sigmoid", "LeakyRelu", "Softplus", "Neg", "Sin"), [], {}


def along(draw, shape):
    return draw.pick("Softmax", "LogSoftmax", "Flatten"), [], {"axis": axis(draw, shape)}


def reduction(draw, shape):
    kind = draw.pick("Sum", "Mean", "Max", "Min", "L1", "L2", "LogSumExp", "SumSquare", "Prod")
    return f"Reduce{kind}", [axes(draw, shape)[:2]], {"keepdims": draw.int(0, 1)}


def running(draw, shape):
    return "CumSum", [axis(draw, shape)], {"reverse": draw.int(0, 1), "exclusive": draw.int(0, 1)}


def transpose(draw, shape):
    return "Transpose", [], {"perm": draw.rng.permutation(len(shape)).tolist()}


def reshape(draw, shape):
    return "Reshape", [[-1, *draw.rng.permutation(shape)[1:]]], {}


def grow(draw, shape):
    return draw.pick(
        ("Unsqueeze", [[axis(draw, shape)]], {}),
        ("Expand", [[2 if n == 1 else 1 for n in shape]], {}),
        ("Tile", [draw.ints(1, 2, len(shape))], {}),
    )


def concat(draw, shape):
    return "Concat", [draw.normal(*shape)], {"axis": axis(draw, shape)}


def cut(draw, shape):
    where, step = axes(draw, shape), draw.pick(1, 1, 2, -1)
    starts = [draw.int(-shape[i], shape[i] - 1) for i in where]
    return "Slice", [starts, [99 * step] * len(where), where, [step] * len(where)], {}


def gather(draw, shape):
    where = axis(draw, shape)
    indices = draw.rng.integers(-shape[where], shape[where], draw.pick((), (3,), (2, 2)))
    return "Gather", [indices], {"axis": where}


def matmul(draw, shape):
    other = draw.pick((shape[-1],), (shape[-1], 3), (*shape[:-2], shape[-1], 2))
    return "MatMul", [draw.normal(*other)], {}


def layer_norm(draw, shape):
    where = axis(draw, shape)
    weights = [draw.normal(*shape[where:]) for _ in range(2)]
    return "LayerNormalization", weights, {"axis": where, "epsilon": 0.1}


STEPS = [arithmetic, scale, activation, along, reduction, running, reshape, grow, concat, gather]
STEPS += [layer_norm, *[transpose, cut, matmul] * 2]


def chain(draw, length):
    feeds, nodes = {"y0": draw.normal(*draw.ints(1, 4, draw.int(2, 4)))}, []
    shape = feeds["y0"].shape
    while len(nodes) < length and shape:
        i = len(nodes)
        op, others, attrs = draw.pick(*STEPS)(draw, shape)
        fresh = {f"x{i}_{j}": np.asarray(x) for j, x in enumerate(others)}
        nodes.append(helper.make_node(op, [f"y{i}", *fresh], [f"y{i + 1}"], **attrs))
        feeds |= fresh
        specs = {name: (x.dtype, x.shape) for name, x in feeds.items()}
        model = build(nodes, specs, [f"y{i + 1}"], opset=21)
        shape = run_plain(model, feeds, optimise=False)[f"y{i + 1}"].shape
    return model, feeds


@pytest.mark.parametrize("seed", range(40))
def test_a_random_chain(seed):
    check_model(*chain(Draw(seed), 6), variants=VARIANTS[seed % 2 : 5 : 2])
