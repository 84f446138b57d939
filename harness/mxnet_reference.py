"""Real MXNet, used plainly, as the source of expected values."""

import importlib.util

import numpy as np
import pytest

from graphtap.formats.mxnet.library import import_mxnet, unfused

if importlib.util.find_spec("mxnet") is None:
    pytest.skip("mxnet is not installed", allow_module_level=True)
mx = import_mxnet()
ENGINES = ("onnxruntime", "mxnet")


def bind(symbol, arrays, grads=()):
    def given(names):
        return {name: mx.nd.array(arrays[name], dtype=arrays[name].dtype) for name in names}

    with unfused():
        return symbol.bind(
            mx.cpu(),
            given(symbol.list_arguments()),
            {name: array * 0 for name, array in given(grads).items()} or None,
            aux_states=given(symbol.list_auxiliary_states()),
        )


def infer(symbol, arrays):
    """The outputs of an untouched executor in inference, by name."""
    outputs = bind(symbol, arrays).forward(is_train=False)
    return {name: y.asnumpy() for name, y in zip(symbol.list_outputs(), outputs, strict=True)}


def variables(symbol, given, seed=0):
    """Seeded values for every variable. `given` holds arrays, or shapes, for some."""
    shapes = {name: x if isinstance(x, tuple) else x.shape for name, x in given.items()}
    arguments, _, states = symbol.infer_shape(**shapes)
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    rng, found = np.random.default_rng(seed), {}
    for name, shape in zip(names, arguments + states, strict=True):
        noise = rng.standard_normal(shape).astype(np.float32)
        if name.endswith(("var", "gamma")):
            noise = np.exp(0.3 * noise)
        elif name not in given:
            noise *= np.float32((2 / np.prod(shape[1:])) ** 0.5 if len(shape) > 1 else 0.2)
        found[name] = given[name] if isinstance(given.get(name), np.ndarray) else noise
    return found
