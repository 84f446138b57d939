"""Exports a JAX function with jax2onnx.

While jax2onnx traces, it replaces Flax's layers and JAX's functions with its own, which take fewer
arguments and skip Flax's interceptors. So the model is traced first, and jax2onnx gets the jaxpr.
"""

from __future__ import annotations

import contextlib
import importlib
import math
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax2onnx
import numpy as np
import onnx_ir as ir
from jax.extend import core
from jax2onnx.plugins import plugin_system

from graphtap.formats.frameworks.adapter import DOMAIN, Exported, Free, Function, input_names


class _Step(NamedTuple):
    """An ONNX node that reads the result of the step before, and perhaps a number."""

    op: str
    attributes: tuple[tuple[str, Any], ...] = ()
    number: float | None = None
    domain: str = ""


def _step(op: str, **attributes: Any) -> _Step:
    return _Step(op, tuple(attributes.items()))


_STEPS: Any = core.Primitive("graphtap_steps")
_STEPS.def_abstract_eval(lambda x, steps, result: result)
# As a maximum, a ReLU would pass half the gradient at zero.
_ACTIVATIONS = {"relu": [_step("Relu")], "relu6": [_step("Relu"), _Step("Min", number=6)]}


@plugin_system.register_primitive(jaxpr_primitive=_STEPS.name)
class _Lowering(plugin_system.PrimitiveLeafPlugin):  # type: ignore[misc]
    def lower(self, context: Any, equation: Any) -> None:
        x, result = context.get_value_for_var(equation.invars[0]), equation.params["result"]
        for op, attributes, number, domain in equation.params["steps"]:
            inputs = [x]
            if number is not None:
                inputs.append(context.bind_const_for_var(object(), np.array(number, result.dtype)))
            x = ir.Value(name=context.fresh_name(op), type=x.type)
            context.add_node(ir.node(op, inputs, dict(attributes), domain=domain, outputs=[x]))
        x.shape = ir.Shape([n if isinstance(n, int) else str(n) for n in result.shape])
        context.bind_value_for_var(equation.outvars[0], x)


def export(function: Function, tensors: Sequence[Any], free: Free) -> Exported:
    def mark(x: Any, number: int) -> Any:
        step = _Step("Mark", (("number", number),), domain=DOMAIN)
        return _STEPS.bind(x, steps=(step,), result=jax.typeof(x))

    scope = jax.export.SymbolicScope()
    specs = []
    for tensor, axes in zip(tensors, free, strict=True):
        sizes = ", ".join(str(axes.get(axis, size)) for axis, size in enumerate(tensor.shape))
        shape = jax.export.symbolic_shape(sizes, scope=scope)
        specs.append(jax.ShapeDtypeStruct(shape, tensor.dtype))
    traced = jax.make_jaxpr(lambda *flat: function(flat, mark))(*specs)
    with _plugins_for_jax():
        model = jax2onnx.to_onnx(
            core.jaxpr_as_fun(_rewritten(traced)),
            specs,
            opset=21,
            return_mode="ir",
            input_names=input_names(len(specs)),
            enable_double_precision=any(tensor.dtype == "float64" for tensor in tensors),
        )
    return Exported(model, _has_own_backward(traced.jaxpr))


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


def _has_own_backward(jaxpr: Any) -> bool:
    here = any(equation.primitive.name == "custom_vjp_call" for equation in jaxpr.eqns)
    return here or any(map(_has_own_backward, core.subjaxprs(jaxpr)))


def _rewritten(item: Any) -> Any:
    """`item` with steps for the equations that jax2onnx gets wrong, or leaves unrecognisable."""
    if isinstance(item, core.ClosedJaxpr):
        return item.replace(jaxpr=_rewritten(item.jaxpr))  # type: ignore[no-untyped-call]
    if type(item) is tuple:
        return tuple(map(_rewritten, item))
    if not isinstance(item, core.Jaxpr):
        return item
    makers = {id(y): equation for equation in item.eqns for y in equation.outvars}
    equations = []
    for equation in item.eqns:
        if found := _as_steps(equation, makers):
            params = {"steps": tuple(found[1]), "result": equation.outvars[0].aval}
            equations.append(equation.replace(primitive=_STEPS, invars=[found[0]], params=params))
        else:
            params = {name: _rewritten(value) for name, value in equation.params.items()}
            equations.append(equation.replace(params=params))
    return item.replace(eqns=equations)  # type: ignore[no-untyped-call]


def _as_steps(equation: Any, makers: Mapping[int, Any]) -> tuple[Any, list[_Step]] | None:
    """The variable to start from, and the steps that give the equation's result."""
    steps = None
    match equation.primitive.name:
        case "div":
            return _softmax(equation, makers)
        case "stop_gradient":
            steps = [_Step("Stop", domain=DOMAIN)]
        case "custom_jvp_call":
            source = equation.params["call_jaxpr"].jaxpr.debug_info
            if "jax" in (source.func_filename or ""):
                steps = _ACTIVATIONS.get(source.func_name)
        case "reduce_window_max" | "reduce_window_sum":
            steps = _pool(equation.primitive.name.endswith("max"), **equation.params)
    return (equation.invars[0], steps) if steps else None


def _softmax(division: Any, makers: Mapping[int, Any]) -> tuple[Any, list[_Step]] | None:
    """`exp(x - shift)` over its sum along one axis, along which `shift` does not vary."""

    def made(variable: Any, name: str) -> Any:
        maker = makers.get(id(variable))
        return maker if maker and maker.primitive.name == name else None

    top, bottom = division.invars
    exp, spread = made(top, "exp"), made(bottom, "broadcast_in_dim")
    total = spread and made(spread.invars[0], "reduce_sum")
    shifted = exp and made(exp.invars[0], "sub")
    if not total or not shifted or total.invars[0] is not top or len(total.params["axes"]) > 1:
        return None
    (axis,), (x, shift) = total.params["axes"], shifted.invars
    others = tuple(a for a in range(top.aval.ndim) if a != axis)
    aligned = spread.params["broadcast_dimensions"] == others and x.aval.shape == top.aval.shape
    if aligned and shift.aval.shape[axis : axis + 1] in ((), (1,)):
        return x, [_step("Softmax", axis=int(axis))]
    return None


def _pool(
    largest: bool,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> list[_Step] | None:
    """jax2onnx pools over the batch and channel axes too, which is more than ONNX Runtime can."""
    axes = range(len(window_dimensions))
    idle = [a for a in axes if window_dimensions[a] == window_strides[a] == 1 and not any(padding[a])]
    if len(idle) < 2 or len(axes) < 3 or set(base_dilation) != {1}:
        return None
    outer = (idle[0], idle[-1] if idle[-1] == axes[-1] else idle[1])
    inner = [a for a in axes if a not in outer]
    order = (*outer, *inner)
    window = {
        "kernel_shape": tuple(int(window_dimensions[a]) for a in inner),
        "strides": tuple(int(window_strides[a]) for a in inner),
        "dilations": tuple(int(window_dilation[a]) for a in inner),
        "pads": tuple(int(padding[a][side]) for side in (0, 1) for a in inner),
    }
    steps = [_step("MaxPool", **window)]
    if not largest:
        mean = _step("AveragePool", count_include_pad=1, **window)
        steps = [mean, _Step("Mul", number=math.prod(window_dimensions))]
    if order == tuple(axes):
        return steps
    back = tuple(map(order.index, axes))
    return [_step("Transpose", perm=order), *steps, _step("Transpose", perm=back)]
