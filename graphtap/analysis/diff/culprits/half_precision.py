"""Moves the blame for a half-precision fault to the node at which a value first leaves the range.

A replay feeds each step the reference's values, in the candidate's types. So a step also looks
wrong if its *input* does not fit float16. Such a step only receives the fault of an earlier one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.causes import number_range
from graphtap.analysis.diff.causes.number_range import overflows, underflowed
from graphtap.analysis.diff.local_errors.replay import Replay
from graphtap.analysis.diff.local_errors.steps import PairedStep
from graphtap.errors import GraphtapError, ModelError
from graphtap.graph.facts import HALF_TYPES, Array

# Rounded inputs explain an error if they alone give this share of it.
_EXPLAINED = 0.3
# The share by which an underflow must move the outputs, if no local error shows it.
_HARMFUL = 0.01
_Rounding = Callable[[Array, np.dtype[Any]], Array]


@dataclass
class HalfFaults:
    """The steps that are to blame, by the candidate's tensor."""

    steps: dict[str, PairedStep]
    # The cause of each step that underflows, or that the rounding of its inputs spoils.
    causes: dict[str, str] = field(default_factory=dict)
    # The reference's tensors that need float32 for those steps to be right.
    needs_wide: set[str] = field(default_factory=set)


def narrow_type(run: ModelRun, names: Iterable[str]) -> np.dtype[Any] | None:
    """The half-precision type of the first of some tensors that has one."""
    types = (run.tensors[name].dtype for name in names)
    return next((dtype.numpy() for dtype in types if dtype in HALF_TYPES), None)


def first_faults(replay: Replay, wrong: Iterable[PairedStep], output_error: float) -> HalfFaults:
    """The wrong steps, with each that only receives a fault replaced by the step that makes it."""
    found = HalfFaults({})
    narrowed: dict[str, dict[str, np.dtype[Any]]] = {}
    for step in wrong:
        sources = _narrowed_sources(replay, step)
        if not any(overflows(replay.expected(name), dtype) for name, dtype in sources.items()):
            found.steps[step.pair.tensor], narrowed[step.pair.tensor] = step, sources
    narrowed = {name: sources for name, sources in narrowed.items() if sources}
    by_rounding, by_underflow = _explained(replay, narrowed, _rounded, _rounded_where_tiny)
    for name, sources in narrowed.items():
        partners = {replay.pairs[source].partner for source in sources}
        if name in by_underflow:
            del found.steps[name]
            source = max(sources, key=lambda source: _lost_share(replay, source))
            _blame_underflow(replay, source, found)
        elif name in by_rounding:
            found.needs_wide |= partners
            dtype = next(iter(sources.values()))
            size = max(number_range.peak(replay.expected(source)) for source in sources)
            step_size = size * measure.spacing(dtype) / 2
            found.causes[name] = (
                f"needs more digits than {dtype.name} has: rounding moves its inputs of up to "
                f"{size:.3g} by up to {step_size:.2g}"
            )
    for name in list(found.steps):
        if name not in found.causes and _underflows_by_itself(replay, name):
            _blame_underflow(replay, name, found)
    if output_error > _HARMFUL and not found.steps:
        for name in _harmful_underflows(replay, _HARMFUL / (10 if output_error > 1 else 1)):
            _blame_underflow(replay, name, found)
    return found


def _harmful_underflows(replay: Replay, least: float) -> list[str]:
    """The tensors in which a few elements underflow, on which the outputs depend much.

    Their local errors are tiny, as where the variance of one sample in a batch becomes zero.
    """
    reference, random = replay.reference, np.random.default_rng(0)
    names = [name for name in replay.steps if _lost_share(replay, name)]
    if not names or not isinstance(reference, ModelRun):
        return []
    outputs = {name: reference.values[name] for name in reference.outputs}
    signs = {
        name: random.choice([-1.0, 1.0], x.shape) / (measure.finite_norm(x) or 1)
        for name, x in outputs.items()
        if measure.is_float(x)
    }
    try:
        grads = reference.gradients([replay.pairs[name].partner for name in names], signs)
    except GraphtapError:
        return []

    def harm(name: str) -> float:
        partner, dtype = replay.pairs[name].partner, narrow_type(replay.candidate, [name])
        assert dtype is not None
        x = reference.values[partner]
        return measure.finite_norm(grads.get(partner, 0) * (_rounded_where_tiny(x, dtype) - x))

    return [name for name in names if harm(name) > least]


