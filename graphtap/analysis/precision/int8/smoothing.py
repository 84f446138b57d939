"""Evens out the channels of a product's input, and moves their scales into the weight.

This is SmoothQuant (Xiao et al., 2023). A tensor has one range, so a few large channels leave the
others only a few steps. The weight has a range for each output channel, and can take some of that.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphtap.analysis.precision.int8.units import (
    Unit,
    UnitKind,
    channel_rows,
    output_axis,
    plan_for,
    spread_over_weight,
)
from graphtap.analysis.precision.int8.weight_scales import FULL, by_channel
from graphtap.analysis.precision.preparation import set_weight, weight_of
from graphtap.analysis.precision.samples import SampleSplit, feeds_for
from graphtap.graph import facts, topology
from graphtap.graph.builder import Builder
from graphtap.graph.facts import Array
from graphtap.graph.names import namer_for
from graphtap.model import Model

_SAMPLES = 16
# The powers of each channel's peak that it may be divided by.
_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
# The multiplication costs a pass over the tensor, so it must leave at most this share of the error.
_CLEAR_GAIN = 0.7


def smooth(model: ir.Model, units: Sequence[Unit], samples: SampleSplit) -> int:
    """Smooth, in place, the inputs that gain by it, and return how many do.

    Those that come from another integer kernel are left, since they never pass through float32.
    """
    readers, on_grid = defaultdict(list), plan_for(units, frozenset()).shared
    for unit in units:
        if unit.kind is UnitKind.PRODUCT and _has_plain_weight(unit.node):
            readers[unit.inputs[0], unit.node.op_type == "Conv"].append(unit.node)
    groups = {key: nodes for key, nodes in readers.items() if key[0] not in on_grid}
    if not groups:
        return 0
    source = samples.model.source.with_graph(model.clone())
    tap = Model(source, samples.reference_runtime).tap([n for n, _ in groups], outputs=False)
    peaks, variances = (defaultdict[tuple[str, bool], list[Array]](list) for _ in "ab")
    seen = 0
    for batch in samples.calibration:
        values = tap(feeds_for(tap, batch)).values
        for key, nodes in groups.items():
            if (rows := channel_rows(nodes[0], values[key[0]])).size:
                halves = (x for x in np.array_split(rows, 2) if x.size)
                peaks[key] += [np.maximum(x.max(0), -x.min(0)) for x in halves]
                variances[key].append(rows.var(0))
        if (seen := seen + len(batch.ids)) >= _SAMPLES:
            break
    count = 0
    for key in peaks:
        divisors = _best_divisors(groups[key], np.stack(peaks[key]), np.mean(variances[key], 0))
        if divisors is not None:
            _divide(groups[key], divisors)
            count += 1
    model.graph.sort()
    return count


def _has_plain_weight(node: ir.Node) -> bool:
    is_plain = node.op_type in ("Conv", "Gemm", "MatMul") and not facts.attribute(node, "transA")
    weight = weight_of(node, 1)
    return is_plain and weight is not None and (node.op_type == "Conv" or weight.ndim == 2)


def _best_divisors(nodes: Sequence[ir.Node], peaks: Array, variances: Array) -> Array | None:
    """`peaks` has a row for each part of the data. Some parts choose, and the others judge."""
    if len(peaks) < 2 or not np.isfinite(peaks).all() or not peaks[::2].any():
        return None
    tried = [_divisors(peaks[::2].max(0), strength) for strength in _STRENGTHS]
    others = peaks[1::2].max(0)
    errors = [sum(_squared_error(x, own, others, variances) for x in nodes) for own in tried]
    if min(errors) >= _CLEAR_GAIN * errors[0]:
        return None
    return _divisors(peaks.max(0), _STRENGTHS[int(np.argmin(errors))])


def _divisors(peaks: Array, strength: float) -> Array:
    # A channel that was quiet in these few samples need not be so in others.
    floored = np.maximum(peaks, np.median(peaks[peaks > 0]) / 2)
    return np.asarray((floored / np.median(floored)) ** strength)


def _squared_error(node: ir.Node, divisors: Array, peaks: Array, variances: Array) -> float:
    """What rounding the input and the weight adds to a product's result, up to a factor."""
    weight = weight_of(node, 1)
    assert weight is not None
    weight = weight * spread_over_weight(node, weight.shape, divisors)
    from_input = ((peaks / divisors).max() / FULL) ** 2 * np.square(weight).sum()
    steps = np.abs(by_channel(node, weight)).max(1) / FULL
    met = np.broadcast_to(
        spread_over_weight(node, weight.shape, variances / divisors**2), weight.shape
    )
    rest = tuple(axis for axis in range(weight.ndim) if axis != output_axis(node) % weight.ndim)
    return float(from_input + np.square(steps) @ met.sum(rest))


def _divide(nodes: Sequence[ir.Node], divisors: Array) -> None:
    graph, first = topology.graph_of(nodes[0]), nodes[0]
    b, free, kernel = Builder(graph), namer_for(graph), weight_of(first, 1)
    assert kernel is not None
    places = range(1, kernel.ndim - 1) if first.op_type == "Conv" else ()
    factors = b.const(np.expand_dims(1 / divisors, tuple(places)).astype(np.float32))
    multiply = b.node("Mul", 1, b[topology.inputs_of(first)[0]], factors)
    multiply.name = free(f"{first.name}/smoothing")
    multiply.metadata_props.update(first.metadata_props)
    for node in nodes:
        weight = weight_of(node, 1)
        assert weight is not None
        node.replace_input_with(0, multiply.outputs[0])
        set_weight(node, 1, weight * spread_over_weight(node, weight.shape, divisors), free)
