"""Rewrites the equations of a jaxpr that jax2onnx refuses, gets wrong or leaves unrecognisable."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core

from graphtap.formats.frameworks.exporters import DOMAIN

# A JAX primitive that is exported as one given ONNX node.
NODE: Any = core.Primitive("graphtap_node")
NODE.def_abstract_eval(lambda x, *rest, shape, **node: x.update(shape=shape))
# A function that gives an equation's results, and the variables to call it with.
_Replacement: TypeAlias = tuple[Callable[..., Any], Sequence[Any]]


def node(op: str, *inputs: Any, shape: Any = None, domain: str = "", **attributes: Any) -> Any:
    """Trace one ONNX node. Its result has the first input's type, and by default its shape.

    The tuples in `integers` become inputs after the first, since JAX has no int64 by default.
    """
    shape = tuple(inputs[0].shape if shape is None else shape)
    return NODE.bind(*inputs, op=op, domain=domain, shape=shape, attrs=tuple(attributes.items()))


def rewritten(item: Any) -> Any:
    """`item`, a jaxpr or any parameter of an equation, with its troublesome equations replaced."""
    if isinstance(item, core.ClosedJaxpr):
        return item.replace(jaxpr=rewritten(item.jaxpr))
    if type(item) is tuple:
        return tuple(map(rewritten, item))
    if not isinstance(item, core.Jaxpr):
        return item
    makers = {id(y): equation for equation in item.eqns for y in equation.outvars}
    equations = []
    for equation in item.eqns:
        params = {name: rewritten(value) for name, value in equation.params.items()}
        equations.append(equation.replace(params=params))
        if found := _replacement(equations[-1], makers):
            function, inputs = found
            (call,) = jax.make_jaxpr(jax.jit(function))(*(x.aval for x in inputs)).eqns
            equations[-1] = equation.replace(
                primitive=call.primitive, params=call.params, invars=list(inputs)
            )
    return item.replace(eqns=equations)


def _replacement(equation: Any, makers: Mapping[int, Any]) -> _Replacement | None:
    params = equation.params
    function: Callable[..., Any] | None = None
    match equation.primitive.name:
        case "div":
            return _softmax(equation, makers)
        case "stop_gradient" if not _is_softmax_shift(equation):
            function = functools.partial(node, "Stop", domain=DOMAIN)
        case "custom_jvp_call":
            source = params["call_jaxpr"].jaxpr.debug_info
            if "jax" in (source.func_filename or ""):
                function = _ACTIVATIONS.get(source.func_name)
        case "select_n" if [str(x.aval.dtype) for x in equation.invars] == ["bool"] * 3:
            function = _choose
        case "pad" if not any(between for _, _, between in params["padding_config"]):
            function = functools.partial(_pad, equation)
        case "scan" if params["reverse"]:
            function = functools.partial(_reversed_scan, equation)
        case "conv_general_dilated" if _is_symbolic(params["padding"]):
            function = functools.partial(_same_convolution, equation)
        case "reduce_window_max" | "reduce_window_sum" if order := _pooling_order(params):
            function = functools.partial(_pool, equation, order)
    return (function, equation.invars) if function else None


# As a maximum, a ReLU would pass half the gradient at zero.
_ACTIVATIONS: dict[str, Any] = {
    "relu": lambda x: node("Relu", x),
    "relu6": lambda x: jnp.minimum(node("Relu", x), 6),
}


def _is_softmax_shift(stop: Any) -> bool:
    """Whether a `stop_gradient` is on the maximum that softmax or logsumexp subtracts.

    That one does not change the gradient, so it needs no `Stop` node.
    """
    callers = getattr(stop.source_info.traceback, "frames", ())
    own = (frame.function_name for frame in callers if "_src" in frame.file_name)
    return any("softmax" in name or "logsumexp" in name for name in own)


def _choose(which: Any, no: Any, yes: Any) -> Any:
    """A select on booleans as logic, since ONNX Runtime has no Where for them."""
    return (which & yes) | (~which & no)


def _pad(equation: Any, x: Any, value: Any) -> Any:
    """A pad as an ONNX node, since jax2onnx pads only tensors of a fixed size."""
    pads = tuple(int(sides[side]) for side in (0, 1) for sides in equation.params["padding_config"])
    return node("Pad", x, value, shape=equation.outvars[0].aval.shape, integers=(pads,))


def _softmax(division: Any, makers: Mapping[int, Any]) -> _Replacement | None:
    """A Softmax node for a division of `exp(x - shift)` by its sum along one axis.

    `shift` must be constant along that axis.
    """

    def made(variable: Any, name: str) -> Any:
        maker = makers.get(id(variable))
        return maker if maker and maker.primitive.name == name else None

    top, bottom = division.invars
    exp, spread = made(top, "exp"), made(bottom, "broadcast_in_dim")
    total = spread and made(spread.invars[0], "reduce_sum")
    shifted = exp and made(exp.invars[0], "sub")
    if not total or not shifted or total.invars[0] is not top or len(total.params["axes"]) != 1:
        return None
    (axis,), (x, shift) = total.params["axes"], shifted.invars
    others = tuple(a for a in range(top.aval.ndim) if a != axis)
    aligned = spread.params["broadcast_dimensions"] == others and x.aval.shape == top.aval.shape
    if aligned and shift.aval.shape[axis : axis + 1] in ((), (1,)):
        return functools.partial(node, "Softmax", axis=int(axis)), [x]
    return None


def _reversed_scan(equation: Any, *inputs: Any) -> list[Any]:
    params = equation.params
    carried = params["num_carry"]
    first = params["num_consts"] + carried
    flipped = [jnp.flip(x, 0) for x in inputs[first:]]
    results = equation.primitive.bind(*inputs[:first], *flipped, **{**params, "reverse": False})
    return [*results[:carried], *(jnp.flip(y, 0) for y in results[carried:])]


def _is_symbolic(padding: Sequence[tuple[Any, Any]]) -> bool:
    """Whether a padding depends on the image's size, as "same" padding with a stride does."""
    return any(jax.export.is_symbolic_dim(side) for sides in padding for side in sides)