def _narrowed_sources(replay: Replay, step: PairedStep) -> dict[str, np.dtype[Any]]:
    """The sources that are fed in half precision, though the reference has them wider."""
    types = {
        name: narrow_type(replay.candidate, [name])
        for name in step.candidate.sources
        if name in replay.pairs and measure.is_float(replay.expected(name))
    }
    return {n: x for n, x in types.items() if x is not None and replay.expected(n).dtype != x}


def _lost_share(replay: Replay, tensor: str) -> float:
    dtype, expected = narrow_type(replay.candidate, [tensor]), replay.expected(tensor)
    if dtype is None or not measure.is_float(expected) or expected.dtype == dtype:
        return 0.0
    return float(underflowed(expected, dtype).mean()) if expected.size else 0.0


def _underflows_by_itself(replay: Replay, tensor: str) -> bool:
    """Whether storing the right result in the tensor's type already gives its error."""
    if not _lost_share(replay, tensor):
        return False
    dtype, expected = narrow_type(replay.candidate, [tensor]), replay.expected(tensor)
    assert dtype is not None
    stored = measure.error(expected, _rounded_where_tiny(expected, dtype))
    return stored >= _EXPLAINED * replay.error(tensor)


def _blame_underflow(replay: Replay, tensor: str, found: HalfFaults) -> None:
    """Go back from a tensor that underflows to the first one that does so as widely."""
    share = _lost_share(replay, tensor)
    while True:
        found.needs_wide.add(replay.pairs[tensor].partner)
        sources = _narrowed_sources(replay, replay.steps[tensor]) if tensor in replay.steps else {}
        earlier = [n for n in sources if n in replay.steps and _lost_share(replay, n) >= share / 2]
        if not earlier:
            break
        if tensor not in found.causes:
            found.steps.pop(tensor, None)
        tensor = earlier[0]
    dtype = narrow_type(replay.candidate, [tensor])
    if tensor in replay.steps and dtype is not None:
        found.steps[tensor] = replay.steps[tensor]
        found.causes[tensor] = number_range.underflow(replay.expected(tensor), dtype)


def _rounded(x: Array, dtype: np.dtype[Any]) -> Array:
    limit = float(number_range.limits(dtype).max)
    return np.where(np.abs(x) > limit, x, x.clip(-limit, limit).astype(dtype).astype(x.dtype))


def _rounded_where_tiny(x: Array, dtype: np.dtype[Any]) -> Array:
    return np.where(underflowed(x, dtype), _rounded(x, dtype), x)


def _explained(
    replay: Replay, narrowed: Mapping[str, Mapping[str, np.dtype[Any]]], *ways: _Rounding
) -> list[set[str]]:
    """For each way of rounding, the steps whose error it gives when applied to their inputs."""
    reference, steps = replay.reference, [replay.steps[name] for name in narrowed]
    types = {
        replay.pairs[source].partner: dtype
        for sources in narrowed.values()
        for source, dtype in sources.items()
    }
    # A step that A does not compute passes its input on, as does any step of a recording.
    computing = [step for step in steps if step.reference.nodes]
    run = None
    if isinstance(reference, ModelRun) and reference.replayable and computing:
        made = {name for step in computing for name in step.reference.made} - types.keys()
        given = {name: x for name, x in reference.values.items() if name not in made}
        try:
            run = reference.compile_part([step.pair.partner for step in computing], given)
        except ModelError:
            run = None
    found = []
    for way in ways:
        inputs = {name: way(reference.values[name], dtype) for name, dtype in types.items()}
        results = run(given | inputs) if run else {}
        explained = set()
        for step in steps:
            name, partner = step.pair.tensor, step.pair.partner
            tensors = [replay.pairs[source].partner for source in narrowed[name]]
            moved = {partner: results[partner]} if run and step.reference.nodes else None
            errors = (
                measure.error(reference.values[tensor], value)
                for tensor, value in (moved or {n: inputs[n] for n in tensors}).items()
            )
            if max(errors) >= _EXPLAINED * min(replay.error(name), 1):
                explained.add(name)
        found.append(explained)
    return found
