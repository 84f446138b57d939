"""The gradient of an objective at the recorded tensors that it reads.

It comes from a tap on a graph of those tensors alone, so that objectives, labels and their errors
are just as they are for any other model.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from graphtap.compiler.expressions import calls, text
from graphtap.compiler.expressions.expression import Expression, placeholder
from graphtap.compiler.names import ModelNames
from graphtap.compiler.objective import resolve_objective, tensors_read
from graphtap.compiler.options import TapOptions
from graphtap.engines import Runtime
from graphtap.errors import GradientError, InputError, NotFoundError, listing
from graphtap.formats.onnx import reading
from graphtap.formats.source import Source
from graphtap.graph.facts import Array
from graphtap.plan import Cotangents
from graphtap.results import Result
from graphtap.runs.runner import Runner


class SoftmaxProducer(NamedTuple):
    """The `Softmax` or `LogSoftmax` that made a tensor."""

    op: str
    axis: int


def cotangents(
    forward: Result, grad: Any, labels: Any, softmaxes: Mapping[str, SoftmaxProducer]
) -> Result:
    """A result whose `grads` are the objective's gradients, from which the backward pass starts."""
    if isinstance(grad, Expression) or isinstance(getattr(grad, "tensor", None), Expression):
        raise InputError(
            "an expression reads a loaded model, and `record` runs the framework's own. Give its "
            "text, or a function of the output, as in `grad=lambda out: out[:, 3] - out[:, 5]`."
        )
    try:
        grad, names = _resolved(forward, grad)
    except (NotFoundError, InputError):
        if not isinstance(grad, str):
            raise
        return _of_formula(forward, grad, labels)
    if other := [name for name in names if not _is_float(forward.values[name])]:
        raise GradientError(f"{other[0]!r} is not a floating-point tensor, so it has no gradient.")
    source, feeds = _graph_of(forward, names, softmaxes)
    return Runner(source, Runtime(), TapOptions(names, grad, outputs=False)).run(feeds, labels)


def _of_formula(forward: Result, formula: str, labels: Any) -> Result:
    """`cotangents` for an expression's text. It is read twice: first for the tensors it names."""
    known, read = {*forward.values, *forward.context.layers}, list[str]()

    def stand_in(pattern: str) -> Expression:
        read.append(name := _one_tensor(forward, pattern))
        return placeholder(name, forward.values[name].shape, _widened(forward.values[name]).dtype)

    tree = text.parse(formula, known, stand_in).tree
    if any(call.function in ("grad", "jacobian") for call in calls.in_order(tree)):
        raise GradientError(
            "a recording has no graph for `grad` or `jacobian` to go through. Use "
            "`gt.load(model, x).tap(grad=...)`."
        )
    names = list(dict.fromkeys(read))
    source, feeds = _graph_of(forward, names, {})
    tensors = ModelNames(source)
    grad = text.parse(formula, known, lambda name: tensors.expression(_one_tensor(forward, name)))
    return Runner(source, Runtime(), TapOptions(names, grad, outputs=False)).run(feeds, labels)


def _is_float(value: Array) -> bool:
    return "float" in value.dtype.name


def _widened(value: Array) -> Array:
    return value.astype(np.result_type(value.dtype, np.float32)) if _is_float(value) else value


def _graph_of(
    forward: Result, names: list[str], softmaxes: Mapping[str, SoftmaxProducer]
) -> tuple[Source, dict[str, Array]]:
    """A model whose outputs are some recorded tensors, and the inputs that give their values."""
    nodes, feeds = [], {}
    for name in names:
        before = f"before {name}"
        feeds[before] = _widened(forward.values[name])
        op, axis = softmaxes.get(name, ("Identity", None))
        # A loss must see that its input is probabilities, so the graph repeats the softmax.
        nodes.append(helper.make_node(op, [before], [name], axis=axis))
        if op == "Softmax":
            feeds[before] = np.log(np.maximum(feeds[before], np.finfo(feeds[before].dtype).tiny))

    def declare(name: str, like: Any) -> Any:
        kind = helper.np_dtype_to_tensor_dtype(like.dtype)
        return helper.make_tensor_value_info(name, kind, like.shape)

    inputs = [declare(name, array) for name, array in feeds.items()]
    outputs = [declare(name, array) for name, array in zip(names, feeds.values(), strict=True)]
    graph = helper.make_graph(nodes, "objective", inputs, outputs)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    return reading.read_proto(proto, "the recording"), feeds


def _one_tensor(forward: Result, pattern: str) -> str:
    found = list(forward.values.match(pattern))
    if len(found) > 1:
        raise InputError(
            f"the objective needs one tensor, and {pattern!r} stands for {listing(found)}."
        )
    return found[0]


def _resolved(forward: Result, grad: Any) -> tuple[Any, list[str]]:
    """`grad` with exact names in the place of its patterns, and those names."""

    def find(pattern: str | None) -> str:
        if pattern is not None:
            return _one_tensor(forward, pattern)
        floats = [name for name, y in forward.outputs.items() if _is_float(y)]
        return (floats or list(forward.outputs))[0]

    objective = resolve_objective(grad, forward.values, find)
    names = list(dict.fromkeys(tensors_read(objective)))
    if isinstance(objective, Cotangents):
        return dict(zip(objective.tensors, grad.values(), strict=True)), names
    return objective, names
