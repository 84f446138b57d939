"""The gradient of an objective at the recorded tensors that it reads.

It comes from a tap on a graph of those tensors alone, so that objectives, labels and their errors
are just as they are for any other model.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from graphtap.compiler.objective import resolve_objective, tensors_read
from graphtap.compiler.options import TapOptions
from graphtap.engines import Runtime
from graphtap.errors import GradientError, InputError, listing
from graphtap.formats.onnx import reading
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
    grad, names = _resolved(forward, grad)
    nodes, feeds = [], {}
    for name in names:
        value, before = forward.values[name], f"before {name}"
        if "float" not in value.dtype.name:
            raise GradientError(f"{name!r} is not a floating-point tensor, so it has no gradient.")
        feeds[before] = value.astype(np.result_type(value.dtype, np.float32))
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
    source = reading.read_proto(proto, "the recording")
    return Runner(source, Runtime(), TapOptions(names, grad, outputs=False)).run(feeds, labels)


def _resolved(forward: Result, grad: Any) -> tuple[Any, list[str]]:
    """`grad` with exact names in the place of its patterns, and those names."""

    def find(pattern: str | None) -> str:
        if pattern is None:
            floats = [name for name, y in forward.outputs.items() if "float" in y.dtype.name]
            return (floats or list(forward.outputs))[0]
        found = list(forward.values.match(pattern))
        if len(found) > 1:
            raise InputError(
                f"the objective needs one tensor, and {pattern!r} stands for {listing(found)}."
            )
        return found[0]

    objective = resolve_objective(grad, forward.values, find)
    names = list(dict.fromkeys(tensors_read(objective)))
    if isinstance(objective, Cotangents):
        return dict(zip(objective.tensors, grad.values(), strict=True)), names
    return objective, names
