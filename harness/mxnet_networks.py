"""Gluon networks with seeded weights, and the distance between the two engines on any model."""

from pathlib import Path

import numpy as np

import graphtap as gt
from harness.mxnet_reference import ENGINES, infer, mx, variables
from harness.onnx_models import randn, relative_error

vision = mx.gluon.model_zoo.vision


def seeded(block, shape):
    """The block's symbol, an input, and random weights and moving statistics."""
    with mx.name.NameManager():
        heads = block(mx.sym.var("data"))
    symbol = mx.sym.Group(list(heads)) if isinstance(heads, list | tuple) else heads
    arrays = variables(symbol, {"data": shape})
    for name in arrays:
        if name.endswith("gamma"):
            # Or the sums of a residual network would grow with its depth.
            arrays[name] *= np.float32(0.7)
    return symbol, arrays.pop("data"), arrays


def checkpoint(prefix):
    """The same of a checkpoint. Its input is that of a reference.npz beside it, or is made up."""
    symbol, arguments, states = mx.model.load_checkpoint(str(prefix), 0)
    used = set(symbol.list_inputs())
    weights = {name: a.asnumpy() for name, a in (arguments | states).items() if name in used}
    if (reference := Path(prefix).with_name("reference.npz")).exists():
        with np.load(reference) as stored:
            return symbol, stored["input:data"], weights
    return symbol, randn(1, 3, 224, 224), weights


def both_engines(source, x, weights=None, **options):
    """The results of one tap: on ONNX Runtime, and on MXNet."""
    labels = options.pop("labels", None)
    model = gt.load(source, x, weights=weights)
    return [gt.load(model, engine=e).tap(**options)(x, labels=labels) for e in ENGINES]


def worst(found, expected):
    """The largest relative error among tensors of the same names, with that tensor's name."""
    assert list(found) == list(expected)
    errors = ((relative_error(found[name], expected[name]), name) for name in expected)
    return max(errors, key=lambda pair: np.nan_to_num(pair[0], nan=np.inf), default=(0.0, ""))


def kinks(first, second):
    """Where one gradient is zero and the other is not.

    Rounding can put a value on either side of a ReLU's kink, or of a tie in a max pool. Both
    gradients are then right, and differ by about one over the root of the tensor's size.
    """
    return (first == 0) != (second == 0)


def distances(symbol, x, weights, tries=8):
    """The worst errors: of both engines' values against plain MXNet, and between their gradients.

    They are given for `x`, and then for inputs near it until one meets no kink.
    """
    internals = symbol.get_internals()
    shown = [name for name in internals.list_outputs() if name not in weights]
    exposed = mx.sym.Group([internals[name] for name in shown])
    shapes = zip(symbol.list_outputs(), symbol.infer_shape(data=x.shape)[1], strict=True)
    grad = {name: randn(*shape, seed=1) for name, shape in shapes}
    model, arrays = gt.load(symbol, x, weights=weights), variables(symbol, {"data": x} | weights)
    assert set(model.tensors) == {name for name in shown if not name.endswith("label")}
    taps = [gt.load(model, engine=e).tap(grad=grad, grad_parameters="*") for e in ENGINES]
    for seed in range(tries):
        near = x + 0.01 * seed * x.std() * randn(*x.shape, seed=seed)
        near = near.astype(x.dtype)
        plain = infer(exposed, arrays | {"data": near})
        lowered, real = results = [tap(near) for tap in taps]
        values = max(worst(r.values, {name: plain[name] for name in r.values}) for r in results)
        yield values, worst(lowered.grads, real.grads)
        if not any(kinks(lowered.grads[n], real.grads[n]).any() for n in switched(model)):
            return


def switched(model):
    """The tensors whose gradients a ReLU or a max pool lets through, or does not."""
    graph = model.source.standard.graph
    gates = (node for node in graph if node.op_type in ("Relu", "Clip", "MaxPool"))
    return [name for node in gates if (name := node.inputs[0].name) in model.tensors]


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
