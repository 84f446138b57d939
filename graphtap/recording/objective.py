"""The gradient of an objective at the recorded tensors that it reads.

It comes from a tap on a graph of those tensors alone, so that objectives, labels and their errors
are just as they are for any other model.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from graphtap.compiler.options import TapOptions
from graphtap.engines import Runtime
from graphtap.errors import GradientError, InputError, listing
from graphtap.formats.onnx import reading
from graphtap.plan import CrossEntropy, MeanSquaredError, TopClass
from graphtap.results import Result
from graphtap.runs.runner import Runner

_LOSSES = (CrossEntropy, MeanSquaredError, TopClass)


class Squashed(NamedTuple):
    """The `Softmax` or `LogSoftmax` that made a tensor."""

    op: str
    axis: int


def cotangents(forward: Result, grad: Any, labels: Any, squashed: Mapping[str, Squashed]) -> Result:
    """A result whose `grads` are where the backward pass starts."""
    grad, names = _resolved(forward, grad)
    nodes, feeds = [], {}
    for name in names:
        value, before = forward.values[name], f"before {name}"
        if "float" not in value.dtype.name:
            raise GradientError(f"{name!r} is not a floating-point tensor, so it has no gradient.")
        feeds[before] = value.astype(np.result_type(value.dtype, np.float32))
        op, axis = squashed.get(name, ("Identity", None))
        # The losses must know that these are probabilities, so they are made again.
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
    """The objective with exact names for its patterns, and those names."""

    def one(pattern: str | None) -> str:
        if pattern is None:
            floats = [name for name, y in forward.outputs.items() if "float" in y.dtype.name]
            return (floats or list(forward.outputs))[0]
        found = list(forward.values.match(pattern))
        if len(found) > 1:
            raise InputError(
                f"the objective needs one tensor, and {pattern!r} stands for {listing(found)}."
            )
        return found[0]

    if any(grad is loss for loss in _LOSSES):
        grad = grad()
    if isinstance(grad, _LOSSES):
        return dataclasses.replace(grad, tensor=one(grad.tensor)), [one(grad.tensor)]
    if isinstance(grad, Mapping) and grad:
        exact = {one(pattern): cotangent for pattern, cotangent in grad.items()}
        return exact, list(exact)
    if isinstance(grad, str):
        pattern, bracket, index = (grad, "", "") if grad in forward.values else grad.partition("[")
        return one(pattern.rstrip()) + bracket + index, [one(pattern.rstrip())]
    # The tap says what an objective can be.
    return grad, [one(None)]
