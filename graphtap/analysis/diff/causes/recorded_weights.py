"""Compares the weights of a wrong step where a side has no graph, across frameworks' layouts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.activations.node_kinds import kind_of
from graphtap.analysis.diff.causes import weight_changes
from graphtap.analysis.diff.causes.evidence import Finding, StepEvidence
from graphtap.analysis.diff.causes.node_settings import is_weight, settings_of_node
from graphtap.analysis.diff.causes.symptoms import is_activation
from graphtap.analysis.diff.local_errors.steps import Segment
from graphtap.analysis.diff.pairing.layouts import orders
from graphtap.analysis.diff.pairing.neighbourhood import within
from graphtap.graph.facts import Array

# How many tensors before a layer may be the one that it reads.
_LOOK_BACK = 6
_ALIKE = 0.01


def findings(evidence: StepEvidence) -> Iterator[Finding]:
    """The differences between the weights of a step."""
    of_a, of_b = _held(evidence.a), _held(evidence.b)
    if rearranged := _dense_change(evidence, of_a, of_b) or _kernel_change(evidence, of_a, of_b):
        yield Finding(rearranged)
    if sorted(w.size for w in of_a.values()) != sorted(w.size for w in of_b.values()):
        # One side has folded its vectors into each other, so they cannot be compared.
        of_b = {name: weight for name, weight in of_b.items() if weight.squeeze().ndim > 1}
    for name, weight in of_b.items():
        change = weight_changes.nearest_change(list(of_a.values()), weight)
        # In any other layer, frameworks may disagree on which way round a weight is stored.
        reordered = change and change.startswith(("is transposed", "has the same numbers"))
        if change and not reordered and not (rearranged and weight.ndim > 1):
            yield Finding(f"the {_role(name)} {change}")


def _role(name: str) -> str:
    return name.replace("/", ".").split(".")[-1].split()[0]


def _held(segment: Segment) -> dict[str, Array]:
    run = segment.side
    if not isinstance(run, ModelRun):
        return run.weights(segment.tensor)
    # The vectors of a normalisation that is spelled out are not the ones that a layer holds.
    nodes = (node for node in segment.nodes if node.op_type not in ("Mul", "Div", "Sub"))
    every = (item for node in nodes for item in settings_of_node(run, node).items())
    return {f"{name} {i}": x for i, (name, x) in enumerate(every) if is_weight(name, x)}


def _weight(segment: Segment, held: dict[str, Array], *kinds: str) -> tuple[str, Array] | None:
    """The role and the value of the one weight of a layer of these kinds, apart from vectors."""
    own = {kind_of(node) for node in segment.nodes} | {segment.side.producers[segment.tensor].kind}
    found = [(_role(name), measure.wide(x)) for name, x in held.items() if x.ndim > 1]
    return found[0] if len(found) == 1 and own.intersection(kinds) else None


def _matrix(segment: Segment, held: dict[str, Array]) -> Array | None:
    """A dense layer's weight, with a row for each input. PyTorch and MLX store its transpose."""
    found = _weight(segment, held, "linear", "MatMul")
    if found is None or found[1].ndim != 2:
        return None
    return found[1].T if found[0] == "weight" and not segment.nodes else found[1]


def _dense_change(
    evidence: StepEvidence, of_a: dict[str, Array], of_b: dict[str, Array]
) -> str | None:
    a, b = _matrix(evidence.a, of_a), _matrix(evidence.b, of_b)
    if a is None or b is None or a.shape != b.shape:
        return None
    if not weight_changes.equal(a, b):
        change = weight_changes.change(a, b) or ""
        if not change.startswith(("is transposed", "was reshaped", "has the same numbers")):
            return None
        # Weights are reshaped as they are stored, which may be the other way round.
        if change.startswith("has the same numbers"):
            change = weight_changes.change(a.T, b.T) or change
        rows_moved = weight_changes.equal(np.sort(a, axis=0), np.sort(b, axis=0))
        return f"the weight {'has its inputs in another order' if rows_moved else change}"
    side = evidence.b.side
    for group in within(side.dataflow.pred, side.group[evidence.b.tensor], _LOOK_BACK):
        for x in (side.values[name] for name in side.members[group]):
            if measure.is_float(x) and x.ndim > 2 and math.prod(x.shape[1:]) == len(a):
                made_for = _flattened_shape(x, a, of_a, evidence.expected)
                got = _flattened_shape(x, b, of_b, evidence.actual)
                if made_for and got and made_for != got:
                    shapes = [[x.shape[axis] for axis in axes[1:]] for axes in (got, made_for)]
                    return (
                        f"gets its input flattened from {shapes[0]}, and its weight is A's, made "
                        f"for the order {shapes[1]}: reorder its inputs, or transpose before "
                        "flattening"
                    )
    return None


def _flattened_shape(
    x: Array, matrix: Array, held: dict[str, Array], result: Any
) -> tuple[int, ...] | None:
    """The order of axes in which `x` must be flattened for a dense layer to give `result`."""
    bias = next((w for w in held.values() if w.shape == matrix.shape[1:]), 0)
    for axes in (axes for axes in orders(x.ndim) if axes[0] == 0):
        found = measure.wide(x).transpose(axes).reshape(len(x), -1) @ matrix
        for option in (found + bias, found) if np.shape(result) == found.shape else ():
            if measure.error(result, option) < _ALIKE or is_activation(option, result):
                return axes
    return None


def _kernels(segment: Segment, held: dict[str, Array]) -> list[Array]:
    """A convolution's weight in ONNX's layout, for each layout that it may be stored in."""
    found = _weight(segment, held, "conv", "Conv")
    if found is None or found[1].ndim < 3:
        return []
    role, weight = found
    if role == "kernel":
        return [np.moveaxis(weight, (-1, -2), (0, 1))]
    # MLX calls it a weight as PyTorch does, and has the input channels last.
    return [weight] if segment.nodes else [weight, np.moveaxis(weight, -1, 1)]


def _kernel_change(
    evidence: StepEvidence, of_a: dict[str, Array], of_b: dict[str, Array]
) -> str | None:
    in_a, in_b = _kernels(evidence.a, of_a), _kernels(evidence.b, of_b)
    options = [(a, b) for a, b in itertools.product(in_a, in_b) if a.shape == b.shape]
    if not options or any(itertools.starmap(weight_changes.equal, options)):
        return None
    for a, b in options:
        for axes, what in (((-1, -2), "rows and columns"), ((0, 1), "input and output channels")):
            if weight_changes.equal(a.swapaxes(*axes), b) and (a.ndim > 3 or axes == (0, 1)):
                return f"the weight is transposed: its {what} are swapped"
    change = weight_changes.change(*options[0]) or ""
    return f"the weight {change}" if change.startswith(("is flipped", "has the same")) else None