def _channels_first(equation: Any, order: Sequence[int], op: str, *inputs: Any, **more: Any) -> Any:
    """A windowed operator, whose result has the batch and then the channels in `order`."""
    padding, shape = equation.params["padding"], equation.outvars[0].aval.shape
    if _is_symbolic(padding):
        more["auto_pad"] = "SAME_UPPER"
    else:
        more["pads"] = tuple(int(padding[axis][side]) for side in (0, 1) for axis in order[2:])
    y = node(op, *inputs, shape=[shape[axis] for axis in order], **more)
    return y.transpose([order.index(axis) for axis in range(y.ndim)])


def _same_convolution(equation: Any, x: Any, kernel: Any) -> Any:
    params, axes = equation.params, equation.params["dimension_numbers"]
    return _channels_first(
        equation,
        axes.out_spec,
        "Conv",
        x.transpose(axes.lhs_spec),
        kernel.transpose(axes.rhs_spec),
        strides=params["window_strides"],
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )


def _pooling_order(params: Mapping[str, Any]) -> list[int] | None:
    """The order of axes that puts a pooling's batch and channels first, if it has both.

    jax2onnx would pool over those axes too, which ONNX Runtime cannot do.
    """
    steps = zip(
        params["window_dimensions"], params["window_strides"], params["padding"], strict=True
    )
    idle = [axis for axis, step in enumerate(steps) if step == (1, 1, (0, 0))]
    rank = len(params["padding"])
    if len(idle) < 2 or rank < 3 or set(params["base_dilation"]) != {1}:
        return None
    outer = [idle[0], idle[-1] if idle[-1] == rank - 1 else idle[1]]
    return outer + [axis for axis in range(rank) if axis not in outer]


def _pool(equation: Any, order: Sequence[int], x: Any) -> Any:
    names = {"kernel_shape": "dimensions", "strides": "strides", "dilations": "dilation"}
    window = {
        name: tuple(int(equation.params[f"window_{own}"][axis]) for axis in order[2:])
        for name, own in names.items()
    }
    x = x.transpose(order)
    if equation.primitive.name == "reduce_window_max":
        return _channels_first(equation, order, "MaxPool", x, **window)
    mean = _channels_first(equation, order, "AveragePool", x, count_include_pad=1, **window)
    return mean * math.prod(window["kernel_shape"])
