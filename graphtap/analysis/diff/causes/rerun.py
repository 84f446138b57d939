"""Runs one side's part of a wrong step again with one thing changed, to test a possible cause."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.causes.evidence import StepEvidence
from graphtap.analysis.diff.causes.weight_changes import rearranged
from graphtap.errors import ModelError
from graphtap.graph import topology
from graphtap.graph.subgraph import in_order_behind
from graphtap.graph.topology import name_of

# A change explains a step if it leaves less than this share of the error.
_LEFT = 0.05


class Rerun:
    """The part of a step that belongs to A (`index` 0) or to B (1), which must be a model.

    `nodes` are the step's own, and those that compute its constants and shapes. As a container,
    it holds the activations that the step takes from outside.
    """

    def __init__(self, evidence: StepEvidence, index: int) -> None:
        self.segment = (evidence.a, evidence.b)[index]
        assert isinstance(self.segment.side, ModelRun)
        self.run, self.values = self.segment.side, evidence.values[index]
        self._own = {value for node in self.segment.nodes for value in node.outputs}
        self._target = (evidence.actual, evidence.expected)[index]
        self._error = min(measure.error(evidence.expected, evidence.actual), 1)
        self.end = self.run.tensors[self.segment.tensor]
        self.nodes = in_order_behind([self.end], self)

    def __contains__(self, value: object) -> bool:
        return isinstance(value, ir.Value) and value not in self._own and value.name in self.values

    def compute(
        self,
        wanted: Iterable[str],
        replaced: Mapping[str, Any] = {},
        edit: Callable[[ir.Graph], None] | None = None,
    ) -> dict[str, Any]:
        """The `wanted` tensors of the step, with some `replaced`, and after an `edit` of a copy."""
        read = (value for node in self.nodes for value in topology.reads(node))
        outside = {name_of(value): self.values[name_of(value)] for value in read if value in self}
        given = ChainMap(dict(replaced), outside)
        return self.run.compile_part(wanted, given, edit=edit)(given)

    def agrees(
        self, replaced: Mapping[str, Any] = {}, edit: Callable[[ir.Graph], None] | None = None
    ) -> bool:
        """Whether a change makes this side's result that of the other side."""
        try:
            found = self.compute([self.segment.tensor], replaced, edit)[self.segment.tensor]
        except ModelError:
            return False
        if not isinstance(found, np.ndarray) or not isinstance(self._target, np.ndarray):
            return False
        left = measure.error(self._target, rearranged(found, self._target) if found.size else found)
        return left < _LEFT * self._error
