"""Says why quantising a step loses as much as it does: its range, its step, or its weight's."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.activations.node_kinds import kind_of
from graphtap.analysis.diff.causes.evidence import Finding, StepEvidence
from graphtap.analysis.diff.causes.weight_changes import percent
from graphtap.engines.onnxruntime.saturation import cpu_saturates
from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import Array
from graphtap.graph.kinds import Kind
from graphtap.graph.operators import PASS_THROUGH, is_quantised_op
from graphtap.graph.topology import name_of

# The most steps between the lowest and the highest of 8-bit integers.
_STEPS = 255
# A peak of this many times the root mean square is an outlier. Normal values reach about 5.
_OUTLIER = 12
# Sums of two products with weights up to this size fit in 16 bits.
_UNSATURATED = 64
# An error that is this many times what rounding accounts for has another cause.
_UNEXPLAINED = 2
_SATURATES = "sums of uint8 × int8 products saturate on this CPU, which `reduce_range=True` avoids"
_DYNAMIC = operators.BATCH_WIDE | {"MatMulIntegerToFloat"}


def describe(evidence: StepEvidence) -> Finding:
    """The finding for a step that only one side has quantised."""
    if evidence.a.quantised:
        return Finding("is in float where A is quantised")
    run, nodes = evidence.b.side, evidence.b.nodes
    assert isinstance(run, ModelRun)
    work = [node for node in nodes if node.op_type not in PASS_THROUGH]
    integer = [node for node in work if is_quantised_op(node.op_type)]
    products = [node for node in work if node.op_type in operators.PRODUCTS]
    quantisers = [node for node in nodes if is_quantised_op(node.op_type)]
    node = (integer or products or work or quantisers or nodes)[0]
    text = f"quantised {kind_of(node) if work else 'activation'}"
    node = node if work else _quantised_producer(nodes[0]) or node
    reasons = [*_of_result(evidence, run), *_of_input(evidence, run), *_of_weight(evidence, run)]
    error = measure.error(evidence.expected, evidence.actual)
    if error > _UNEXPLAINED * sum(x for x, _ in reasons) and _may_saturate(integer, run):
        reasons = [(error, _SATURATES)]
    return Finding(f"{text}: {max(reasons)[1]}" if reasons else text, node)


def _may_saturate(nodes: list[ir.Node], run: ModelRun) -> bool:
    """Whether an integer kernel has int8 weights of the full range, on a CPU without VNNI."""
    weights = (_integer_weight(x, run) for x in nodes if x.op_type in operators.PRODUCTS)
    signed = (x for x in weights if x is not None and x.dtype == np.int8)
    is_full = any(max(int(x.max()), -int(x.min())) > _UNSATURATED for x in signed)
    return is_full and run.tapped.model.runtime.place == "cpu" and cpu_saturates()


def _quantised_producer(quantiser: ir.Node) -> ir.Node | None:
    """The node whose result a quantiser rounds, if it is a quantised one itself."""
    node = topology.inputs_of(quantiser)[0].producer()
    before = [] if node is None else [value.producer() for value in topology.inputs_of(node)]
    return node if any(x and x.op_type == "DequantizeLinear" for x in before) else None


# Each of these gives a reason, after the relative error that it accounts for.


def _of_result(evidence: StepEvidence, run: ModelRun) -> Iterator[tuple[float, str]]:
    expected, actual, step = evidence.expected, evidence.actual, _result_step(evidence, run)
    if step is None or not measure.is_float(expected) or np.shape(actual) != expected.shape:
        return
    expected, low, high = measure.wide(expected), float(actual.min()), float(actual.max())
    if clipped := float(np.mean((expected < low - step) | (expected > high + step))):
        peak = expected.flat[np.abs(expected - expected.clip(low, high)).argmax()]
        text = f"its range of {low:.3g} to {high:.3g} clips {percent(clipped)} of the values"
        yield measure.error(expected, expected.clip(low, high)), f"{text}, which reach {peak:.3g}"
    axis = _channel_axis(run, evidence.b.tensor, expected)
    yield _too_coarse(expected.clip(low - step, high + step), step, axis, "its step")


def _of_input(evidence: StepEvidence, run: ModelRun) -> Iterator[tuple[float, str]]:
    """For dynamic quantisation, which takes its range from the batch."""
    for node in (node for node in evidence.b.nodes if node.op_type in _DYNAMIC):
        name = name_of(topology.inputs_of(node)[0])
        if measure.is_float(x := evidence.values[1].get(name)) and x.size:
            x = measure.wide(x)
            if 0 < (step := float(max(x.max(), 0) - min(x.min(), 0)) / _STEPS) < np.inf:
                yield _too_coarse(x, step, _channel_axis(run, name, x), "its input's step")


def _of_weight(evidence: StepEvidence, run: ModelRun) -> Iterator[tuple[float, str]]:
    for node in evidence.b.nodes:
        if node.op_type in operators.PACKED_MATMULS:
            bits, size = facts.attribute(node, "bits", 4), facts.attribute(node, "block_size")
            yield 0.0, f"its weight has {bits} bits, with one scale for each {size} numbers"
        elif (integers := _integer_weight(node, run)) is not None:
            yield _weight_reason(node, integers)


def _integer_weight(node: ir.Node, run: ModelRun) -> Array | None:
    """The stored integers of a product's weight, or of a table of embeddings."""
    if node.op_type not in operators.PRODUCTS and node.op_type != "Gather":
        return None
    value = operators.operand(node, int(node.op_type != "Gather"))
    if value is None or run.tapped.kinds[value] is not Kind.CONSTANT:
        return None
    if (producer := value.producer()) is not None and producer.op_type == "DequantizeLinear":
        value = topology.inputs_of(producer)[0]
    stored = facts.stored_tensor(value)
    fits = stored is not None and stored.dtype.is_integer() and len(stored.shape) > 1
    return stored.numpy() if stored is not None and fits and stored.size else None


