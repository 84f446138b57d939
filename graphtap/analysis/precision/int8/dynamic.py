"""Dynamic int8: integer weights, and inputs that are quantised with each batch's own range."""

from __future__ import annotations

import numpy as np

from graphtap.analysis.precision import preparation
from graphtap.analysis.precision.int8.base import Int8
from graphtap.analysis.precision.int8.pieces import Splicer, dynamic_pieces, result_name
from graphtap.analysis.precision.int8.units import plan_for
from graphtap.analysis.precision.sensitivity import GradientBatch, by_sample, harm_of
from graphtap.analysis.precision.strategy import Choice, Job
from graphtap.formats.source import Source
from graphtap.graph import topology
from graphtap.graph.names import namer_for


class DynamicInt8(Int8):
    dynamic = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._pieces = dynamic_pieces([unit.node for unit in self.units], self.saturates)
        self.remedies += ["7-bit weights, since this CPU saturates"] if self.saturates else []
        size = job.samples.held_out[0].padding.size
        self.notes.append(
            "Dynamic quantisation takes one range for a whole batch, so larger batches have "
            f"larger errors. These had {size}; `--batch-size` sets that."
        )

    def add_probe(self, probe: GradientBatch) -> None:
        for name, tapped in self.product_inputs.items():
            x = probe.values[tapped]
            if tapped in probe.grads and (step := (x.max(initial=0) - x.min(initial=0)) / 255):
                both = probe.grads[tapped], np.rint(x / step) * step - x
                self.product_harm[name] += harm_of(*(by_sample(self.source, name, y) for y in both))

    def build(self, choice: Choice) -> Source:
        model = self.source.standard.clone()
        graph, splicer = model.graph, Splicer(model.graph, self._pieces)
        free, replaced = namer_for(graph), []
        for unit in plan_for(self.units, choice).units:
            node = splicer.nodes[unit.name]
            for old in topology.outputs_of(node):
                replaced.append((old, splicer.copy(self._pieces.values[result_name(old)], node)))
        for old, new in replaced:
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            old.name, new.name, new.shape = free("graphtap/replaced"), old.name, old.shape
        graph.sort()
        preparation.without_dead_nodes(graph)
        return self.source.with_graph(model)
