import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphtap as gt
from graphtap.formats.mxnet.catalogue import ALIASES
from graphtap.formats.mxnet.ops import RULES
from graphtap.graph import facts
from graphtap.graph.shapes import dims
from harness.mxnet_reference import ENGINES, infer, mx, variables
from harness.onnx_models import randn
from tests.with_mxnet.cases import CASES

# MXNet keeps the operators whose names start with an underscore in a private module.
HOMES = (mx.sym, mx.sym._internal)  # noqa: SLF001


def operator(name):
    for family in ("contrib", "linalg"):
        if name.startswith(f"_{family}_"):
            return getattr(getattr(mx.sym, family), name.removeprefix(f"_{family}_"))
    return next(getattr(home, name) for home in HOMES if hasattr(home, name))


def title(case):
    shapes = [x if isinstance(x, tuple) else x.shape for x in case.inputs]
    return f"{case.op}{shapes}{case.attrs}".replace(" ", "").replace("'", "")


def build(case, dtype=None):
    types = (dtype or getattr(x, "dtype", None) for x in case.inputs)
    arguments = [mx.sym.var(f"x{index}", dtype=kind) for index, kind in enumerate(types)]
    symbol = operator(case.op)(*arguments, name="node", **case.attrs)
    # The second output is a mask, which inference leaves unwritten.
    return symbol[0] if case.attrs.get("act_type") == "rrelu" else symbol


def assert_close(found, expected, tolerance, name):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    assert_allclose(found, expected, tolerance, tolerance * scale / 10, err_msg=name)


@pytest.mark.parametrize("case", CASES, ids=title)
def test_an_operator_gives_what_mxnet_gives(case):
    symbol, given = build(case), {f"x{index}": x for index, x in enumerate(case.inputs)}
    arrays = variables(symbol, given)
    inputs = {name: arrays[name] for name in given}
    weights = {n: x for n, x in arrays.items() if n not in given and not n.endswith("label")}
    if case.double:
        wide = infer(build(case, "float64"), {n: np.float64(x) for n, x in arrays.items()})
        expected = {name: np.float32(y) for name, y in wide.items()}
    else:
        expected = infer(symbol, arrays)
    cotangents = {name: randn(*y.shape, seed=1) for name, y in expected.items()}
    options = {"grad": cotangents, "grad_parameters": "*" if weights else None}
    model = gt.load(symbol, inputs, weights=weights)
    lowered, real = results = [
        gt.extract(model, inputs, engine=engine, **options if case.differentiable else {})
        for engine in ENGINES
    ]
    for engine, result in zip(ENGINES, results, strict=True):
        assert list(result.outputs) == list(expected)
        for name, y in expected.items():
            assert_close(result.outputs[name], y, 1e-4, f"{name} on {engine}")
    for name, y in expected.items():
        for dim, size in zip(facts.shape_of(model.source.values[name]), y.shape, strict=True):
            assert not dims.shown(dim) or dims.evaluate(dim, model.source.sizes) == size
    assert list(lowered.grads) == list(real.grads)
    for name, grad in real.grads.items():
        assert_close(lowered.grads[name], grad, 1e-3, f"the gradient of {name}")


def test_every_rule_has_cases():
    assert set(RULES) - {case.op for case in CASES} == set(SPECIAL)


# These need a neighbour: one to give the type, or one that makes a weight sparse.
SPECIAL = {
    "_zeros_without_dtype": lambda x: x + operator("_zeros_without_dtype")(shape=(2, 3)),
    "_contrib_SparseEmbedding": lambda x: mx.sym.contrib.SparseEmbedding(
        x, mx.sym.cast_storage(mx.sym.var("w"), "row_sparse"), input_dim=4, output_dim=2
    ),
}


@pytest.mark.parametrize("op", SPECIAL)
def test_an_operator_that_cannot_stand_alone(op):
    symbol = SPECIAL[op](mx.sym.var("x"))
    arrays = {"x": np.float32([[0, 3, 1], [2, 2, 0]]), "w": randn(4, 2)}
    ((name, expected),) = infer(symbol, arrays).items()
    for engine in ENGINES:
        result = gt.extract(symbol, arrays["x"], weights={"w": arrays["w"]}, engine=engine)
        assert_close(result.outputs[name], expected, 1e-4, engine)


def test_aliases_are_mxnets_own():
    def documented(name):
        return operator(name).__doc__.split("Parameters")[0]

    known = [a for a in ALIASES if any(hasattr(home, a) for home in HOMES)]
    assert len(known) > 60
    # `_grad_add` is a second operator that adds.
    assert [a for a in known if documented(a) != documented(ALIASES[a])] == ["_grad_add"]
