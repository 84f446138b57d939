"""Recognises a step that only rounds again what an earlier quantiser has rounded.

A quantiser puts a pair after each Reshape, Transpose or MaxPool, with the scale of its input. In
the model's own run, that changes nothing. Fed the reference's unrounded values, it repeats the
error of the step before, which would then count several times.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.local_errors.steps import PairedStep
from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import Array

_PAIR = operators.named("DequantizeLinear QuantizeLinear")
# Each of their results is an element of their first input.
_SELECTING = operators.MOVES | operators.SLICES | operators.named("DepthToSpace MaxPool Pad")


def repeats_rounding(step: PairedStep, expected: Array, actual: Array) -> bool:
    """Whether a step keeps the scale and zero point of its input, and is right up to those."""
    own, run = step.candidate, step.candidate.side
    kinds = {node.op_type for node in own.nodes}
    if not (isinstance(run, ModelRun) and kinds & _PAIR and kinds <= _PAIR | _SELECTING):
        return False
    if len(own.sources) != 1 or not measure.is_float(expected) or not expected.size:
        return False
    before = run.tensors[own.sources[0]].producer()
    while before is not None and before.op_type in _SELECTING:
        before = topology.inputs_of(before)[0].producer()
    grid = None if before is None else _scale_and_zero_point(before)
    pairs = (node for node in own.nodes if node.op_type in _PAIR)
    if grid is None or any(_scale_and_zero_point(node) != grid for node in pairs):
        return False
    if np.shape(actual) != expected.shape:
        return False
    return bool(np.abs(expected.clip(actual.min(), actual.max()) - actual).max() <= grid[0])


def _scale_and_zero_point(node: ir.Node) -> tuple[float, ...] | None:
    """Of a quantiser that has constant ones for the whole tensor."""
    at = 1 if node.op_type in _PAIR else operators.output_scale(node.op_type)
    given = [] if at is None else topology.inputs_of(node)[at : at + 2]
    found = [x.item() for x in map(facts.constant_of, given) if x is not None and x.size == 1]
    return tuple(found) if given and len(found) == len(given) else None