def _weight_reason(node: ir.Node, integers: Array) -> tuple[float, str]:
    first = node.op_type in operators.CONVOLUTIONS or facts.attribute(node, "transB")
    axis = 1 if node.op_type == "ConvTranspose" else 0 if first else -1
    rows = np.moveaxis(integers, axis, 0).reshape(integers.shape[axis], -1).astype(np.float32)
    spans, spread = np.ptp(rows, axis=1), float(rows.std()) or 1.0
    # Rounding to whole steps adds noise with a variance of 1/12.
    error, narrow = 12**-0.5 / spread, int(np.sum(spans < spans.max() / 16))
    if narrow and rows.shape[1] > 1:
        text = f"{narrow:,} of its weight's {len(rows):,} output channels get under"
        return 2 * error, f"{text} {max(spans.max() / 16, 1):.0f} steps of their one shared scale"
    return error, f"rounding moves its weight by about {percent(error)}"


def _result_step(evidence: StepEvidence, run: ModelRun) -> float | None:
    """The step of the grid that the segment's result lies on, if it has a single one."""
    if (grid := run.tapped.grids.get(evidence.b.tensor)) is not None:
        return float(grid.scale)
    for node in reversed(evidence.b.nodes):
        if node.op_type == "QuantizeLinear":
            scale = facts.constant_of(topology.inputs_of(node)[1])
            return float(scale.item()) if scale is not None and scale.size == 1 else None
        if node.op_type not in PASS_THROUGH:
            break
    return None


def _channel_axis(run: ModelRun, name: str, x: Array) -> int | None:
    value, axes = run.tensors[name], run.tapped.source.axes
    return axes.channel_or_usual(value, x.ndim) if x.ndim > 1 else None


def _too_coarse(x: Array, step: float, axis: int | None, whose: str) -> tuple[float, str]:
    rms, peak = measure.rms(x) or step, float(np.abs(x).max())
    error, text = min(12**-0.5 * step / rms, 1.0), f"{whose} of {step:.3g}"
    if axis is not None and x.size > x.shape[axis]:
        rest = tuple(other for other in range(x.ndim) if other != axis)
        spans = np.ptp(x, axis=rest)
        # A channel that is constant or all but empty has nothing to lose.
        lost = np.flatnonzero((spans < step) & (spans > 1e-3 * step))
        if len(lost) >= max(len(spans) / 8, 1):
            return 1.0, f"{text} exceeds the whole range of {_channels(lost, len(spans))}"
    text += f" is {percent(step / rms)} of a typical value"
    if peak > _OUTLIER * rms:
        text += f", since its range covers outliers of up to {peak:.3g}"
    return error, text


def _channels(places: Array, count: int) -> str:
    if len(places) == 1:
        return f"channel {places[0]}"
    if places[-1] - places[0] + 1 == len(places):
        return f"channels {places[0]} to {places[-1]}"
    return f"{len(places):,} of its {count:,} channels"
