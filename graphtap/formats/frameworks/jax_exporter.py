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

from graphtap.formats.frameworks import jaxpr_rewrites
from graphtap.formats.frameworks.exporters import (
    BATCH,
    DOMAIN,
    DynamicAxes,
    Exported,
    MarkedFunction,
    input_names,
)


@plugin_system.register_primitive(jaxpr_primitive=jaxpr_rewrites.NODE.name)
class _Lowering(plugin_system.PrimitiveLeafPlugin):
    def lower(self, context: Any, equation: Any) -> None:
        params, inputs = equation.params, [context.get_value_for_var(x) for x in equation.invars]
        shape = ir.Shape([size if isinstance(size, int) else str(size) for size in params["shape"]])
        y = ir.Value(name=context.fresh_name(params["op"]), type=inputs[0].type, shape=shape)
        attributes = dict(params["attrs"])
        inputs[1:1] = [
            context.builder.add_initializer_from_array(
                context.fresh_name("integers"), np.array(integers, np.int64)
            )
            for integers in attributes.pop("integers", ())
        ]
        context.add_node(
            ir.node(params["op"], inputs, attributes, domain=params["domain"], outputs=[y])
        )
        context.bind_value_for_var(equation.outvars[0], y)


def export(function: MarkedFunction, tensors: Sequence[Any], dynamic: DynamicAxes) -> Exported:
    sizes = [
        tensor.shape[axis]
        for tensor, axes in zip(tensors, dynamic, strict=True)
        for axis, name in axes.items()
        if name != BATCH
    ]
    # A U-Net's halves fit together only if the image is a multiple of its whole stride.
    multiple = 1
    while True:
        try:
            traced = _traced(function, tensors, dynamic, multiple)
            break
        except (TypeError, ValueError, core.InconclusiveDimensionOperation):
            multiple *= 2
            if not sizes or any(size % multiple for size in sizes):
                raise
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in traced.in_avals]
    with _plugins_for_jax():
        model = jax2onnx.to_onnx(
            core.jaxpr_as_fun(_pruned(jaxpr_rewrites.rewritten(traced))),
            specs,
            opset=21,
            return_mode="ir",
            input_names=input_names(len(specs)),
            enable_double_precision=any(tensor.dtype == "float64" for tensor in tensors),
        )
    return Exported(model, "custom_vjp_call" in _primitives(traced.jaxpr))


def _traced(
    function: MarkedFunction, tensors: Sequence[Any], dynamic: DynamicAxes, multiple: int
) -> Any:
    """A jaxpr in which each dynamic size but the batch is `multiple` times a variable."""
    scope, specs = jax.export.SymbolicScope(), []
    for tensor, axes in zip(tensors, dynamic, strict=True):
        named = {a: name if name == BATCH else f"{multiple}*{name}" for a, name in axes.items()}
        sizes = ", ".join(str(named.get(axis, size)) for axis, size in enumerate(tensor.shape))
        shape = jax.export.symbolic_shape(sizes, scope=scope)
        specs.append(jax.ShapeDtypeStruct(shape, tensor.dtype))

    def whole(*flat: Any) -> list[Any]:
        # jax2onnx can read a variable only from a tensor that has it as a size.
        size_carriers = [
            _strided(x, axis, multiple)
            for x, axes in zip(flat, dynamic, strict=True)
            for axis, name in axes.items()
            if name != BATCH and multiple > 1
        ]
        return function(flat, _mark) + size_carriers

    traced = jax.make_jaxpr(whole)(*specs)
    if _primitives(traced.jaxpr) & {"scan", "while"}:
        return traced
    # This brings out the layers inside `jit`. It would also unroll a loop.
    with jax.disable_jit():
        return jax.make_jaxpr(lambda *flat: whole(*flat))(*specs)


def _mark(x: Any, number: int) -> Any:
    return jaxpr_rewrites.node("Mark", x, domain=DOMAIN, number=number)


def _strided(x: Any, axis: int, step: int) -> Any:
    shape = [size // step if index == axis else size for index, size in enumerate(x.shape)]
    return jaxpr_rewrites.node("Slice", x, shape=shape, integers=((0,), (2**62,), (axis,), (step,)))


@contextlib.contextmanager
def _plugins_for_jax() -> Iterator[None]:
    """A context in which jax2onnx loads only its plugins for JAX's primitives.

    Importing the other plugins and the examples takes ten seconds, and a jaxpr needs none.
    """
    package = importlib.import_module("jax2onnx.plugins.jax")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    before = getattr(plugin_system, "_already_imported_plugins", False)
    # jax2onnx has no public way to skip its import of all plugins.
    plugin_system._already_imported_plugins = True  # noqa: SLF001
    try:
        yield
    finally:
        plugin_system._already_imported_plugins = before  # noqa: SLF001


def _primitives(jaxpr: Any) -> set[str]:
    own = {equation.primitive.name for equation in jaxpr.eqns}
    return own.union(*map(_primitives, core.subjaxprs(jaxpr)))


def _pruned(closed: Any) -> Any:
    """The jaxpr without unused equations, such as those of random keys, which ONNX cannot hold."""
    everything = [True] * len(closed.jaxpr.outvars)
    keep = [False] * len(closed.consts) + [True] * len(closed.jaxpr.invars)
    jaxpr, used, _ = partial_eval.dce_jaxpr_consts(closed.jaxpr, everything, keep)
    return core.ClosedJaxpr(jaxpr, list(itertools.compress(closed.consts, used)))
