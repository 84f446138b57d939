"""Replacements for operators that left the standard, which the runtime runs only at old opsets."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from graphtap.graph import facts, topology
from graphtap.graph.builder import END, Builder, Tensor
from graphtap.graph.facts import attribute

Replacement = Callable[[Builder, ir.Node], list[Tensor]]
# By operator: the first opset that lacks it, and what takes its place.
REPLACEMENTS: dict[str, tuple[int, Replacement]] = {}


def _replaces(op: str) -> Callable[[Callable[..., Tensor]], None]:
    def register(function: Callable[..., Tensor]) -> None:
        REPLACEMENTS[op] = 10, lambda b, node: [function(node, *_inputs(b, node))]

    return register


def _inputs(b: Builder, node: ir.Node) -> list[Tensor]:
    return [b[value] for value in topology.inputs_of(node)]


@_replaces("Affine")
def _affine(node: ir.Node, x: Tensor) -> Tensor:
    return x * float(attribute(node, "alpha", 1)) + float(attribute(node, "beta", 0))


@_replaces("Scale")
def _scale(node: ir.Node, x: Tensor) -> Tensor:
    return x * float(attribute(node, "scale", 1))


@_replaces("ScaledTanh")
def _scaled_tanh(node: ir.Node, x: Tensor) -> Tensor:
    return (x * float(attribute(node, "beta"))).op("Tanh") * float(attribute(node, "alpha"))


@_replaces("ParametricSoftplus")
def _parametric_softplus(node: ir.Node, x: Tensor) -> Tensor:
    return (x * float(attribute(node, "beta"))).op("Softplus") * float(attribute(node, "alpha"))


@_replaces("ImageScaler")
def _image_scaler(node: ir.Node, x: Tensor) -> Tensor:
    bias = np.reshape(attribute(node, "bias", [0.0]), (-1, 1, 1))
    return x * float(attribute(node, "scale", 1)) + bias


@_replaces("Crop")
def _crop(node: ir.Node, x: Tensor) -> Tensor:
    left, top, right, bottom = attribute(node, "border")
    size = attribute(node, "scale")
    ends = [top + size[0], left + size[1]] if size else [-bottom or END, -right or END]
    return x.slice([top, left], ends, [2, 3])


@_replaces("DynamicSlice")
def _dynamic_slice(node: ir.Node, x: Tensor, *bounds: Tensor) -> Tensor:
    return x.op("Slice", *bounds)


def _batched_scan(b: Builder, node: ir.Node) -> list[Tensor]:
    """Opset 8's Scan runs once for each sample, as far as its length, and pads with zeros."""
    body, count = node.attributes.pop("body").value, attribute(node, "num_scan_inputs")
    given, ragged = _inputs(b, node), facts.input_at(node, 0) is not None
    samples = [b.value("graphtap/sample", x.value.type, x.dims and x.dims[1:]) for x in given]

    def one_sample() -> list[Tensor]:
        states, scanned = samples[ragged:-count], samples[-count:]
        cut = [x.slice(0, samples[0]) for x in scanned] if ragged else scanned
        how = {"num_scan_inputs": count, "scan_input_directions": attribute(node, "directions")}
        results = b.ops("Scan", len(body.outputs), *states, *cut, body=body, **how)
        for k, y in enumerate(results[len(states) :] if ragged else [], len(states)):
            missing = [scanned[0].size(0) - samples[0], y.shape.slice(1, END)]
            results[k] = b.concat([y, b.full(missing, 0, y.dtype)], 0)
        return results

    each = b.subgraph(samples, one_sample)
    return b.ops("Scan", len(each.outputs), *given, body=each, num_scan_inputs=len(given))


REPLACEMENTS["Scan"] = 9, _batched_scan
