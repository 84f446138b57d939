"""Exports a JAX function with jax2onnx.

While jax2onnx traces, it replaces Flax's layers and JAX's functions with its own, which take fewer
arguments and skip Flax's interceptors. So the model is traced first, and jax2onnx gets the jaxpr.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import pkgutil
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax2onnx
import numpy as np
import onnx_ir as ir
from jax.extend import core
from jax.interpreters import partial_eval
from jax2onnx.plugins import plugin_system

from graphtap.formats.frameworks import jaxprs
from graphtap.formats.frameworks.adapter import DOMAIN, Exported, Free, Function, input_names


@plugin_system.register_primitive(jaxpr_primitive=jaxprs.NODE.name)
class _Lowering(plugin_system.PrimitiveLeafPlugin):
    def lower(self, context: Any, equation: Any) -> None:
        params, inputs = equation.params, [context.get_value_for_var(x) for x in equation.invars]
        shape = ir.Shape([size if isinstance(size, int) else str(size) for size in params["shape"]])
        y = ir.Value(name=context.fresh_name(params["op"]), type=inputs[0].type, shape=shape)
        attributes = dict(params["attrs"])
        if "integers" in attributes:
            integers = np.array(attributes.pop("integers"), np.int64)
            name = context.fresh_name("integers")
            inputs.insert(1, context.builder.add_initializer_from_array(name, integers))
        context.add_node(
            ir.node(params["op"], inputs, attributes, domain=params["domain"], outputs=[y])
        )
        context.bind_value_for_var(equation.outvars[0], y)


def export(function: Function, tensors: Sequence[Any], free: Free) -> Exported:
    def mark(x: Any, number: int) -> Any:
        return jaxprs.node("Mark", x, domain=DOMAIN, number=number)

    scope = jax.export.SymbolicScope()
    specs = []
    for tensor, axes in zip(tensors, free, strict=True):
        sizes = ", ".join(str(axes.get(axis, size)) for axis, size in enumerate(tensor.shape))
        shape = jax.export.symbolic_shape(sizes, scope=scope)
        specs.append(jax.ShapeDtypeStruct(shape, tensor.dtype))

    def trace() -> Any:
        return jax.make_jaxpr(lambda *flat: function(flat, mark))(*specs)

    traced = trace()
    if not _primitives(traced.jaxpr) & {"scan", "while"}:
        # This brings out the layers inside `jit`. It would also unroll a loop.
        with jax.disable_jit():
            traced = trace()
    with _plugins_for_jax():
        model = jax2onnx.to_onnx(
            core.jaxpr_as_fun(_pruned(jaxprs.rewritten(traced))),
            specs,
            opset=21,
            return_mode="ir",
            input_names=input_names(len(specs)),
            enable_double_precision=any(tensor.dtype == "float64" for tensor in tensors),
        )
    return Exported(model, "custom_vjp_call" in _primitives(traced.jaxpr))


@contextlib.contextmanager
def _plugins_for_jax() -> Iterator[None]:
    """Importing the other plugins and the examples takes ten seconds, and a jaxpr needs none."""
    package = importlib.import_module("jax2onnx.plugins.jax")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    before = getattr(plugin_system, "_already_imported_plugins", False)
    plugin_system._already_imported_plugins = True
    try:
        yield
    finally:
        plugin_system._already_imported_plugins = before


def _primitives(jaxpr: Any) -> set[str]:
    own = {equation.primitive.name for equation in jaxpr.eqns}
    return own.union(*map(_primitives, core.subjaxprs(jaxpr)))


def _pruned(closed: Any) -> Any:
    """Without what no result needs, such as random keys, which ONNX has no type for."""
    everything = [True] * len(closed.jaxpr.outvars)
    keep = [False] * len(closed.consts) + [True] * len(closed.jaxpr.invars)
    jaxpr, used, _ = partial_eval.dce_jaxpr_consts(closed.jaxpr, everything, keep)
    return core.ClosedJaxpr(jaxpr, list(itertools.compress(closed.consts, used)))
