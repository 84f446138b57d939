"""Says where a value leaves the range of its floating-point type, and by how much."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.causes.evidence import Finding, StepEvidence
from graphtap.analysis.diff.causes.weight_changes import percent
from graphtap.errors import GraphtapError
from graphtap.graph import topology
from graphtap.graph.facts import Array
from graphtap.graph.operators import CONVERSIONS
from graphtap.graph.topology import name_of

# A number has underflowed if rounding moves it by more than this share.
_LOST = 0.01


def limits(dtype: np.dtype[Any]) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def peak(x: Array) -> float:
    """The largest finite magnitude, without the huge negative numbers of a mask."""
    x = measure.comparable(x, x)[0]
    return float(max(x.max(initial=0), -x.min(initial=0)))


def overflows(x: Array, dtype: np.dtype[Any], margin: float = 1) -> bool:
    return peak(x) * margin > float(limits(dtype).max)


def underflowed(x: Array, dtype: np.dtype[Any]) -> Array:
    """Where `x` is not zero, but so small that `dtype` keeps few of its digits, or none."""
    size = np.abs(measure.wide(x))
    return np.asarray((size > 0) & (size < float(limits(dtype).smallest_subnormal) / _LOST / 2))


def overflow(evidence: StepEvidence) -> Finding | None:
    """The finding for the first node of a step that makes an infinity of finite numbers."""
    run, actual = evidence.b.side, evidence.actual
    if not isinstance(run, ModelRun):
        return None
    values = evidence.values[1]
    for node in evidence.b.nodes:
        for name in map(name_of, topology.outputs_of(node)):
            # The values hold A's tensor in the place of the step's own result.
            made = actual if name == evidence.b.tensor else values.get(name)
            if not measure.is_float(made) or np.isfinite(measure.wide(made)).all():
                continue
            if (reached := _unrounded_peak(run, node, name, evidence)) > float(
                limits(made.dtype).max
            ):
                return Finding(_overflow_text(reached, made.dtype), node)
    return None


def overflow_in_values(expected: Array, actual: Array) -> str | None:
    """Says so if B's type cannot hold the right result."""
    spills = overflows(expected, actual.dtype)
    return _overflow_text(peak(expected), actual.dtype) if spills else None


def _overflow_text(reached: float, dtype: np.dtype[Any]) -> str:
    limit = float(limits(dtype).max)
    return f"overflows {dtype.name}: it reaches {reached:.3g}, and the limit is {limit:.5g}"


def _unrounded_peak(run: ModelRun, node: ir.Node, name: str, evidence: StepEvidence) -> float:
    """The largest magnitude that a node gives in float32."""
    values = evidence.values[1]
    if node.op_type in CONVERSIONS:
        wide = values.get(name_of(topology.inputs_of(node)[0]))
    else:
        given = {n: values[n] for n in (*evidence.b.sources, *evidence.b.made) if n in values}
        try:
            wide = run.unrounded(name, {n: x for n, x in given.items() if n != name})
        except GraphtapError:
            wide = None
    return peak(wide) if measure.is_float(wide) else 0.0


def underflow(expected: Array, dtype: np.dtype[Any]) -> str:
    lost, least = underflowed(expected, dtype), float(limits(dtype).smallest_subnormal)
    typical = float(np.median(np.abs(measure.wide(expected))[lost]))
    return (
        f"underflows {dtype.name}: {percent(float(lost.mean()))} of its values are near "
        f"{typical:.3g}, and the type's smallest number is {least:.3g}"
    )


def constant_beyond(run: ModelRun, nodes: Iterable[ir.Node], dtype: np.dtype[Any]) -> str | None:
    """Says so if a constant of A's nodes does not fit the type that B keeps it in."""
    for value in (value for node in nodes for value in run.tapped.constants(node)):
        if not measure.is_float(array := run.constant(value)) or not array.size:
            continue
        finite = np.where(np.isfinite(measure.wide(array)), measure.wide(array), 0)
        largest = float(finite.flat[np.abs(finite).argmax()])
        if abs(largest) > (limit := float(limits(dtype).max)):
            return (
                f"its constant of {largest:.3g} overflows {dtype.name}, whose limit is {limit:.5g}"
            )
        if underflowed(np.array([largest]), dtype).all():
            least = float(limits(dtype).smallest_subnormal)
            text = f"its constant of {largest:.3g} underflows {dtype.name}"
            return f"{text}, whose smallest number is {least:.3g}"
    return None
