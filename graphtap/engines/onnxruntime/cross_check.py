"""Compares a provider's first batch with the CPU's, since a provider can be silently wrong."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.compiler.program import Fetched
from graphtap.engines.onnxruntime.providers import Provider
from graphtap.errors import GraphtapError, listing
from graphtap.graph import operators, topology
from graphtap.graph.facts import Array, DataType
from graphtap.support.notes import Note, NoteKind

# The relative errors of values and of gradients that rounding explains. Gradients are allowed more:
# where rounding flips a ReLU, a deep network's are 2% apart in float32, and 5% with TF32.
_FULL, _NARROW = (1e-3, 5e-2), (5e-2, 0.25)
# A tensor this much smaller than the usual one holds only rounding errors, as the gradient of an
# attention key's bias does.
_NEGLIGIBLE = 1e-3


def notes(
    graph: ir.Graph,
    provider: Provider,
    found: Fetched,
    on_cpu: Callable[[], Fetched],
    derivatives: bool,
) -> list[str]:
    """Nothing if `found` agrees with what `on_cpu` gives; else where they part, or why unknown.

    With `derivatives`, values may be gradients, as those of `gt.grad` are.
    """
    unchecked = f"The results of {provider.name} were not checked against the CPU's"
    if any(map(operators.is_random, topology.all_nodes(graph))):
        return [f"{unchecked}, since the graph draws random numbers."]
    try:
        expected = on_cpu()
    except GraphtapError as cause:
        return [f"{unchecked}: {cause}"]
    limits = _NARROW if provider.may_round or _is_narrow(graph) else _FULL
    apart = list(_differences(found, expected, limits, derivatives))
    if not apart:
        return []
    (first, error), others = apart[0], [what for what, _ in apart[1:]]
    size = f"by {error:.1%}" if np.isfinite(error) else "in shape, or in what is not finite"
    note = (
        f"Do not trust these results: on the first batch, {provider.name} differs from the CPU. "
        f"They part at {first}, {size}{f'; then at {listing(others, 3)}' if others else ''}. "
        "Run on the CPU, or find the node with `graphtap diff MODEL MODEL` and this device as B."
    )
    warnings.warn(note, RuntimeWarning, stacklevel=2)
    return [Note(note, NoteKind.WARNING)]


def _is_narrow(graph: ir.Graph) -> bool:
    types = {value.dtype for value in topology.all_values(graph)}
    return bool(types & {DataType.FLOAT16, DataType.BFLOAT16}) or operators.is_quantised(graph)


def _differences(
    found: Fetched, expected: Fetched, limits: tuple[float, float], derivatives: bool
) -> Iterator[tuple[str, float]]:
    """Each tensor beyond its limit, in the order of computing: forward, and then backward."""
    of_values, of_gradients = limits[derivatives], limits[1]
    sections = [
        ("{!r}", found.values | found.outputs, expected.values | expected.outputs, of_values),
        ("the loss", {"": found.loss}, {"": expected.loss}, limits[0]),
        ("the gradient at {!r}", found.grads, dict(reversed(expected.grads.items())), of_gradients),
        (
            "the gradient of {!r}",
            found.weight_grads,
            dict(reversed(expected.weight_grads.items())),
            of_gradients,
        ),
    ]
    for title, ours, theirs, limit in sections:
        sizes = [_size(part) for x in theirs.values() for part in _arrays(x) if _is_float(part)]
        floor = _NEGLIGIBLE * float(np.median(sizes)) if sizes and limit == of_gradients else 0
        for name, wanted in theirs.items():
            if limit == _NARROW[1] and len(theirs) > 1 and _is_one_number(wanted):
                # A scalar's gradient is a sum over a whole tensor, whose terms may cancel.
                continue
            parts, wanted_parts = _arrays(ours.get(name)), _arrays(wanted)
            pairs = zip(parts, wanted_parts, strict=False)
            error = max((_error(a, b, floor) for a, b in pairs), default=0.0)
            if len(parts) != len(wanted_parts):
                error = np.inf
            if error > limit:
                yield title.format(name), error


def _arrays(value: Any) -> list[Array]:
    if isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        return [array for item in items for array in _arrays(item)]
    return [] if value is None else [np.asarray(value)]


def _is_one_number(value: Any) -> bool:
    return sum(array.size for array in _arrays(value)) == 1


def _is_float(array: Array) -> bool:
    return "float" in array.dtype.name


def _size(array: Array) -> float:
    """The root mean square of the finite elements."""
    wide = array.astype(np.float64).ravel()
    wide = wide[np.isfinite(wide)]
    return float(np.sqrt(wide @ wide / max(wide.size, 1)))


def _error(found: Array, expected: Array, floor: float) -> float:
    """The relative error; for integers and text, the share of elements that differ."""
    if found.shape != expected.shape:
        return np.inf
    if not _is_float(expected):
        return float(np.mean(found != expected)) if found.size else 0.0
    finite = np.isfinite(expected)
    if not np.array_equal(np.isfinite(found), finite):
        return np.inf
    difference = found[finite].astype(np.float64) - expected[finite]
    return _size(difference) / max(_size(expected), floor, 1e-30)
