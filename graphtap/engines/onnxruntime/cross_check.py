"""Compares a provider's first batch with the CPU's, since a provider can be silently wrong."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from graphtap.compiler.program import Fetched
from graphtap.engines.onnxruntime.providers import Provider
from graphtap.errors import GraphtapError, listing
from graphtap.graph import operators, topology
from graphtap.graph.facts import Array, DataType
from graphtap.support.notes import Note, NoteKind


@dataclass(frozen=True)
class _Limits:
    """The relative errors that rounding explains."""

    values: float
    # Where rounding flips a ReLU, a deep network's are 2% apart in float32, and 5% with TF32.
    gradients: float
    # A gradient this much smaller than the usual one holds only rounding errors, as that of an
    # attention key's bias does.
    negligible: float


_FULL, _NARROW = _Limits(1e-3, 5e-2, 1e-3), _Limits(5e-2, 0.25, 3e-2)
# One code that rounds the other way flips more in each later layer. On the CPU, noise of 1e-5 in an
# int8 MiniLM's first layer moves its later tensors by up to 12%.
_QUANTISED = _Limits(0.3, 0.5, 3e-2)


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
    quantised = operators.is_quantised(graph)
    apart = list(_differences(found, expected, limits, derivatives, quantised))
    if not apart:
        return []
    if quantised:
        largest, error = max(apart, key=lambda difference: difference[1])
        apart = list(_differences(found, expected, _QUANTISED, derivatives, quantised))
        if not apart:
            return [
                f"On the first batch, {provider.name} differs from the CPU by up to {error:.0%}, "
                f"at {largest}. Rounding alone can do that in a quantised model, so the check "
                "cannot tell whether the provider is right."
            ]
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
    found: Fetched, expected: Fetched, limits: _Limits, derivatives: bool, quantised: bool
) -> Iterator[tuple[str, float]]:
    """Each tensor beyond its limit, in the order of computing: forward, and then backward."""
    sections = [
        ("{!r}", found.values | found.outputs, expected.values | expected.outputs, derivatives),
        ("the loss", {"": found.loss}, {"": expected.loss}, False),
        ("the gradient at {!r}", found.grads, dict(reversed(expected.grads.items())), True),
        (
            "the gradient of {!r}",
            found.weight_grads,
            dict(reversed(expected.weight_grads.items())),
            True,
        ),
    ]
    for title, ours, theirs, are_gradients in sections:
        limit = limits.gradients if are_gradients else limits.values
        sizes = [_size(part) for x in theirs.values() for part in _arrays(x) if _is_float(part)]
        floor = limits.negligible * float(np.median(sizes)) if sizes and are_gradients else 0
        for name, wanted in theirs.items():
            if are_gradients and limits != _FULL and len(theirs) > 1 and _is_one_number(wanted):
                # A scalar's gradient is a sum over a whole tensor, whose terms may cancel.
                continue
            parts, wanted_parts = _arrays(ours.get(name)), _arrays(wanted)
            pairs = zip(parts, wanted_parts, strict=False)
            error = max((_error(a, b, floor, quantised) for a, b in pairs), default=0.0)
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


def _overflows(array: Array) -> bool:
    """Whether it has infinities, and elements near them, as an attention mask's gradient does."""
    if not np.isinf(array).any():
        return False
    largest = np.abs(array[np.isfinite(array)].astype(np.float64)).max(initial=0)
    limits = ml_dtypes.finfo(array.dtype)  # type: ignore[no-untyped-call]
    return bool(largest > float(limits.max) / 16)


def _size(array: Array) -> float:
    """The root mean square of the finite elements."""
    wide = array.astype(np.float64).ravel()
    wide = wide[np.isfinite(wide)]
    return float(np.sqrt(wide @ wide / max(wide.size, 1)))


def _error(found: Array, expected: Array, floor: float, quantised: bool) -> float:
    """The relative error; for indices and text, the share of elements that differ."""
    if found.shape != expected.shape:
        return np.inf
    # A quantised graph's codes and their sums are amounts, and its int64 tensors are indices.
    is_amount = quantised and expected.dtype.kind in "iu" and expected.itemsize < 8
    if not (_is_float(expected) or is_amount):
        return float(np.mean(found != expected)) if found.size else 0.0
    finite = np.isfinite(expected)
    if _overflows(expected) and np.array_equal(np.isnan(found), np.isnan(expected)):
        # Rounding decides which of its elements overflow.
        finite = finite & np.isfinite(found)
    elif not np.array_equal(np.isfinite(found), finite):
        return np.inf
    difference = found[finite].astype(np.float64) - expected[finite]
    return _size(difference) / max(_size(expected), floor, 1e-30)
