"""How much error rounding alone can put into a step.

A bound from the types and the lengths of sums settles most steps. For those above it, the noise is
measured: every tensor of the step is moved by one unit in the last place, on both sides, and the
result moves as far as the step's conditioning lets rounding move it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import Run, kind_of
from graphtap.analysis.diff.local_errors.steps import Step, Stretch
from graphtap.analysis.diff.measure import SINGLE
from graphtap.errors import ModelError
from graphtap.graph import facts, topology
from graphtap.graph.facts import Array
from graphtap.graph.shapes.shape_rules import operators

# No step may be further off than this and be put down to rounding.
MOST = 0.05
# Attributes are float32 even where tensors are float64.
_FINEST = 1e-8
_TF32 = 2.0**-10
_PRODUCTS = operators("MatMul Conv ConvTranspose Einsum LSTM GRU RNN Attention")
# Kernels approximate these to an absolute error, which is much of a result near zero.
_APPROXIMATED = operators("Sigmoid Tanh Erf Softplus Elu Selu Celu")
_MARGIN, _TRIALS, _FEW = 2.0, 6, 1024


def unit(*stretches: Stretch) -> float:
    """The spacing of the coarsest floating-point type on either side of a step."""
    found = [_FINEST]
    for stretch in stretches:
        side = stretch.side
        if measure.is_float(value := side.values[stretch.tensor]):
            found.append(measure.spacing(value.dtype))
        touched = [v for n in stretch.nodes for v in (*topology.reads(n), *n.outputs)]
        if isinstance(side, Run):
            constants = [v for node in stretch.nodes for v in side.subject.constants(node)]
            touched += [v for n in topology.ancestors(constants) for v in topology.inputs_of(n)]
            if side.subject.model.runtime.tf32 and _PRODUCTS & set(map(kind_of, stretch.nodes)):
                found.append(_TF32)
        found += [
            measure.spacing(t.numpy()) for t in facts.FLOAT_TYPES if t in {v.dtype for v in touched}
        ]
    return max(found)


def _terms(stretch: Stretch, node: ir.Node) -> float:
    """About how many numbers are summed for each element of a node's result."""
    values, kind = stretch.side.values, kind_of(node)
    x, y = (
        values.get(v.name or "") if v else None for v in (facts.input_at(node, 0), node.outputs[0])
    )
    if not isinstance(x, np.ndarray) or not isinstance(y, np.ndarray) or not x.ndim:
        return 1
    if kind in ("Conv", "ConvTranspose"):
        weight = facts.shape_of(topology.inputs_of(node)[1]) or ()
        return math.prod(size for size in weight[1:] if isinstance(size, int))
    if kind in ("InstanceNormalization", "GroupNormalization"):
        return math.prod(x.shape[2:])
    along_rows = kind in _PRODUCTS or "LayerNorm" in kind or "Softmax" in kind or kind == "CumSum"
    return max(x.shape[-1] if along_rows else 1, x.size / y.size)


def bound(step: Step) -> float:
    """The error that rounding gives a step that is well conditioned."""
    sides, spacing = (step.teacher, step.pupil), unit(step.teacher, step.pupil)
    result = step.teacher.side.values[step.teacher.tensor]
    if not measure.is_float(result):
        return 0.0
    terms = max((_terms(stretch, node) for stretch in sides for node in stretch.nodes), default=1)
    # Half-precision kernels keep their sums in float32.
    found = (4 if spacing <= SINGLE else 2) * spacing + min(spacing, SINGLE) * math.sqrt(terms) / 4
    if any(kind_of(node) in _APPROXIMATED for stretch in sides for node in stretch.nodes):
        found += min(spacing, SINGLE) * 2 / max(measure.rms(result), 1e-3)
    return min(found, MOST)


def measured(suspects: Sequence[Step], fed: Mapping[str, Any]) -> dict[str, float]:
    """The error that rounding can give each step, by the pupil's tensor. `fed` is what it reads."""
    units = [unit(step.teacher, step.pupil) for step in suspects]
    own = _shaken([step.pupil for step in suspects], units, fed)
    theirs = _shaken([step.teacher for step in suspects], units, {})
    return {
        step.link.tensor: min(_MARGIN * math.hypot(a, b or a), MOST)
        for step, a, b in zip(suspects, own, theirs, strict=True)
    }


def _shaken(
    stretches: Sequence[Stretch], units: Sequence[float], fed: Mapping[str, Any]
) -> list[float]:
    """How far the result of each stretch moves when all its tensors are rounded another way."""
    found = [0.0] * len(stretches)
    live = [i for i, stretch in enumerate(stretches) if stretch.nodes]
    side = stretches[0].side if live else None
    if not isinstance(side, Run):
        return found
    values = {**side.values, **fed}
    sources, inner = dict[str, float](), dict[str, float]()
    for stretch, size in zip(stretches, units, strict=True):
        for names, sizes in ((stretch.sources, sources), (stretch.made, inner)):
            sizes.update({name: max(size, sizes.get(name, 0)) for name in names})
    inner = {
        n: size for n, size in inner.items() if _rounds(values[n]) and n not in side.subject.grids
    }
    # Whatever else is known cuts the excerpt short, where it needs a tensor for its shape alone.
    skipped = {name for stretch in stretches for name in stretch.made} - sources.keys()
    given = {name: value for name, value in values.items() if name not in skipped}
    few = min(np.size(values[stretches[i].tensor]) for i in live) < _FEW
    rng = np.random.default_rng(0)

    def factor(name: str, size: float) -> Array:
        signs = rng.integers(0, 2, np.shape(values[name]), np.int8) * np.float32(2) - 1
        return np.asarray(side.encoded(name, np.asarray(1 + size * signs.astype(np.float64))))

    try:
        replay = side.compile((stretches[i].tensor for i in live), given, inner)
        still = replay(given, {name: factor(name, 0) for name in inner})
        for _ in range(_TRIALS if few else 1):
            moved = {
                name: values[name] * factor(name, size)
                for name, size in sources.items()
                if _rounds(values[name]) and name not in side.subject.grids
            }
            shaken = replay(given | moved, {name: factor(name, inner[name]) for name in inner})
            for i in live:
                gap = measure.error(still[stretches[i].tensor], shaken[stretches[i].tensor])
                found[i] = max(found[i], gap if math.isfinite(gap) else 0.0)
    except ModelError:
        # The runtime cannot multiply every type. The bound then stands alone, which errs towards
        # naming a step.
        pass
    return found


def _rounds(value: Any) -> bool:
    """Whole numbers are masks and indices more often than not, and those are exact."""
    return measure.is_float(value) and bool((np.rint(measure.wide(value)) != value).any())
