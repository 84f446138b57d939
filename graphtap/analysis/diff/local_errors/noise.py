"""Estimates how much of a step's local error rounding alone can explain.

A bound from the types and the lengths of sums settles most steps. For a step above the bound, the
noise is measured: each of its tensors is perturbed by one unit in the last place, on both sides,
and the change in the result shows how far rounding can move it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.activations.node_kinds import kind_of
from graphtap.analysis.diff.local_errors.steps import PairedStep, Segment
from graphtap.analysis.diff.measure import FLOAT32_EPS
from graphtap.errors import ModelError
from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import Array
from graphtap.graph.subgraph import nodes_behind

# No larger error is ever put down to rounding.
MAX_NOISE = 0.05
# Attributes are float32 even where tensors are float64.
_FINEST = 1e-8
_TF32 = 2.0**-10
# Kernels approximate these to an absolute error, which is much of a result near zero.
_APPROXIMATED = operators.named("Sigmoid Tanh Erf Softplus Elu Selu Celu")
# The largest share of a quantised result that may be one level off.
_TIES = 0.002
_MARGIN, _TRIALS, _FEW = 2.0, 6, 1024


def unit(*segments: Segment) -> float:
    """The spacing of the coarsest floating-point type on either side of a step."""
    found = [_FINEST]
    for segment in segments:
        side = segment.side
        if measure.is_float(value := side.values[segment.tensor]):
            found.append(measure.spacing(value.dtype))
        touched = [v for n in segment.nodes for v in (*topology.reads(n), *n.outputs)]
        if isinstance(side, ModelRun):
            constants = [v for node in segment.nodes for v in side.tapped.constants(node)]
            touched += [v for n in nodes_behind(constants) for v in topology.inputs_of(n)]
            if side.tapped.model.runtime.tf32 and operators.PRODUCTS & set(
                map(kind_of, segment.nodes)
            ):
                found.append(_TF32)
        found += [
            measure.spacing(t.numpy()) for t in facts.FLOAT_TYPES if t in {v.dtype for v in touched}
        ]
    return max(found)


def _terms(segment: Segment, node: ir.Node) -> float:
    """About how many numbers are summed for each element of a node's result."""
    values, kind = segment.side.values, kind_of(node)
    x, y = (
        values.get(v.name or "") if v else None for v in (facts.input_at(node, 0), node.outputs[0])
    )
    if not isinstance(x, np.ndarray) or not isinstance(y, np.ndarray) or not x.ndim:
        return 1
    if kind in ("Conv", "ConvTranspose"):
        weight = facts.shape_of(operators.operands(node)[1]) or ()
        return math.prod(size for size in weight[1:] if isinstance(size, int))
    if kind in ("InstanceNormalization", "GroupNormalization"):
        return math.prod(x.shape[2:])
    along_rows = (
        kind in operators.PRODUCTS or "LayerNorm" in kind or "Softmax" in kind or kind == "CumSum"
    )
    return max(x.shape[-1] if along_rows else 1, x.size / y.size)


def bound(step: PairedStep) -> float:
    """The largest error that rounding gives a well-conditioned step."""
    sides, spacing = (step.reference, step.candidate), unit(step.reference, step.candidate)
    result = step.reference.side.values[step.reference.tensor]
    if not measure.is_float(result):
        return 0.0
    terms = max((_terms(segment, node) for segment in sides for node in segment.nodes), default=1)
    # Half-precision kernels keep their sums in float32.
    found = (4 if spacing <= FLOAT32_EPS else 2) * spacing + min(spacing, FLOAT32_EPS) * math.sqrt(
        terms
    ) / 4
    if any(kind_of(node) in _APPROXIMATED for segment in sides for node in segment.nodes):
        found += min(spacing, FLOAT32_EPS) * 2 / max(measure.rms(result), 1e-3)
    return min(found, MAX_NOISE)


