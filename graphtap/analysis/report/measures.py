"""The figures of each node that a report's graph can be coloured by."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from graphtap.analysis.report.contents import ReportContents, TensorEntry
from graphtap.analysis.statistics.accumulator import Accumulator
from graphtap.analysis.structure import compute
from graphtap.analysis.structure.boxes import Box
from graphtap.analysis.structure.measures import (
    FINITE,
    IN_GRADIENT,
    ORIGIN,
    SPOILED,
    Measure,
    by_tensor,
)
from graphtap.analysis.structure.timing import Timing
from graphtap.graph.topology import name_of

_LARGEST = "A folded layer has the largest inside it."


def measures(
    contents: ReportContents,
    root: Box,
    sizes: Mapping[str, int],
    weights: Mapping[str, TensorEntry],
    timing: Timing | None,
) -> list[Measure]:
    source, tensors = contents.tree.source, contents.tensors
    floats = {name: e.statistics for name, e in tensors.items() if e.statistics.is_float}
    nodes = {box: name_of(box.node) for box in root.leaves() if box.node is not None}

    def by_node(value_of: Callable[[list[str]], float]) -> dict[Box, float]:
        return {box: value_of([name]) for box, name in nodes.items()}

    activations = by_tensor(root, lambda n: _size(floats[n].values) if n in floats else None)
    gradients = by_tensor(root, lambda n: _size(floats[n].grads) if n in floats else None)
    run = contents.tree.at(sizes)
    macs, memory = compute.Compute(source, run), compute.activation_memory(source, run)
    found = [
        Measure(
            "activation",
            "Activation size",
            f"The root mean square of a node's output. {_LARGEST}",
            activations,
        ),
        Measure(
            "gradient",
            "Gradient size",
            f"The root mean square of the gradient at a node's output. {_LARGEST}",
            gradients,
        ),
        Measure(
            "nan",
            "NaN or infinity",
            "In a node's output or weights, or only in its gradient.",
            _faults(contents, root, weights, nodes),
            "fault",
        ),
        Measure(
            "time",
            "Time",
            " ".join(["In one plain run, on made-up inputs.", *(timing.notes if timing else ())]),
            by_node(timing.total) if timing else {},
            "seconds",
        ),
        Measure(
            "macs",
            "MACs",
            "Multiply-accumulates in one run, as far as the shapes tell.",
            by_node(lambda names: macs.total(names).value),
            "count",
        ),
        Measure(
            "memory",
            "Activation memory",
            "The bytes of a node's outputs in one run, as far as the shapes tell.",
            by_node(lambda names: memory.total(names).value),
            "bytes",
        ),
    ]
    needs = {"gradient": "needs --grad or --loss", "time": "needs --time"}
    return [
        m if m.values else Measure(m.name, m.title, needs.get(m.name, "no values")) for m in found
    ]


def _size(numbers: Accumulator) -> float | None:
    return math.nan if numbers.nans else math.inf if numbers.infinities else numbers.rms


def _faults(
    contents: ReportContents,
    root: Box,
    weights: Mapping[str, TensorEntry],
    nodes: Mapping[Box, str],
) -> dict[Box, float]:
    def state(name: str, entry: TensorEntry | None) -> float | None:
        if entry is None:
            return None
        if name in contents.origins:
            return ORIGIN
        s = entry.statistics
        if s.padding_nans or s.values.nans or s.values.infinities:
            return SPOILED
        return IN_GRADIENT if s.grads.nans or s.grads.infinities else FINITE

    found = by_tensor(root, lambda name: state(name, contents.tensors.get(name)))
    box_of = {name: box for box, name in nodes.items()}
    for path, weight in contents.tree.source.outline.parameters.items():
        if worst := state(path, weights.get(path)):
            for box in (box_of[name] for name in weight.readers if name in box_of):
                found[box] = max(worst, found.get(box, FINITE))
    # An output is only a name for its node's tensor.
    return {box: min(x, SPOILED) if box.kind == "output" else x for box, x in found.items()}
