"""Gluon networks with seeded weights, and the distance between the two engines on any model."""

import numpy as np

import graphtap as gt
from tests.helpers import randn, relative_error
from tests.with_mxnet.reference import ENGINES, infer, mx, variables

vision = mx.gluon.model_zoo.vision


def seeded(block, shape):
    """The block's symbol, an input, and weights whose moving statistics keep the values in range.

    The statistics are near those that the input has there, as they are in a trained network.
    """
    with mx.name.NameManager():
        heads = block(mx.sym.var("data"))
    symbol = mx.sym.Group(list(heads)) if isinstance(heads, list | tuple) else heads
    arrays = variables(symbol, {"data": shape})
    for name in arrays:
        if name.endswith("gamma"):
            arrays[name] *= np.float32(0.7)
    return symbol, arrays.pop("data"), arrays


def both_engines(source, x, weights=None, **options):
    """The results of one tap: on ONNX Runtime, and on MXNet."""
    labels = options.pop("labels", None)
    models = (gt.load(source, x, weights=weights, engine=engine) for engine in ENGINES)
    return [model.tap(**options)(x, labels=labels) for model in models]


def worst(found, expected):
    """The largest relative error among tensors of the same names, with that tensor's name."""
    assert list(found) == list(expected)
    errors = ((relative_error(found[name], expected[name]), name) for name in expected)
    return max(errors, key=lambda pair: np.nan_to_num(pair[0], nan=np.inf), default=(0.0, ""))


def distances(symbol, x, weights):
    """The worst errors: of values against plain MXNet, and between the engines' gradients."""
    internals = symbol.get_internals()
    shown = [name for name in internals.list_outputs() if name not in weights]
    arrays = variables(symbol, {"data": x} | weights)
    plain = infer(mx.sym.Group([internals[name] for name in shown]), arrays)
    grad = {name: randn(*plain[name].shape, seed=1) for name in symbol.list_outputs()}
    lowered, real = both_engines(symbol, x, weights, grad=grad, grad_parameters="*")
    plain = {name: plain[name] for name in lowered.values}
    assert {name for name in shown if not name.endswith("label")} == set(plain)
    values = max(worst(lowered.values, plain), worst(real.values, plain))
    return values, worst(lowered.grads, real.grads)


def assert_agree(lowered, real):
    """Two results hold the same, by name and by layer."""
    for view in ("outputs", "values", "forward_input", "forward_output", "parameters"):
        error, name = worst(_arrays(lowered, view), _arrays(real, view))
        assert error < 1e-4, f"{view}[{name!r}]"
    for view in ("grads", "backward_input", "backward_output"):
        error, name = worst(_arrays(lowered, view), _arrays(real, view))
        assert error < 1e-3, f"{view}[{name!r}]"
    assert (lowered.loss is None) == (real.loss is None)
    assert real.loss is None or relative_error(lowered.loss, real.loss) < 1e-4


def _arrays(result, view):
    items = getattr(result, view)
    return items.deep.get_dict() if hasattr(items, "deep") else items