def is_rounding_of_ties(step: PairedStep, expected: Any, actual: Any) -> bool:
    """Whether two quantised results differ only where the float result lies between two levels.

    An integer kernel, and a float kernel with a quantiser after it, may round those either way.
    """
    sides = step.reference, step.candidate
    if not all(x.quantised for x in sides) or np.shape(expected) != np.shape(actual):
        return False
    grids = [x.side.tapped.grids.get(x.tensor) for x in sides if isinstance(x.side, ModelRun)]
    scales = [float(grid.scale) for grid in grids if grid] or [
        scale for x in sides if (scale := _last_scale(x))
    ]
    if not scales or not measure.is_float(expected):
        return False
    levels = np.abs(measure.difference(expected, actual)) / min(scales)
    off = np.count_nonzero(levels > 0.01)
    return bool(levels.max() < 1.01 and off <= max(_TIES * levels.size, 1))


def _last_scale(segment: Segment) -> float | None:
    """The scale of the DequantizeLinear that a segment ends in, if it has one for the tensor."""
    nodes = [node for node in segment.nodes if node.op_type not in operators.MOVES]
    if not nodes or nodes[-1].op_type != "DequantizeLinear":
        return None
    scale = facts.constant_of(topology.inputs_of(nodes[-1])[1])
    return float(scale.item()) if scale is not None and scale.size == 1 else None


def measured(suspects: Sequence[PairedStep], fed: Mapping[str, Any]) -> dict[str, float]:
    """The measured rounding noise of each step, by the candidate's tensor.

    `fed` holds the reference's values that the candidate's steps read.
    """
    units = [unit(step.reference, step.candidate) for step in suspects]
    cand = _sensitivities([step.candidate for step in suspects], units, fed)
    ref = _sensitivities([step.reference for step in suspects], units, {})
    return {
        step.pair.tensor: min(_MARGIN * math.hypot(a, b or a), MAX_NOISE)
        for step, a, b in zip(suspects, cand, ref, strict=True)
    }


def _sensitivities(
    segments: Sequence[Segment], units: Sequence[float], fed: Mapping[str, Any]
) -> list[float]:
    """How far each segment's result moves when its tensors are perturbed by its `units`."""
    found = [0.0] * len(segments)
    # A random node would draw anew in each trial.
    live = [
        i for i, x in enumerate(segments) if x.nodes and not any(map(operators.is_random, x.nodes))
    ]
    side = segments[0].side if live else None
    if not isinstance(side, ModelRun):
        return found
    values = {**side.values, **fed}
    sources, inner = dict[str, float](), dict[str, float]()
    for segment, size in zip(segments, units, strict=True):
        for names, sizes in ((segment.sources, sources), (segment.made, inner)):
            sizes.update({name: max(size, sizes.get(name, 0)) for name in names})
    inner = {
        n: size for n, size in inner.items() if _can_round(values[n]) and n not in side.tapped.grids
    }
    # Giving all other values keeps the subgraph small where it needs a tensor only for its shape.
    skipped = {name for segment in segments for name in segment.made} - sources.keys()
    given = {name: value for name, value in values.items() if name not in skipped}
    few = min(np.size(values[segments[i].tensor]) for i in live) < _FEW
    rng = np.random.default_rng(0)

    def factor(name: str, size: float) -> Array:
        signs = rng.integers(0, 2, np.shape(values[name]), np.int8) * np.float32(2) - 1
        return np.asarray(side.encoded(name, np.asarray(1 + size * signs.astype(np.float64))))

    try:
        run = side.compile_part((segments[i].tensor for i in live), given, inner)
        baseline = run(given, {name: factor(name, 0) for name in inner})
        for _ in range(_TRIALS if few else 1):
            moved = {
                name: values[name] * factor(name, size)
                for name, size in sources.items()
                if _can_round(values[name]) and name not in side.tapped.grids
            }
            perturbed = run(given | moved, {name: factor(name, inner[name]) for name in inner})
            for i in live:
                gap = measure.error(baseline[segments[i].tensor], perturbed[segments[i].tensor])
                found[i] = max(found[i], gap if math.isfinite(gap) else 0.0)
    except ModelError:
        # The runtime cannot multiply every type. The bound then stands alone, which errs towards
        # naming a step.
        pass
    return found


def _can_round(value: Any) -> bool:
    """Whether a value has fractions.

    Whole numbers are mostly masks and indices, which are exact.
    """
    return measure.is_float(value) and bool((np.rint(measure.wide(value)) != value).any())
